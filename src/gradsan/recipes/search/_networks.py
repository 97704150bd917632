"""The network that holds every candidate, and the one built from a genotype."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ._candidates import CANDIDATES, Candidate, Halve, build, check_candidates, project, run
from ._genotype import Genotype, Nodes, strongest
from ._settings import MIN_CELLS, Settings, check_count

STEM_MULTIPLIER = 3


class Place(NamedTuple):
    """Where a cell sits in the stack."""

    in_channels: tuple[int, int]
    channels: int
    reduces: bool
    after_reduction: bool


class Mix(NamedTuple):
    """One forward pass's weights for a table. `chosen` is each edge's only candidate, or None to run all."""

    weights: Tensor
    chosen: list[int] | None


def _total(terms: Iterable[Tensor]) -> Tensor:
    first, *rest = terms
    return sum(rest, first)


class Cell(nn.Module):
    def __init__(self, place: Place, nodes: int, affine: bool) -> None:
        super().__init__()
        self.reduces = place.reduces
        self.nodes = nodes
        self.out_channels = nodes * place.channels
        older, newer = place.in_channels
        self.older = (Halve if place.after_reduction else project)(older, place.channels, affine)
        self.newer = project(newer, place.channels, affine)

    def stride(self, source: int) -> int:
        return 2 if self.reduces and source < 2 else 1


class SearchCell(Cell):
    def __init__(self, place: Place, nodes: int, candidates: Mapping[str, Candidate]) -> None:
        # Without affine, a candidate cannot rescale itself to undo its weight.
        super().__init__(place, nodes, affine=False)
        self.names = tuple(candidates)
        self.edges = nn.ModuleList(
            nn.ModuleList(build(candidates, name, place.channels, self.stride(source), False) for name in candidates)
            for node in range(nodes)
            for source in range(node + 2)
        )

    def forward(self, older: Tensor, newer: Tensor, normal: Mix, reduction: Mix) -> Tensor:
        mix = reduction if self.reduces else normal
        states = [self.older(older), self.newer(newer)]
        edge = 0
        for _ in range(self.nodes):
            terms = []
            for source, state in enumerate(states):
                for index in range(len(self.names)) if mix.chosen is None else [mix.chosen[edge]]:
                    module = self.edges[edge].get_submodule(str(index))
                    terms.append(mix.weights[edge, index] * run(self.names[index], module, state, self.stride(source)))
                edge += 1
            states.append(_total(terms))
        return torch.cat(states[2:], dim=1)


class FixedCell(Cell):
    def __init__(self, place: Place, nodes: Nodes, candidates: Mapping[str, Candidate]) -> None:
        super().__init__(place, len(nodes), affine=True)
        self.wiring = nodes
        self.edges = nn.ModuleList(
            build(candidates, name, place.channels, self.stride(source), True)
            for edges in nodes
            for name, source in edges
        )

    def forward(self, older: Tensor, newer: Tensor) -> Tensor:
        states = [self.older(older), self.newer(newer)]
        modules = iter(self.edges)
        for edges in self.wiring:
            terms = [run(name, next(modules), states[source], self.stride(source)) for name, source in edges]
            states.append(_total(terms))
        return torch.cat(states[2:], dim=1)


class Stack(nn.Module):
    """A stem, cells that each read the two before them, and a linear classifier."""

    def __init__(self, in_channels: int, classes: int, cells: int, channels: int, make: Callable[[Place], Cell]):
        super().__init__()
        check_count("in_channels", in_channels)
        check_count("classes", classes)
        check_count("cells", cells, MIN_CELLS)
        check_count("channels", channels)
        self.in_channels = in_channels
        self.classes = classes
        older = newer = STEM_MULTIPLIER * channels
        self.stem = nn.Sequential(nn.Conv2d(in_channels, newer, 3, padding=1, bias=False), nn.BatchNorm2d(newer))
        self.cells = nn.ModuleList()
        reductions = (cells // 3, 2 * cells // 3)
        for depth in range(cells):
            if depth in reductions:
                channels *= 2
            cell = make(Place((older, newer), channels, depth in reductions, depth - 1 in reductions))
            self.cells.append(cell)
            older, newer = newer, cell.out_channels
        self.classifier = nn.Linear(newer, classes)

    def _logits(self, images: Tensor, *mixes: Mix) -> Tensor:
        if images.dim() != 4 or images.shape[1] != self.in_channels:
            raise ValueError(
                f"expected images of shape (batch, {self.in_channels}, height, width), got {tuple(images.shape)}"
            )
        older = newer = self.stem(images)
        for cell in self.cells:
            older, newer = newer, cell(older, newer, *mixes)
        logits: Tensor = self.classifier(newer.mean((2, 3)))
        return logits


class SearchNetwork(Stack):
    """Holds every candidate on every edge, weighted by the tables `alpha_normal` and `alpha_reduction`.

    A table has a row for each edge, by node and then by source, and a column for each of `candidate_names`.
    """

    tau: Tensor

    def __init__(
        self, in_channels: int, classes: int, settings: Settings, *, candidates: Mapping[str, Candidate] = CANDIDATES
    ) -> None:
        if not isinstance(settings, Settings):
            raise ValueError(f"settings must be a Settings, got {settings!r}")
        check_candidates(candidates)
        nodes = settings.nodes
        super().__init__(
            in_channels, classes, settings.cells, settings.channels, lambda place: SearchCell(place, nodes, candidates)
        )
        self.settings = settings
        self.candidate_names = tuple(candidates)
        shape = (nodes * (nodes + 3) // 2, len(candidates))
        self.alpha_normal = nn.Parameter(1e-3 * torch.randn(shape))
        self.alpha_reduction = nn.Parameter(1e-3 * torch.randn(shape))
        self.register_buffer("tau", torch.tensor(settings.tau))

    def forward(self, images: Tensor) -> Tensor:
        return self._logits(images, self._mix(self.alpha_normal), self._mix(self.alpha_reduction))

    def genotype(self) -> Genotype:
        """The cells that the tables favour now."""
        tables = (self.alpha_normal, self.alpha_reduction)
        return Genotype(*(strongest(alpha, self.candidate_names, self.settings.nodes) for alpha in tables))

    def _mix(self, alpha: Tensor) -> Mix:
        if self.settings.method != "gdas":
            return Mix(alpha.softmax(-1), None)
        if not self.training:
            return Mix(torch.ones_like(alpha), alpha.argmax(-1).tolist())
        # In half precision the Gumbel noise can overflow.
        logits = alpha.to(torch.promote_types(alpha.dtype, torch.float32))
        sample = nn.functional.gumbel_softmax(logits, tau=self.tau.item(), hard=True)
        return Mix(sample.to(alpha.dtype), sample.argmax(-1).tolist())


def split_parameters(network: SearchNetwork) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The trainable weights by name, and the two tables."""
    tables: list[Tensor] = [network.alpha_normal, network.alpha_reduction]
    weights: dict[str, Tensor] = {
        name: parameter
        for name, parameter in network.named_parameters()
        if parameter.requires_grad and all(parameter is not table for table in tables)
    }
    return weights, tables


class Network(Stack):
    """The ordinary network that a genotype describes, with fresh weights. The default size is the papers'."""

    def __init__(
        self,
        genotype: Genotype,
        in_channels: int,
        classes: int,
        *,
        cells: int = 20,
        channels: int = 36,
        candidates: Mapping[str, Candidate] = CANDIDATES,
    ) -> None:
        if not isinstance(genotype, Genotype):
            raise ValueError(f"genotype must be a Genotype, got a {type(genotype).__name__}; see Genotype.from_json")
        check_candidates(candidates)
        used = {name for edges in genotype.normal + genotype.reduction for name, _ in edges}
        if unknown := sorted(used - set(candidates)):
            raise ValueError(f"the genotype uses {unknown}: pass the candidates that it was searched with")

        def make(place: Place) -> Cell:
            return FixedCell(place, genotype.reduction if place.reduces else genotype.normal, candidates)

        super().__init__(in_channels, classes, cells, channels, make)
        self.genotype = genotype

    def forward(self, images: Tensor) -> Tensor:
        return self._logits(images)
