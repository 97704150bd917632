"""Proves that a node ran on values which changed after forward, by routes that PyTorch's version check misses."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal

import torch

from gradsan.history.events import Update, Write
from gradsan.history.evidence import ChangedSave
from gradsan.history.log import STEPS_KEPT
from gradsan.history.stacks import Stack
from gradsan.history.tracing import makers_behind
from gradsan.history.values import Handle, Value
from gradsan.probe import private
from gradsan.probe.graph.nodes import edges_reading, name_of
from gradsan.probe.read.samples import Imprint, Region, can_imprint
from gradsan.probe.state.quota import Quota
from gradsan.probe.state.tensors import describe
from gradsan.torchfacts.nodes import COMPILED

if TYPE_CHECKING:
    from gradsan.probe.core import Probe
    from gradsan.probe.hooks.engine import Pass

Route = Literal["write", "replacement", "optimizer", "numpy"]
_MOST_CHANGES = 8192
_MOST_BYTES = 4_000_000
_MOST_COMPARED = 64
# How many steps to watch closely for a suspect write to come again.
_PATIENCE = 400


@dataclass(eq=False, slots=True)
class Change:
    """Part of a storage as it was just before it was written, or could be."""

    route: Route
    culprit: Write | Update | Stack
    storage: int
    # None for all of it.
    region: Region | None
    # None if the quota allowed none.
    imprint: Imprint | None
    sequence: int
    clock: int
    step: int
    # The tensor that `.data =` moved to another storage.
    moved: Handle | None = None
    thread: int = field(default_factory=threading.get_ident)

    @property
    def place(self) -> Stack:
        return self.culprit if isinstance(self.culprit, tuple) else self.culprit.stack


def fused_parameters(optimizer: Any) -> list[Any]:
    """Fused kernels write without raising the version."""
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups if group.get("fused") for parameter in group["params"]]


class Overwrites:
    def __init__(self, probe: "Probe") -> None:
        self._probe, self._history = probe, probe.history
        self._quota = Quota(probe.history)
        self._changes: deque[Change] = deque()
        self._bytes = 0
        # Changes up to this clock and sequence number are forgotten, so nodes from before cannot be judged.
        self._horizon = 0, 0
        self._first_sequence = 0
        # The places that wrote to a saved tensor without an imprint, and the step until which to wait for them.
        self._awaited: dict[Stack, int] = {}

    @property
    def is_suspicious(self) -> bool:
        return any(until > self._history.step for until in self._awaited.values())

    def install(self) -> None:
        self._first_sequence = private.next_sequence()
        self._probe.patches.intercept(torch.UntypedStorage, "resize_", self._resize)

    def _resize(self, original: Any, args: Any, kwargs: Any) -> Any:
        """Sharded models free a saved weight and fill it again."""
        self._probe.guarded(self._log, "write", (), private.storage_identity(args[0]), None, None)
        return original(*args, **kwargs)

    def before_write(self, tensor: Any, write: Write) -> None:
        is_suspect = write.op.startswith("dist.") or any(alias.op.name == "data" for alias in write.aliases)
        self.before("write", write, tensor, write.stack, is_suspect=is_suspect)

    def before(
        self, route: Route, culprit: Write | Update | Stack, tensor: Any, place: Stack, *, is_suspect: bool = True
    ) -> None:
        """Beyond its quota a suspect change is still logged, so that a hazard can lift the quota."""
        if private.next_sequence() == self._first_sequence:
            return
        is_granted = self._quota.grants(place)
        if not (is_granted or is_suspect) or not private.may_read_values():
            return
        with private.unobserved():
            if can_imprint(tensor):
                imprint = Imprint(tensor) if is_granted and self._bytes < _MOST_BYTES else None
                change = self._log(route, culprit, private.storage_of(tensor), Region.of(tensor), imprint)
                change.moved = Handle(tensor) if route == "replacement" else None

    def shared(self, tensor: Any, shared_at: Stack, used_at: Stack) -> None:
        """NumPy can write to this tensor from now on."""
        self.before("numpy", shared_at, tensor, used_at, is_suspect=False)

    def _log(
        self, route: Route, culprit: Write | Update | Stack, storage: int, region: Region | None, imprint: Any
    ) -> Change:
        history = self._history
        change = Change(route, culprit, storage, region, imprint, private.next_sequence(), history.tick(), history.step)
        self._changes.append(change)
        self._bytes += imprint.size if imprint else 0
        if len(self._changes) > _MOST_CHANGES:
            self._forget_oldest()
        return change

    def _forget_oldest(self) -> None:
        change = self._changes.popleft()
        self._bytes -= change.imprint.size if change.imprint else 0
        self._horizon = change.clock, change.sequence

    def forget(self, steps_kept: int = STEPS_KEPT) -> None:
        """Call this between steps."""
        changes, step = self._changes, self._history.step
        while changes and changes[0].step < step - (steps_kept if self._bytes < _MOST_BYTES / 2 else 1):
            self._forget_oldest()

    def catch_up(self) -> None:
        """Light steps took no imprints, so what they wrote lately cannot be judged by later ones."""
        history = self._history
        self._quota.renew_all()
        for write in list(takewhile(lambda write: write.step >= history.step - 1, reversed(history.writes)))[::-1]:
            change = self._log("write", write, write.storage, None, None)
            change.sequence = write.sequence - 1
        for update in list(takewhile(lambda update: update.step >= history.step - 2, reversed(history.updates)))[::-1]:
            for parameter in fused_parameters(update.optimizer.live()):
                self._log("optimizer", update, private.storage_of(parameter), None, None).sequence = update.sequence

    def inspect(self, run: "Pass") -> None:
        by_storage: dict[int, list[Change]] = {}
        moves: dict[int, list[Change]] = {}
        newest = 0
        for change in list(self._changes):
            if change.sequence > run.walk.oldest:
                newest = max(newest, change.sequence)
                by_storage.setdefault(change.storage, []).append(change)
                if change.moved is not None:
                    moves.setdefault(id(change.moved()), []).append(change)
        makers = None
        found: list[ChangedSave] = []
        for node in reversed(run.walk.nodes) if by_storage else ():
            sequence = private.sequence_of(node)
            if sequence >= newest:
                break
            for index, (_, tensor) in enumerate(private.saved_tensors(node)):
                nearby = (*by_storage.get(private.storage_of(tensor), ()), *moves.get(id(tensor), ()))
                if not any(change.sequence > sequence for change in nearby):
                    continue
                makers = makers_behind(run.backward.roots) if makers is None else makers
                maker = makers.get(sequence)
                move = next(self._since(sequence, maker, moves.get(id(tensor), [])), None)
                storage = move.storage if move else private.storage_of(tensor)
                changes = list(self._since(sequence, maker, by_storage.get(storage, [])))
                changes = [change for change in changes if move is None or change.clock <= move.clock]
                if changes:
                    region = move.region if move else None
                    check = partial(self._after_node, run, found, maker, index, region, changes)
                    # A compiled region frees what it saved while it runs.
                    (run.walk.before if name_of(node) == COMPILED else run.walk.after)(node, check)
        run.endings.append(lambda _: self._probe.observe_all(found))

    def _since(self, sequence: int, maker: Value | None, changes: list[Change]) -> Iterator[Change]:
        if maker is not None:
            return (c for c in changes if c.clock > maker.clock > self._horizon[0])
        thread = threading.get_ident()
        return (c for c in changes if c.sequence > sequence >= self._horizon[1] and c.thread == thread)

    def _after_node(self, *args: Any) -> None:
        self._probe.guarded(self._compare, *args)

    def _compare(
        self,
        run: "Pass",
        found: list[ChangedSave],
        maker: Value | None,
        index: int,
        region: Region | None,
        changes: list[Change],
        outgoing: Any,
        incoming: Any,
    ) -> None:
        node = private.current_node()
        saved = private.saved_tensors(node)
        if index >= len(saved) or all(gradient is None for gradient in incoming):
            return
        name, tensor = saved[index]
        edges = edges_reading(node, name, outgoing)
        with private.unobserved():
            change = self._first_proof(tensor, region, changes) if edges and can_imprint(tensor) else None
        if change is None or len(found) == _MOST_COMPARED:
            return
        tensors = self._probe.tensors
        below = run.walk.variables_below(node.next_functions[edge][0] for edge in edges)
        base = private.base_of(tensor)
        owner = tensors.known_leaf(tensor if base is None else base)
        size, affected = tensor.numel() * tensor.element_size(), [tensors.leaf_of(leaf) for leaf in below]
        facts = name, describe(tensor), size, change.route, change.culprit, owner, affected, tensors.known(tensor)
        maker = maker or self._history.inferred.get(private.sequence_of(node))
        found.append(ChangedSave(run.backward, node.name(), maker, *facts))

    def _first_proof(self, tensor: Any, region: Region | None, changes: list[Change]) -> Change | None:
        """Only the first change to an element after the save shows what forward had."""
        region = region or Region.of(tensor)
        masked: list[Region] = []
        for change in changes:
            if change.region is not None and not change.region.may_overlap(region):
                continue
            if change.imprint is None and change.place:
                self._quota.lift(change.place)
                self._awaited.setdefault(change.place, self._history.step + _PATIENCE)
            elif change.place in self._awaited:
                self._awaited[change.place] = 0
            if change.region is None or len(masked) == _MOST_COMPARED:
                return None
            if change.imprint is not None and change.imprint.differs(tensor, region, masked):
                return self._to_blame(change, changes)
            if region.is_within(change.region):
                return None
            masked.append(change.region)
        return None

    def _to_blame(self, first: Change, changes: list[Change]) -> Change:
        """The last change that still found forward's values: those before it did no harm."""
        blamed = first
        for change in changes[changes.index(first) + 1 :][:_MOST_COMPARED]:
            old, new = first.imprint, change.imprint
            if old is not None and new is not None and old.region == new.region:
                if not torch.equal(old.values, new.values):
                    break
                blamed = change
        return blamed
