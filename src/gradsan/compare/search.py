"""Finds the first difference that matters, and the earliest one that explains it."""

from dataclasses import dataclass, field
from typing import get_args

from gradsan.compare.pairing import Pairing
from gradsan.compare.pairs import Pair, Stage, What, middle
from gradsan.compare.tolerances import CHAOS, Sensitivity, Tolerances

# A difference this much smaller than a later one is not its cause.
_TOO_SMALL = 1e-3


@dataclass
class Parting:
    stage: Stage
    # The first pair that shows the training to differ, and the first that leads to it.
    proof: Pair
    cause: Pair

    @property
    def position(self) -> tuple[int, int]:
        return self.stage.number, get_args(What).index(self.cause.what)


@dataclass
class Search:
    pairing: Pairing
    is_exact: bool
    # Those that say something.
    stages: list[Stage] = field(default_factory=list)
    parting: Parting | None = None
    # The step in which rounding alone has taken the sides too far apart.
    horizon: int | None = None


def search(pairing: Pairing, sensitivity: Sensitivity | None, *, is_exact: bool = False) -> Search:
    found, tolerances = Search(pairing, is_exact), Tolerances(sensitivity, is_exact=is_exact)
    for stage in pairing.stages:
        tolerances.judge(stage)
        if found.parting is None:
            proof = next((pair for pair in stage.pairs if pair.differs and (pair.decides or is_exact)), None)
            if proof is not None:
                found.parting = Parting(stage, proof, _cause(stage, proof, is_exact=is_exact))
            elif middle(pair.gap for pair in stage.only("gradient") if pair.scale) > CHAOS:
                found.horizon = stage.number
                break
        found.stages.append(stage)
    return found


def _cause(stage: Stage, proof: Pair, *, is_exact: bool) -> Pair:
    if is_exact or proof.what == "update":
        return proof
    at = stage.pairs.index(proof)
    earlier = [pair for pair in stage.pairs[:at] if pair.differs and pair.what != "gradient"]
    losses = stage.only("loss")
    if proof.what == "gradient" and losses and all(pair.gap <= 2 * pair.epsilon for pair in losses):
        earlier = []
    earlier = [pair for pair in earlier if not _is_absorbed(stage, pair)]
    largest = max((min(pair.gap, 1.0) for pair in earlier if pair.what == "output"), default=0.0)
    causes = (pair for pair in earlier if pair.what != "output" or pair.gap >= _TOO_SMALL * largest)
    return next(causes, proof)


def _is_absorbed(stage: Stage, pair: Pair) -> bool:
    """Whether a module around it gives the same all the same, as when only padding differs."""
    call = pair.calls[0] if pair.calls else None
    call = call if pair.is_input or pair.what == "batch" else stage.outer.get(id(call))
    while call is not None:
        results = [each for each in stage.only("output") if each.calls and each.calls[0] is call]
        if results and not any(each.differs or each.is_pooled for each in results):
            return True
        call = stage.outer.get(id(call))
    return False
