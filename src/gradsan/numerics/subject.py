"""A function at one point, called only on copies."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# One entry for each output or input; None where no gradient flows.
Gradients = Sequence[Tensor | None]


class CannotRun(Exception):
    """The function raised, or gave results that cannot be compared."""


def is_continuous(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def widened(tensor: Tensor) -> Tensor:
    if not is_continuous(tensor):
        return tensor
    # Apple's GPUs have no float64.
    tensor = tensor.cpu() if tensor.is_mps else tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def like(wide: Tensor, tensor: Tensor) -> Tensor:
    """Undoes `widened`. It narrows first, since the device may lack the wide dtype."""
    return wide.to(tensor.dtype).to(tensor.device)


def products(left: Tensor, right: Tensor) -> Tensor:
    """The terms of the real inner product, which is the one that PyTorch's complex gradients follow."""
    return (widened(left).conj() * widened(right)).real


def size(tensors: Iterable[Tensor | None]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(widened(each))) for each in tensors if each is not None))


def weighted_size(incoming: Gradients, outputs: Gradients) -> float:
    """The size of the outputs' finite elements, each weighted by its incoming gradient."""
    pairs = zip(incoming, outputs, strict=True)
    return size(products(g, y).nan_to_num(0, 0, 0) for g, y in pairs if not (g is None or y is None))


def is_near(left: Tensor, right: Tensor, tolerance: float) -> bool:
    """Whether they are non-finite in the same places, and close elsewhere."""
    left, right = widened(left), widened(right)
    if left.shape != right.shape or not torch.equal(left.isfinite(), right.isfinite()):
        return False
    left, right = left.nan_to_num(0, 0, 0), right.nan_to_num(0, 0, 0)
    return size([left - right]) <= tolerance * size([right])


@dataclass(frozen=True)
class Subject:
    # Takes the inputs, and returns a value or a tuple of them.
    function: Callable[..., object]
    inputs: Sequence[Tensor]
    # The inputs that need a gradient.
    varied: Sequence[int]

    def in_double(self) -> "Subject":
        return replace(self, inputs=[widened(tensor) for tensor in self.inputs])

    @property
    def coarsest(self) -> torch.dtype:
        return max((self.inputs[index].dtype for index in self.varied), key=lambda dtype: torch.finfo(dtype).eps)

    def resolution(self) -> float:
        """The rounding error of the narrowest input or output."""
        dtypes = [self.coarsest, *(output.dtype for output in self._call()[1] if output is not None)]
        return max(torch.finfo(dtype).eps for dtype in dtypes)

    def moved(self, moves: Mapping[int, Tensor], step: float) -> "Subject":
        inputs = [like(widened(x) + step * moves[at], x) if at in moves else x for at, x in enumerate(self.inputs)]
        return replace(self, inputs=inputs)

    def outputs(self) -> list[Tensor | None]:
        """In double precision, with None for each output that cannot be differentiated."""
        return [None if output is None else widened(output.detach()) for output in self._call()[1]]

    def gradients(self, incoming: Gradients) -> tuple[dict[int, Tensor | None], bool]:
        """The gradient of each varied input, and whether backward wrote to the incoming ones."""
        leaves, outputs = self._call()
        try:
            pairs = [(y, like(g, y)) for y, g in zip(outputs, incoming, strict=True) if y is not None and g is not None]
            given = [gradient.clone() for _, gradient in pairs]
            found = torch.autograd.grad([output for output, _ in pairs], leaves, given, allow_unused=True)
        except Exception as error:
            raise CannotRun("its backward raises when called again") from error
        overwrote = any(not torch.equal(after, before) for after, (_, before) in zip(given, pairs, strict=True))
        dense = [None if gradient is None else widened(gradient.detach().to_dense()) for gradient in found]
        return dict(zip(self.varied, dense, strict=True)), overwrote

    def _call(self) -> tuple[list[Tensor], list[Tensor | None]]:
        leaves = [tensor.detach().requires_grad_(at in self.varied) for at, tensor in enumerate(self.inputs)]
        try:
            with torch.enable_grad():
                # Clones, since forward may write to its inputs.
                result = self.function(*(leaf.clone() for leaf in leaves))
                results = result if isinstance(result, tuple | list) else [result]
                outputs = [y.to_dense() if isinstance(y, Tensor) and y.requires_grad else None for y in results]
        except Exception as error:
            raise CannotRun("its forward raises when called again") from error
        return [leaves[index] for index in self.varied], outputs
