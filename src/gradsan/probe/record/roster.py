"""Knows which parameters belong to the training, what they are called, and why one has no gradient."""

import ast
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from torch.nn.parameter import is_lazy

from gradsan.findings.health import State
from gradsan.findings.health_log import Label
from gradsan.history.log import History
from gradsan.history.tracing import ancestors
from gradsan.history.values import Backward, Leaf, Optimizer, Stack
from gradsan.probe import private, private_distributed
from gradsan.probe.state.names import Names
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors, describe, groups_of
from gradsan.probe.state.threads import Threads
from gradsan.source.syntax import innermost

MOST_PARAMETERS = 20_000


@dataclass(eq=False)
class Roster:
    history: History
    stacks: Stacks
    tensors: Tensors
    threads: Threads
    _labels: weakref.WeakKeyDictionary[Leaf, Label | None] = field(default_factory=weakref.WeakKeyDictionary)
    # Each name's number, and its last holder.
    _holders: dict[str, tuple[int, weakref.ref[Leaf]]] = field(default_factory=dict)
    # The leaves whose values reach a loss, in the order of their first use, and whether its gradient comes back.
    _used: weakref.WeakKeyDictionary[Leaf, bool] = field(default_factory=weakref.WeakKeyDictionary)
    # For each call of backward, how many leaves it reached when its calls were last followed.
    _followed: dict[Stack, int] = field(default_factory=dict)
    # The outermost modules that have a part in the training.
    _models: set[str] = field(default_factory=set)
    _versions: weakref.WeakKeyDictionary[Leaf, int] = field(default_factory=weakref.WeakKeyDictionary)
    _optimizers: weakref.WeakKeyDictionary[object, str] = field(default_factory=weakref.WeakKeyDictionary)

    def follow(self, backward: Backward) -> None:
        """Learn from a pass of a close step."""
        if self._followed.get(backward.stack) == len(backward.reached):
            return
        self._followed[backward.stack], reached = len(backward.reached), set(backward.reached)
        is_selective = bool(backward.inputs) or not backward.accumulates
        for call in sorted(ancestors(backward.roots), key=lambda call: call.clock):
            for source in call.inputs:
                if (leaf := source.leaf) is not None and (leaf.is_parameter or leaf.optimizers or leaf in reached):
                    self._used[leaf] = leaf in reached or is_selective

    def members(self, optimizer: Optimizer | None, *, with_others: bool) -> dict[Leaf, Label]:
        """The optimizer's parameters, and perhaps those that no optimizer steps."""
        leaves = list(optimizer.leaves) if optimizer else []
        if with_others:
            own = set(leaves)
            leaves += [leaf for leaf in list(self.history.leaves.values()) if leaf not in own and self._is_other(leaf)]
        if any(map(self._is_new, leaves)):
            # Finding names takes a scan of the heap, so it is done for all optimizers at once.
            self._enrol(list(filter(self._is_new, dict.fromkeys([*leaves, *self.history.held_leaves()]))))
        labels = {leaf: label for leaf in leaves if (label := self._labels.get(leaf))}
        if optimizer is not None:
            self._note_groups(optimizer, labels)
        return labels

    def _is_new(self, leaf: Leaf) -> bool:
        is_wanted = leaf not in self._labels or (self._labels[leaf] is None and self._takes_part(leaf))
        return is_wanted and len(self._holders) < MOST_PARAMETERS

    def _is_other(self, leaf: Leaf) -> bool:
        # Beside an optimizer, a plain leaf that is updated by hand is an input under attack, or the like.
        is_weight = leaf.is_parameter or (leaf.applied and not self.history.optimizers)
        if leaf.tensor() is None or not is_weight or self.threads.is_foreign(leaf):
            return False
        return not any(each.has_stepped and each.live() is not None for each in leaf.optimizers)

    def _takes_part(self, leaf: Leaf) -> bool:
        return bool(leaf.optimizers or leaf.grad_clock or leaf in self._used)

    def _enrol(self, leaves: Sequence[Leaf]) -> None:
        """A module that is only lying around, such as an average or a layer that was copied, is left out."""
        wanted = set(leaves)
        ordered = {leaf: None for used in self._used.keyrefs() if (leaf := used()) is not None and leaf in wanted}
        ordered |= dict.fromkeys(sorted(leaves, key=lambda leaf: leaf.made_clock))
        # The names that findings share would keep what they learn this early.
        found = Names(self.stacks, self.tensors).of_leaves(leaves)
        names = {leaf: private.without_wrappers(found.get(leaf) or assigned_name(leaf)) for leaf in ordered}
        self._models.update(names[leaf].partition(".")[0] for leaf in found if self._takes_part(leaf))
        for leaf, name in names.items():
            is_member = self._takes_part(leaf) or name.partition(".")[0] in self._models
            self._labels[leaf] = self._label(leaf, name) if is_member else None

    def _label(self, leaf: Leaf, name: str) -> Label | None:
        """A model that is built anew, as for each fold, goes on under the same names."""
        tensor = leaf.tensor()
        if tensor is None or len(self._holders) >= MOST_PARAMETERS:
            return None
        root, dot, rest = name.partition(".")
        name = next(filter(self._is_free, (each + dot + rest for each in _numbered(root))))
        number = self._holders[name][0] if name in self._holders else len(self._holders)
        self._holders[name] = number, weakref.ref(leaf)
        size = 0 if is_lazy(tensor) else private.local_part(tensor).numel()
        return Label(number, name, describe(tensor), size, "", *private_distributed.shard_of(tensor))

    def _is_free(self, name: str) -> bool:
        holder = self._holders[name][1]() if name in self._holders else None
        return holder is None or holder.tensor() is None

    def _note_groups(self, optimizer: Optimizer, labels: dict[Leaf, Label]) -> None:
        for name, group in zip(self.groups_of(optimizer), groups_of(optimizer.live()), strict=True):
            for leaf in filter(None, map(self.tensors.known_leaf, group["params"])):
                if leaf in labels and labels[leaf].group != name:
                    self._labels[leaf] = labels[leaf] = replace(labels[leaf], group=name)

    def name_of(self, optimizer: Optimizer) -> str:
        live = optimizer.live()
        if live not in self._optimizers:
            taken = set(self._optimizers.values())
            self._optimizers[live] = next(name for name in _numbered(optimizer.name) if name not in taken)
        return self._optimizers[live]

    def groups_of(self, optimizer: Optimizer) -> list[str]:
        name = self.name_of(optimizer)
        return [name + f", group {at}" * bool(at) for at in range(len(groups_of(optimizer.live())))]

    def states_of(self, leaf: Leaf, has_gradient: bool) -> tuple[State, State]:
        """The leaf's state if it has a gradient that is not all zeros, and otherwise. Ask once for each sample."""
        # From its own gradient, or from a master copy.
        tensor, by_hand = leaf.tensor(), bool(leaf.grad_clock and leaf.written_clock)
        if tensor is None or not tensor.requires_grad:
            # An optimizer goes on applying a gradient that was never cleared.
            return "trained" if leaf.optimizers else "frozen", "frozen"
        if self.history.optimizers and not (leaf.optimizers or by_hand):
            return "in no optimizer", "in no optimizer"
        # An expert may have had its turn between two samples.
        version = private.version_of(tensor)
        before, self._versions[leaf] = self._versions.get(leaf, version), version
        if not has_gradient and leaf.grad_clock and version != before:
            return "trained", "trained"
        if leaf.optimizers and not (by_hand or any(each.has_stepped for each in leaf.optimizers)):
            return "idle", "idle"
        return "trained", "idle" if self._used.get(leaf, True) else "cut off"


def _numbered(name: str) -> Iterator[str]:
    return (name + f" #{turn}" * (turn > 1) for turn in count(1))


def assigned_name(leaf: Leaf) -> str:
    """Its own, or that of the list that it was made for."""
    syntax = innermost(leaf.made_at)
    whole = syntax.at(syntax.statement.value) if isinstance(syntax.statement, ast.Assign) else syntax
    return syntax.assigned_name() or whole.assigned_name() or "unnamed"
