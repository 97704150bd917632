"""Writes a rank's trace. The supervisor, or `gradsan report`, compares the traces: see `findings/divergence.py`."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from gradsan.findings.model import Place
from gradsan.findings.ranges import pack, unpack
from gradsan.findings.traces import ABSENT, WIDTH, Act, Sample, Trace, Weight
from gradsan.findings.traces import RULE as NAME
from gradsan.history.ranks import Acted, Declared, Exchanged, Fingerprint, Fingerprints, Joined, Mixed, Sampled
from gradsan.history.values import Leaf, Stack
from gradsan.rules.base import Context, Detector, Rule, handles
from gradsan.source.flow import condition_of
from gradsan.source.syntax import frames_of, innermost

_MOST_ACTS, _MOST_WEIGHTS = 1024, 4096
# Finding names scans the heap.
_MOST_SCANS = 8
# A prime, so that every bit of a checksum counts in its cell.
_CELLS = 16**WIDTH - 3
_INSIDE_BUILDERS = frozenset({"__init__", "<listcomp>", "<genexpr>"})
# The test around these is part of their story.
_CONDITIONAL = frozenset({"write", "edit", "clear", "step", "state", "schedule", "reduce", "reduce-copy", "left-out"})

# By kind, stack, detail and related stack, the leaves. In the order of the last time that each was done.
_Acts = dict[tuple[str, Stack, str, Stack], set[Leaf]]


class RankTrace(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._joined: Joined | None = None
        self._declared: dict[Leaf, tuple[str, str]] = {}
        # The ranks that each DTensor spans.
        self._meshes: dict[Leaf, str] = {}
        self._mixed: set[Leaf] = set()
        self._is_coupled = self._spans_ranks = self._has_news = self._has_stepped = False
        # Since the last sample, and before each sample that is still on its device.
        self._acts: _Acts = {}
        self._before: dict[int, _Acts] = {}
        self._positions: dict[Leaf, int] = {}
        self._names: dict[Leaf, str] = {}
        self._scans = 0
        self._numbers: dict[object, int] = {}

    @handles(Joined)
    def joined(self, event: Joined) -> None:
        self._joined, self._before, self._positions, self._numbers = event, {}, {}, {}
        self.context.share(Trace(event.job, event.rank, event.world))

    @handles(Declared)
    def declared(self, event: Declared) -> None:
        if event.basis == "sharded":
            self._meshes |= dict.fromkeys(event.leaves, event.peers)
            return
        for leaf in event.leaves:
            basis, peers = self._declared.get(leaf, ("", ""))
            # A gradient may be reduced within a machine and then between machines.
            is_wider = peers != event.peers and len(unpack(event.peers)) > len(unpack(peers))
            if is_wider or (event.basis != "reduced" and (basis, peers) != (event.basis, event.peers)):
                self._declared[leaf], self._has_news = (event.basis, event.peers), True

    @handles(Mixed)
    def mixed(self, event: Mixed) -> None:
        self._has_news |= not self._mixed.issuperset(event.leaves)
        self._mixed.update(event.leaves)

    @handles(Exchanged)
    def exchanged(self, event: Exchanged) -> None:
        self._has_news |= event.are_activations and not self._spans_ranks
        self._is_coupled, self._spans_ranks = True, self._spans_ranks or event.are_activations

    @handles(Acted)
    def acted(self, event: Acted) -> None:
        if event.kind == "wait":
            for kind in ("reduce", "reduce-copy"):
                started = self._acts.get((kind, event.stack, "async", ()), set())
                if awaited := started.intersection(event.leaves):
                    started -= awaited
                    self.acted(Acted(kind, list(awaited), event.stack))
        elif event.leaves and len(self._acts) < _MOST_ACTS:
            key = event.kind, event.stack, event.detail, event.related
            self._acts[key] = leaves = self._acts.pop(key, set())
            leaves.update(event.leaves)

    @handles(Sampled)
    def sampled(self, event: Sampled) -> None:
        if self._acts and len(self._before) < _MOST_ACTS:
            self._before[event.passes] = self._acts
        self._acts = {}

    @handles(Fingerprints)
    def fetched(self, event: Fingerprints) -> None:
        new = {leaf for each in event.taken for leaf in each.rows["weights"] if leaf not in self._positions}
        if added := sorted(new, key=lambda leaf: leaf.made_clock)[: _MOST_WEIGHTS - len(self._positions)]:
            self._positions |= {leaf: at for at, leaf in enumerate(added, len(self._positions))}
            self._scans, self._has_news = self._scans + 1, True
            self._names |= self.context.names.of_leaves(added) if self._scans <= _MOST_SCANS else {}
        acts: list[Act] = []
        self._share(acts, [self._sample(each, acts) for each in event.taken])

    def finish(self) -> None:
        if self._has_news:
            self._share([], [])

    def _share(self, acts: list[Act], samples: list[Sample]) -> None:
        if joined := self._joined:
            weights, self._has_news = self._weights() if self._has_news else None, False
            self.context.share(Trace(joined.job, joined.rank, joined.world, weights, acts, samples, self._is_coupled))

    def _sample(self, taken: Fingerprint, table: list[Act]) -> Sample:
        """Adds the acts that are new to the `table`."""
        numbers = []
        for passes in [passes for passes in self._before if passes <= taken.passes]:
            for (kind, stack, detail, related), leaves in self._with_gaps(self._before.pop(passes)):
                positions = frozenset(self._positions[leaf] for leaf in leaves if leaf in self._positions)
                key = kind, stack, detail, related, positions
                if key not in self._numbers and positions and len(self._numbers) < _MOST_ACTS:
                    self._numbers[key] = len(self._numbers)
                    second = (
                        innermost(related).place if related else _condition(stack) if kind in _CONDITIONAL else None
                    )
                    table.append(Act(kind, innermost(stack).place, pack(positions), detail, second))
                numbers += [self._numbers[key]] if key in self._numbers else []
                if kind == "step" and positions and not self._has_stepped:
                    self._has_stepped = True
                    for name, place in _assignments(stack, taken.options):
                        numbers.append(self._numbers.setdefault(object(), len(self._numbers)))
                        table.append(Act("set", place, pack(self._positions.values()), name))
        weights, computed, applied = (self._row(taken.rows[name]) for name in ("weights", "computed", "applied"))
        norms = "".join(f"{taken.rows['norms'].get(leaf, 0):08x}" for leaf in self._positions)
        rows = weights, computed, applied, norms
        return Sample(taken.step, taken.passes, taken.collectives, *rows, taken.options, (*numbers,), taken.is_close)

    def _with_gaps(self, acts: _Acts) -> Iterable[tuple[tuple[str, Stack, str, Stack], set[Leaf]]]:
        """The acts, and for the leaves that no reduction covers, the one that covers the others."""
        yield from acts.items()
        fed = {leaf for (kind, *_), leaves in acts.items() if kind == "backward" for leaf in leaves}
        for (kind, stack, *_), leaves in acts.items():
            if leaves and (kind.startswith("reduce") or kind == "synced"):
                yield ("outside" if kind == "synced" else "left-out", stack, "", ()), fed - leaves

    def _row(self, checksums: Mapping[Leaf, int]) -> str:
        cells = (f"{checksums[leaf] % _CELLS:0{WIDTH}x}" if leaf in checksums else ABSENT for leaf in self._positions)
        return "".join(cells).rstrip("-")

    def _weights(self) -> list[Weight]:
        replicas = {leaf: peers for leaf, (_, peers) in self._declared.items() if peers}
        # Unless the model spans ranks, what an optimizer trains beside replicas is most likely meant to be one.
        beside = {} if self._spans_ranks else {each: peers for x, peers in replicas.items() for each in x.optimizers}
        # So is a plain tensor beside DTensors.
        beside |= {each: peers for leaf, peers in self._meshes.items() for each in leaf.optimizers}
        weights = []
        for leaf in self._positions:
            near = next((("beside", beside[each]) for each in leaf.optimizers if each in beside), ("", ""))
            name = self._names.get(leaf) or innermost(leaf.made_at).assigned_name() or leaf.description
            # The line that builds the whole model, rather than one in its constructor.
            made = innermost(tuple(x for x in leaf.made_at if x.code.co_name not in _INSIDE_BUILDERS) or leaf.made_at)
            basis, peers = self._declared.get(leaf, ("", "") if leaf in self._meshes else near)
            weights.append(Weight(name, leaf.description, made.place, basis, peers, leaf in self._mixed))
        return weights


@lru_cache(maxsize=_MOST_ACTS)
def _condition(stack: Stack) -> Place | None:
    return next((test.place for test in map(condition_of, frames_of(stack[:2])) if test), None)


def _assignments(stack: Stack, options: Iterable[str]) -> Iterator[tuple[str, Place]]:
    """The lines such as `group["lr"] = ...` in the files that step the optimizer. Running one leaves no record."""
    names = {name.rpartition(".")[2] for name in options}
    for syntax in {each.place.file: each for each in frames_of(stack)}.values():
        for node in syntax.file.nodes(ast.Subscript) if syntax.file else ():
            if isinstance(node.ctx, ast.Store) and isinstance(node.slice, ast.Constant) and node.slice.value in names:
                yield str(node.slice.value), syntax.at(node).whole_statement().place


RULE = Rule(
    NAME,
    "weights that are meant to be replicas differ between ranks",
    why="""
        Data-parallel training keeps a copy of each weight on several ranks, and relies on all of them making the same
        update. When one does not, PyTorch says nothing: each rank trains a model of its own, and one of them is saved.

        Each rank writes checksums of its weights and gradients, and `gradsan run` compares them, with no collective.
        On several machines, `gradsan report` compares the ranks of all the reports that it is given. A weight is a
        replica if DistributedDataParallel wraps it, if its DTensor is replicated (as under HSDP), if its gradient goes
        through `all_reduce`, or if ranks that train one model compute the same gradient for it.

        It is a warning once a replica has differed for 32 steps, or for 3 if the run ends there, and has never agreed
        again. The cause is the line that kept the reduction from happening, or that acted on some ranks only.
    """,
    example="""
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(torch.distributed.get_rank())
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            optimizer.zero_grad()
      -     model.module(torch.randn(8, 2)).square().mean().backward()
      +     model(torch.randn(8, 2)).square().mean().backward()
            optimizer.step()
        torch.distributed.destroy_process_group()
    """,
    leaves_alone="""
        Local SGD and anything else that averages the weights now and then. Shards, pipeline stages, buffers, and
        parameters that DistributedDataParallel is told to ignore. Differences that rounding explains.
    """,
    cannot_see="""
        Ranks that never reduce anything, which look like separate experiments. A replica in a model that is split by
        hand, if its gradients never agreed. `gradsan.watch()` sees one process, and compares nothing.
    """,
    detector=RankTrace,
    sensors=("gradients", "fingerprints", "reductions", "exchanges"),
    between_ranks=True,
)
