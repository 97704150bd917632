"""Computes the sketches of `compare/sketches.py` where the tensors lie."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gradsan.common.units import dtype_words
from gradsan.compare.sketches import CHECKSUMS, LENGTH, SIDE, Sketch, first_column_dim, pack
from gradsan.probe import private, private_distributed
from gradsan.probe.read import host
from gradsan.probe.read.host import fetch
from gradsan.probe.state.tensors import is_readable

_PRIME = 2_147_483_647
# A large tensor is read in pieces, which bounds the memory that its wider copy takes.
_MOST_ROWS, _HOST_PIECE, _DEVICE_PIECE = 1 << 15, 1 << 17, 1 << 23
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAFE_SQUARES = 1e-25, 1e30
# An update is the small difference of two sketches of a weight, so those are `precise`.
Detail = Literal["checksum", "plain", "precise"]


class _Directions(NamedTuple):
    # A column of ones, and then G. And the transpose of that.
    tall: Tensor
    flat: Tensor
    # For the checksum, an odd number for each position as a row, and another for it as a column.
    as_row: Tensor
    as_column: Tensor


@lru_cache(maxsize=128)
def _directions(start: int, count: int, device: torch.device, dtype: torch.dtype) -> _Directions:
    """Made from integers, so that they are the same on every device and in every release."""
    with torch.inference_mode(False):
        cells = torch.arange(start * SIDE, (start + count) * SIDE, device=device).view(count, SIDE)
        mixed = (cells + 1) % _PRIME * 48_271 % _PRIME
        for offset in (0x2545_F491, 0x1B87_3593):
            mixed = (mixed.square() + offset) % _PRIME
        rows = mixed.to(_widest(device)) / _PRIME - 0.5
        rows *= rows.square().mean(1, keepdim=True).rsqrt()
        tall = torch.cat([torch.ones_like(rows[:, :1]), rows], 1).to(dtype)
        return _Directions(tall, tall.t().contiguous(), mixed[:, 0] | 1, mixed[:, 1].int() | 1)


def _widest(device: torch.device) -> torch.dtype:
    """The program may have allowed TF32 for float32 products. Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


class _Form(NamedTuple):
    """Tensors of one form can be sketched together."""

    dtype: torch.dtype
    device: torch.device
    # Of the whole tensor, and of the matrix at hand.
    shape: tuple[int, ...]
    rows: int
    columns: int
    corner: tuple[int, int] | None


@lru_cache(maxsize=4096)
def _plain_form(dtype: torch.dtype, device: torch.device, shape: tuple[int, ...]) -> _Form:
    cut = first_column_dim(shape)
    return _Form(dtype, device, tuple(shape), math.prod(shape[:cut]), math.prod(shape[cut:]), None)


def _prepared(tensor: Any) -> tuple[Tensor, _Form] | None:
    if tensor is None or private.is_piece_of_flat(tensor):
        return None
    values = private.local_part(tensor)
    offsets = {} if values is tensor else private_distributed.offsets_of(tensor)
    values = values.detach().to_dense() if values.layout is torch.sparse_coo else values
    # A rank's shard may be empty.
    if offsets is None or not (is_readable(values) or (offsets and not values.numel())):
        return None
    shape = tensor.shape
    if values.is_complex():
        values, shape = torch.view_as_real(values.detach().resolve_conj()), (*shape, 2)
    form = _plain_form(values.dtype, values.device, shape)
    if offsets:
        cut = first_column_dim(shape)
        if not offsets.keys() <= {0, cut}:
            return None
        corner = offsets.get(0, 0) * math.prod(shape[1:cut]), offsets.get(cut, 0) * math.prod(shape[cut + 1 :])
        form = _Form(*form[:3], math.prod(values.shape[:cut]), math.prod(values.shape[cut:]), corner)
    return values.detach().resolve_neg(), form


