"""Computes the sketches of `compare/sketches.py` where the tensors lie."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gradsan.common.units import dtype_words
from gradsan.compare.sketches import CHECKSUMS, LENGTH, SIDE, Sketch, first_column_dim, pack
from gradsan.probe import private, private_distributed
from gradsan.probe.read import host
from gradsan.probe.read.host import Streams, fetch
from gradsan.probe.state.tensors import is_readable

_PRIME = 2_147_483_647
# A large tensor is read in pieces, which bounds the memory that its wider copy takes.
_MOST_ROWS, _HOST_PIECE, _DEVICE_PIECE = 1 << 15, 1 << 18, 1 << 24
_SMALL, _MOST_HELD = 1 << 12, 1 << 22
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAFE_SQUARES = 1e-25, 1e30
# An update is the small difference of two sketches of a weight, so those are `precise`. Only `magnitudes` sums those.
Detail = Literal["plain", "magnitudes", "precise"]


class _Directions(NamedTuple):
    # A column of ones, and then G. And the transpose of that, as a stack of one.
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
        return _Directions(tall, tall.t().contiguous()[None], mixed[:, :1].int() | 1, mixed[:, 1].int() | 1)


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

    @property
    def has_few_sums(self) -> bool:
        """Then a rounding up and one down may well cancel in each column, unless each row has a factor."""
        columns = math.prod(self.shape[first_column_dim(self.shape) :]) if self.corner else self.columns
        return columns < 16 or math.prod(self.shape) < _SMALL


@lru_cache(maxsize=4096)
def _plain_form(dtype: torch.dtype, device: torch.device, shape: tuple[int, ...]) -> _Form:
    cut = first_column_dim(shape)
    return _Form(dtype, device, tuple(shape), math.prod(shape[:cut]), math.prod(shape[cut:]), None)


def _prepared(tensor: Any) -> tuple[Tensor, _Form] | None:
    if tensor is None or (type(tensor) is not Tensor and private.is_piece_of_flat(tensor)):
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


@dataclass(eq=False, slots=True)
class Pending:
    """A sketch whose numbers are still to be computed or fetched."""

    form: _Form
    detail: Detail
    sketch: Sketch | None = None


class _Columns(NamedTuple):
    """A stack of matrices, each summed over its rows. All of these add up over pieces of the rows."""

    # For each matrix: the sum of squares, the same without NaN and Inf, and the sum of magnitudes.
    witness: Tensor
    squares: Tensor
    magnitudes: Tensor
    checksums: Tensor
    # Ones and G, times the matrix.
    products: Tensor


def _columns_of(values: Tensor, form: _Form, detail: Detail) -> _Columns:
    # Few large pieces need few directions.
    most = min(max(_piece_size(values) // max(form.columns, 1), form.rows >> 5, 1), _MOST_ROWS)
    if form.rows <= most:
        return _piece(values, 0, form, detail)
    pieces = (_piece(values[..., top : top + most, :], top, form, detail) for top in range(0, form.rows, most))
    return reduce(lambda total, piece: _Columns(*map(torch.add, total, piece)), pieces)


def _piece(values: Tensor, top: int, form: _Form, detail: Detail) -> _Columns:
    top, rows, is_on_host = top + (form.corner[0] if form.corner else 0), values.shape[-2], host.is_on_host(values)
    bits = values.view(_BITS[values.element_size()])
    bits = (bits + (bits >> 32)).int() if bits.dtype is torch.int64 else bits
    if form.has_few_sums:
        bits = bits * _directions(top, rows, form.device, _widest(form.device)).as_row
    checksums = bits.sum(-2, dtype=torch.int32)
    # This takes half the time.
    is_narrow = detail != "precise" and is_on_host and values.dtype is torch.float32 and _has_exact_products()
    if is_narrow:
        witness = squares = _squares(values)
        is_narrow = all(_SAFE_SQUARES[0] < each < _SAFE_SQUARES[1] for each in squares.tolist())
    if not is_narrow:
        values = values.to(_widest(form.device), memory_format=torch.contiguous_format, copy=True)
        witness = squares = _squares(values)
        if not (is_on_host and math.isfinite(sum(squares.tolist()))):
            squares = _squares(values.nan_to_num_(0.0, 0.0, 0.0))
    down, count = _directions(top, rows, form.device, values.dtype).flat, values.shape[0]
    products = torch.bmm(down if count == 1 else down.expand(count, -1, -1), values)
    magnitudes = values.abs().sum((-2, -1)) if detail == "magnitudes" else squares
    return _Columns(witness, squares, magnitudes, checksums, products)


def _piece_size(tensor: Tensor) -> int:
    return _HOST_PIECE if host.is_on_host(tensor) else _DEVICE_PIECE


def _has_exact_products() -> bool:
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def _squares(values: Tensor) -> Tensor:
    """`dot` is the more accurate, which a batch's rows need when they are pooled."""
    if values.shape[0] > 1:
        return torch.linalg.vector_norm(values, dim=(1, 2)).square_()  # type: ignore[no-any-return]
    flat = values.reshape(-1)
    return torch.dot(flat, flat).view(1)


