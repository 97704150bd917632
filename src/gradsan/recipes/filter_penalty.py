"""An L2 penalty on chosen filters."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, *_TRANSPOSED)
_Layer = TypeVar("_Layer", bound=nn.Module)
_Indices = Iterable[SupportsIndex]


class FilterPenalty(nn.Module):
    """Calling it gives one L2 norm over the chosen filters' current weights.

    A filter is the weights that make one output channel. Only the choice is stored: values gathered
    once would go stale at the next optimizer step.

    Args:
        filters: The filters' indices, for each convolution, transposed convolution or linear layer.
            Give a layer `[]` to choose its filters later.
    """

    def __init__(self, filters: Mapping[_Layer, _Indices]) -> None:
        super().__init__()
        if not isinstance(filters, Mapping) or not filters:
            raise ValueError("expected a mapping from at least one layer to filter indices, such as {conv: [1, 2]}")
        for layer in filters:
            if not isinstance(layer, _LAYERS):
                raise ValueError(f"expected a convolution or a linear layer, got {type(layer).__name__}")
            if nn.parameter.is_lazy(layer.weight):
                raise ValueError(f"{type(layer).__name__} has no weights yet: run it once first")
        # A tuple hides the layers from nn.Module, so their parameters stay the model's alone.
        self._layers: tuple[nn.Module, ...] = tuple(filters)
        # Masks keep their shape whatever is chosen, so any saved choice loads.
        self._store([_mask(layer, indices) for layer, indices in filters.items()])

    @property
    def chosen(self) -> dict[nn.Module, list[int]]:
        """Each layer's chosen indices, in ascending order."""
        return {layer: mask.nonzero().flatten().tolist() for layer, mask in self._masks()}

    def choose(self, function: Callable[[Any], _Indices]) -> None:
        """Replace each layer's choice with the indices that `function(layer)` returns."""
        if not callable(function):
            raise ValueError(f"expected a function from a layer to filter indices, got {function!r}")
        self._store([_mask(layer, function(layer)) for layer in self._layers])

    def choose_weakest(self, fraction: float) -> None:
        """Choose the `round(fraction * filters)` filters of smallest L2 norm in each layer."""
        if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be from 0 to 1, got {fraction!r}")

        @torch.no_grad()
        def weakest(layer: nn.Module) -> list[int]:
            norms = _norm(_filters(layer), dim=1)
            return norms.argsort(stable=True)[: round(fraction * len(norms))].tolist()

        self.choose(weakest)

    def forward(self) -> Tensor:
        parts = []
        for layer, mask in self._masks():
            filters = _filters(layer)
            parts.append(torch.where(mask.to(filters.device)[:, None], filters, 0))
        first = parts[0]
        return _norm(torch.stack([_norm(part).to(first.device) for part in parts])).to(first.dtype)

    def extra_repr(self) -> str:
        return f"layers={len(self._layers)}"

    def _masks(self) -> list[tuple[nn.Module, Tensor]]:
        return [(layer, self.get_buffer(f"mask_{place}")) for place, layer in enumerate(self._layers)]

    def _store(self, masks: list[Tensor]) -> None:
        # Replaced, not overwritten: a pending backward may still read the old ones.
        for place, mask in enumerate(masks):
            self.register_buffer(f"mask_{place}", mask)


def _filters(layer: Any) -> Tensor:
    """The layer's weight, with one row for each output channel."""
    weight: Tensor = layer.weight
    if isinstance(layer, _TRANSPOSED):
        # Stored as (in, out / groups, ...), with the groups along the first axis.
        weight = torch.unflatten(weight, 0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
    return weight.flatten(1)


def _norm(values: Tensor, dim: int | None = None) -> Tensor:
    # Its gradient at zero, where the penalty leads, is 0. That of sqrt(sum(x²)) is NaN.
    norm: Tensor = torch.linalg.vector_norm(values, dim=dim, dtype=torch.promote_types(values.dtype, torch.float32))
    return norm


def _mask(layer: nn.Module, indices: _Indices) -> Tensor:
    filters = _filters(layer)
    try:
        # A tensor or an array becomes plain numbers, so that a boolean mask is not read as indices 0 and 1.
        items = list(indices.tolist() if hasattr(indices, "tolist") else indices)
        if any(isinstance(item, bool) for item in items):
            raise TypeError
        places = {operator.index(item) for item in items}
    except TypeError:
        raise ValueError(f"expected integer filter indices for {layer}, got {indices!r}") from None
    if outside := sorted(place for place in places if not 0 <= place < len(filters)):
        raise ValueError(f"{layer} has filters 0 to {len(filters) - 1}, got {outside}")
    return torch.tensor([place in places for place in range(len(filters))], device=filters.device)