class _Batch:
    """The numbers of one or more tensors of one form, on their device."""

    def __init__(self, tensors: list[Tensor], form: _Form, detail: Detail) -> None:
        self.form, self.members = form, [Pending(self) for _ in tensors]
        values = (tensors[0] if len(tensors) == 1 else torch.stack(tensors)).reshape(len(tensors), *form[3:5])
        # Few large pieces need few directions.
        most = min(max(_piece_size(tensors[0]) // max(form.columns, 1), form.rows >> 5, 1), _MOST_ROWS)
        pieces = [(0, values)]
        if form.rows > most:
            pieces = [(top, values[:, top : top + most]) for top in range(0, form.rows, most)]
        self.checksums = _total([self._checksums(*piece) for piece in pieces])
        self.numbers = None if detail == "checksum" else _total([self._numbers(*piece, detail) for piece in pieces])

    def _directions(self, top: int, piece: Tensor, dtype: torch.dtype) -> tuple[_Directions, _Directions]:
        (row, column), device = self.form.corner or (0, 0), self.form.device
        return _directions(row + top, piece.shape[1], device, dtype), _directions(column, piece.shape[2], device, dtype)

    def _checksums(self, top: int, piece: Tensor) -> Tensor:
        """They wrap around, so those of pieces and shards add up."""
        down, across = self._directions(top, piece, _widest(self.form.device))
        bits = piece.view(_BITS[piece.element_size()])
        if bits.dtype is torch.int64:
            bits = (bits + (bits >> 32)).int()
        return (bits * across.as_column).sum(2).mul_(down.as_row).sum(1)

    def _numbers(self, top: int, piece: Tensor, detail: Detail) -> Tensor:
        """Each tensor's sum of squares, the same without NaN and Inf, its sum of magnitudes, and its product."""
        is_on_host = host.is_on_host(piece)
        # This takes half the time.
        is_narrow = detail == "plain" and is_on_host and piece.dtype is torch.float32 and _has_exact_products()
        if is_narrow:
            witness = squares = _squares(piece)
            is_narrow = all(_SAFE_SQUARES[0] < each < _SAFE_SQUARES[1] for each in squares.tolist())
        if not is_narrow:
            piece = piece.to(_widest(self.form.device), memory_format=torch.contiguous_format, copy=True)
            witness = squares = _squares(piece)
            if not (is_on_host and math.isfinite(sum(squares.tolist()))):
                squares = _squares(piece.nan_to_num_(0.0, 0.0, 0.0))
        down, across = self._directions(top, piece, piece.dtype)
        product = torch.matmul(torch.matmul(down.flat, piece), across.tall)
        magnitudes = (piece.abs() if is_narrow else piece.abs_()).sum((1, 2))
        return torch.cat([witness, squares, magnitudes, product.view(-1)])

    def settle(self, checksums: Sequence[int], numbers: Sequence[float] | None) -> None:
        count, form, side = len(self.members), self.form, SIDE + 1
        for at, member in enumerate(self.members):
            member.batch, member.checksum = None, checksums[at] % CHECKSUMS
            if numbers is not None:
                witness, squares, magnitudes = numbers[at : 3 * count : count]
                product = list(numbers[3 * count + at * side * side :][: side * side])
                # The first column of the other rows sums each row, which nothing needs.
                del product[side::side]
                # The squares of huge float64 numbers overflow.
                kept = [math.sqrt(squares), magnitudes, *product] if math.isfinite(squares) else [0.0] * LENGTH
                nonfinite: Any = "NaN" if math.isnan(witness) else "Inf" if math.isinf(witness) else ""
                packed = pack(kept, is_precise=form.dtype is torch.float64)
                member.sketch = Sketch(
                    dtype_words(form.dtype), form.shape, packed, member.checksum, nonfinite, form.corner
                )


def _piece_size(tensor: Tensor) -> int:
    return _HOST_PIECE if host.is_on_host(tensor) else _DEVICE_PIECE


def _has_exact_products() -> bool:
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def _squares(piece: Tensor) -> Tensor:
    rows = piece.reshape(len(piece), 1, -1) if piece.numel() else piece.new_zeros(len(piece), 1, 1)
    return torch.bmm(rows, rows.transpose(1, 2)).view(-1)


def _total(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)


@dataclass(eq=False, slots=True)
class Pending:
    """A sketch whose numbers are on the tensor's device, until `finish` fetches them."""

    batch: _Batch | None
    sketch: Sketch | None = None
    checksum: int = 0


def begin(tensors: Iterable[Any], detail: Detail = "plain") -> list[Pending | None]:
    """None for a tensor that is absent, empty or unreadable."""
    with private.unobserved():
        may_read = private.may_read_values()
        prepared = [_prepared(tensor) if may_read else None for tensor in tensors]
        groups: dict[_Form, list[tuple[int, Tensor]]] = {}
        for at, each in enumerate(prepared):
            if each is not None:
                groups.setdefault(each[1], []).append((at, each[0]))
        begun: list[Pending | None] = [None] * len(prepared)
        for form, group in groups.items():
            most = max(_piece_size(group[0][1]) // max(form.rows * form.columns, 1), 1)
            for start in range(0, len(group), most):
                places, members = zip(*group[start : start + most], strict=True)
                for at, pending in zip(places, _Batch(list(members), form, detail).members, strict=True):
                    begun[at] = pending
        return begun


def finish(sketches: Iterable[Pending | None]) -> None:
    """Waits for each device once."""
    batches = list(dict.fromkeys(each.batch for each in sketches if each is not None and each.batch is not None))
    fetched = iter(fetch([tensor for batch in batches for tensor in (batch.checksums, batch.numbers)]))
    for batch, checksums, numbers in zip(batches, fetched, fetched, strict=False):
        batch.settle(checksums, numbers)


def sketches_of(tensors: Iterable[Any]) -> list[Sketch | None]:
    """It waits for the device."""
    begun = begin(tensors)
    finish(begun)
    return [each.sketch if each else None for each in begun]
