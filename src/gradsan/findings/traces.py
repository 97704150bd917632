"""What one rank tells about its weights, so that others' can be compared with them. Part of the JSON report."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gradsan.findings.model import Place

RULE = "rank-divergence"
# A row has this many characters for each weight.
WIDTH = 6
# In a row: a tensor that was absent or unreadable, and one that holds only zeros.
ABSENT, ZEROS = "-" * WIDTH, "0" * WIDTH
# So many samples are kept from the start of a run, from its middle and from its end.
_KEPT = 48
_WITH_NORMS = 8


@dataclass(frozen=True)
class Weight:
    name: str
    description: str
    made_at: Place
    # Why it is taken for a replica: "ddp", "dtensor", "reduced" or "beside". "own" if it is none, empty if unknown.
    basis: str = ""
    # The ranks that have the other replicas, and this one.
    peers: str = ""
    # Whether it was averaged or exchanged with other ranks during training, as in local SGD.
    is_mixed: bool = False


@dataclass(frozen=True)
class Act:
    """Something that a line did to some weights or their gradients. docs/report-format.md lists the kinds."""

    kind: str
    place: Place
    # Positions in the trace's `weights`.
    weights: str
    detail: str = ""
    # A second place that belongs to it, such as the test that decides whether it runs.
    related: Place | None = None


@dataclass(frozen=True)
class Sample:
    """The start of one backward pass. A row holds a checksum for each weight."""

    step: int
    passes: int
    # How many collectives each set of ranks has run so far.
    collectives: dict[str, int] = field(default_factory=dict)
    # The row of the weights. None stands for the rows and the norms of the previous trace's sample at this position.
    weights: str | None = ""
    # The rows of the gradients as the previous pass left them, and as an optimizer then used them.
    computed: str = ""
    applied: str = ""
    # The norm of a part of each weight, as 8 hexadecimal digits of a float32. Only the first and last samples keep it.
    norms: str = ""
    # The options with which an optimizer stepped since the previous sample, such as `lr`.
    options: dict[str, str] = field(default_factory=dict)
    # What happened since the previous sample, in order, as positions in the trace's `acts`.
    acts: tuple[int, ...] = ()
    # Whether `acts` misses nothing.
    is_close: bool = True


@dataclass
class Trace:
    # The same on all ranks of one process group.
    job: str
    rank: int
    world: int
    # None stands for those of the previous trace.
    weights: list[Weight] | None = None
    acts: list[Act] | None = None
    samples: list[Sample] = field(default_factory=list)
    # Whether the ranks exchange activations or gradients, and so train one model together.
    is_coupled: bool = False

    def extend(self, news: "Trace") -> None:
        """Take in what the rank has added. Its `weights` replace the old ones."""
        self.weights, self.is_coupled = news.weights or self.weights, news.is_coupled
        self.acts = [*(self.acts or ()), *(news.acts or ())]
        old, self.samples = len(self.samples), [*self.samples, *news.samples]
        for at in range(max(old - _WITH_NORMS, _WITH_NORMS), len(self.samples) - _WITH_NORMS):
            self.samples[at] = replace(self.samples[at], norms="")
        if len(self.samples) > 3 * _KEPT:
            self._thin()

    def _thin(self) -> None:
        """Drop half of the middle. Each rank prefers the same passes: those whose numbers divide by 2 most often."""
        middle = self.samples[_KEPT:-_KEPT]
        best = sorted((sample.passes for sample in middle), key=lambda passes: -(passes & -passes))[: _KEPT // 2]
        dropped = {sample.passes for sample in middle}.difference(best)
        kept: list[Sample] = []
        carried: tuple[int, ...] | None = None
        for sample in self.samples:
            if carried is not None:
                sample = replace(sample, acts=tuple(dict.fromkeys((*carried, *sample.acts))), is_close=False)
            carried = sample.acts if sample.passes in dropped else None
            kept += [sample] if carried is None else []
        self.samples = kept


def cell(row: str | None, position: int) -> str:
    return (row or "")[position * WIDTH : (position + 1) * WIDTH] or ABSENT


def shortened(traces: Iterable[Trace]) -> list[Trace]:
    """Without what each repeats of the one before. Healthy replicas repeat nearly everything."""
    short, before = [], Trace("", 0, 0)
    for trace in traces:
        samples = list(trace.samples)
        for at, (ours, theirs) in enumerate(zip(trace.samples, before.samples, strict=False)):
            if _rows(ours) == _rows(theirs):
                samples[at] = replace(ours, weights=None, computed="", applied="", norms="")
        weights = None if trace.weights == before.weights else trace.weights
        short.append(replace(trace, weights=weights, acts=None if trace.acts == before.acts else trace.acts))
        short[-1].samples, before = samples, trace
    return short


def restored(traces: Iterable[Trace]) -> list[Trace]:
    """Undoes `shortened`."""
    whole, before = [], Trace("", 0, 0)
    for trace in traces:
        samples = list(trace.samples)
        for at, (ours, theirs) in enumerate(zip(trace.samples, before.samples, strict=False)):
            if ours.weights is None:
                weights, computed, applied, norms = _rows(theirs)
                samples[at] = replace(ours, weights=weights, computed=computed, applied=applied, norms=norms)
        before = replace(
            trace,
            weights=before.weights if trace.weights is None else trace.weights,
            acts=before.acts if trace.acts is None else trace.acts,
            samples=samples,
        )
        whole.append(before)
    return whole


def _rows(sample: Sample) -> tuple[str | None, str, str, str]:
    return sample.weights, sample.computed, sample.applied, sample.norms