def _totals(parts: Sequence[_Columns], left: int) -> tuple[Tensor, Tensor]:
    """For matrices with the same columns, from `left` on: their checksums, and one vector with their other numbers."""
    *sums, checksums, products = map(torch.cat, zip(*parts, strict=True)) if parts[1:] else parts[0]
    across = _directions(left, products.shape[2], products.device, products.dtype)
    # They wrap around, so the checksums of shards add up.
    return (checksums * across.as_column).sum(1), torch.cat([*sums, torch.matmul(products, across.tall).view(-1)])


def _settle(members: Sequence[Pending], checksums: Sequence[int], numbers: Sequence[float]) -> None:
    count, side = len(members), SIDE + 1
    for at, member in enumerate(members):
        witness, squares, magnitudes = numbers[at : 3 * count : count]
        form, start = member.form, 3 * count + at * side * side
        product = list(numbers[start : start + side * side])
        # The first column of the other rows sums each row, which nothing needs.
        del product[side::side]
        kept = [math.sqrt(squares), magnitudes * (member.detail == "magnitudes"), *product]
        # The squares of huge float64 numbers overflow.
        packed = pack(kept if math.isfinite(squares) else [0.0] * LENGTH, is_precise=form.dtype is torch.float64)
        nonfinite: Any = "NaN" if math.isnan(witness) else "Inf" if math.isinf(witness) else ""
        checksum = checksums[at] % CHECKSUMS
        member.sketch = Sketch(dtype_words(form.dtype), form.shape, packed, checksum, nonfinite, form.corner)


class Sketcher:
    """Reads each tensor while it is in the cache, and does the rest for all that have the same columns together."""

    def __init__(self) -> None:
        # By the first column, the number of columns, the device and the dtype of the sums.
        self._summed: dict[tuple[int, int, torch.device, torch.dtype], tuple[list[_Columns], list[Pending]]] = {}
        # Numbers that wait to be fetched, and what they are of.
        self._done: list[tuple[tuple[Tensor, Tensor], list[Pending]]] = []
        # About how many elements `_summed` holds.
        self._held = 0
        self._streams = Streams()

    def add(self, tensors: Iterable[Any], detail: Detail = "plain") -> list[Pending | None]:
        """None for a tensor that is absent, empty or unreadable."""
        found: list[Pending | None] = []
        groups: dict[_Form, list[tuple[Tensor, Pending]]] = {}
        with private.unobserved():
            for prepared in map(_prepared, tensors):
                found.append(pending := Pending(prepared[1], detail) if prepared else None)
                if prepared and pending:
                    group = groups.setdefault(form := prepared[1], [])
                    group.append((prepared[0], pending))
                    # A small tensor's time goes into the calls and not into the values, so those are stacked.
                    if (len(group) + 1) * form.rows * form.columns > _piece_size(prepared[0]):
                        self._sum(groups.pop(form), form, detail)
            for form, group in groups.items():
                self._sum(group, form, detail)
            if self._held > _MOST_HELD:
                self._flush()
        return found

    def _sum(self, group: list[tuple[Tensor, Pending]], form: _Form, detail: Detail) -> None:
        tensors, members = zip(*group, strict=True)
        values = torch.stack(tensors) if tensors[1:] else tensors[0]
        columns = _columns_of(values.reshape(len(tensors), form.rows, form.columns), form, detail)
        if form.device.type == "cuda":
            self._streams.note([columns.products])
        key = form.corner[1] if form.corner else 0, form.columns, form.device, columns.products.dtype
        parts, waiting = self._summed.setdefault(key, ([], []))
        parts.append(columns)
        waiting += members
        self._held += len(members) * (SIDE + 2) * form.columns

    def _flush(self) -> None:
        self._streams.join()
        for (left, *_), (parts, waiting) in self._summed.items():
            self._done.append((totals := _totals(parts, left), waiting))
            self._streams.note(totals)
        self._summed, self._held = {}, 0

    def finish(self) -> None:
        """Waits for each device once."""
        with private.unobserved():
            self._flush()
        done, self._done = self._done, []
        fetched = iter(fetch([tensor for totals, *_ in done for tensor in totals]))
        for (_, members), checksums, numbers in zip(done, fetched, fetched, strict=False):
            _settle(members, checksums, numbers)


def sketches_of(tensors: Iterable[Any]) -> list[Sketch | None]:
    """It waits for the device."""
    sketcher = Sketcher()
    begun = sketcher.add(tensor if private.may_read_values() else None for tensor in tensors)
    sketcher.finish()
    return [each.sketch if each else None for each in begun]
