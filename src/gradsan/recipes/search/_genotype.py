"""The result of a search: which edges a cell keeps, and what runs on them."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ._candidates import CANDIDATES, NONE, Candidate, check_candidates
from ._settings import check_count

FORMAT = 1

Edge = tuple[str, int]
Nodes = tuple[tuple[Edge, ...], ...]


@dataclass(frozen=True)
class Genotype:
    """For each node of each kind of cell, two edges `(candidate, source)`.

    Sources 0 and 1 are the cell's inputs, and source 2 + i is node i.
    """

    normal: Nodes
    reduction: Nodes

    def __post_init__(self) -> None:
        for kind in ("normal", "reduction"):
            object.__setattr__(self, kind, _checked(kind, getattr(self, kind)))

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "normal": self.normal, "reduction": self.reduction})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Genotype":
        try:
            data = json.loads(text)
        except ValueError as error:
            raise ValueError(f"the genotype is not valid JSON: {error}") from error
        version = data.get("format") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise ValueError(f"the genotype has format {version}, and this release reads {FORMAT}: upgrade gradsan")
        if version != FORMAT or not {"normal", "reduction"} <= data.keys():
            raise ValueError(f'a genotype is a JSON object with "format": {FORMAT}, "normal" and "reduction"')
        return cls(data["normal"], data["reduction"])

    @classmethod
    def random(cls, seed: int, *, nodes: int = 4, candidates: Mapping[str, Candidate] = CANDIDATES) -> "Genotype":
        """A uniform draw from the cells that a search can return: the baseline that it has to beat."""
        check_count("nodes", nodes)
        check_candidates(candidates)
        names = [name for name in candidates if name != NONE]
        rng = random.Random(seed)

        def draw() -> Nodes:
            sources = [sorted(rng.sample(range(node + 2), 2)) for node in range(nodes)]
            return tuple(tuple((rng.choice(names), source) for source in pair) for pair in sources)

        return cls(draw(), draw())


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _checked(kind: str, nodes: object) -> Nodes:
    if not isinstance(nodes, list | tuple) or not nodes:
        raise ValueError(f"the {kind} cell must be a non-empty list of nodes, got {nodes!r}")
    for index, edges in enumerate(nodes):
        where = f"node {index} of the {kind} cell"
        if not _is_pair(edges) or not all(map(_is_pair, edges)):
            raise ValueError(f"{where} must be two (candidate, source) pairs, got {edges!r}")
        for name, source in edges:
            if not isinstance(name, str) or name in ("", NONE):
                raise ValueError(f"{where} must name candidates other than {NONE!r}, got {name!r}")
            if type(source) is not int or not 0 <= source < index + 2:
                raise ValueError(f"{where} can read sources 0 to {index + 1}, got {source!r}")
    return tuple(tuple((name, source) for name, source in edges) for edges in nodes)


def strongest(alpha: Tensor, names: Sequence[str], nodes: int) -> Nodes:
    """For each node, the two incoming edges with the strongest candidate other than none."""
    if not alpha.isfinite().all():
        raise ValueError("alpha holds NaN or infinity: the search diverged")
    # Softmax first, since logits of different edges do not compare. Float64 keeps near ties apart.
    rows = iter(alpha.detach().cpu().double().softmax(-1).tolist())
    cell = []
    for node in range(nodes):
        best = []
        for source in range(node + 2):
            weights = {name: weight for name, weight in zip(names, next(rows), strict=True) if name != NONE}
            name = max(weights, key=weights.__getitem__)
            best.append((-weights[name], source, name))
        kept = sorted(sorted(best)[:2], key=lambda edge: edge[1])
        cell.append(tuple((name, source) for _, source, name in kept))
    return tuple(cell)
