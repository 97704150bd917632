import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from gradsan.common.units import counted
from gradsan.findings.model import Finding
from gradsan.history.evidence import Copied, OutOfPlaceUpdate, UpdateUsed
from gradsan.history.tracing import ancestors
from gradsan.history.update_evidence import CopyUpdated
from gradsan.history.values import Applied, Backward, Leaf, Optimizer, Stack
from gradsan.rules.base import Context, RepairCheck, Rule, handles
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.rules.silent.not_optimized_frozen import explain
from gradsan.rules.silent.not_optimized_shards import ShardsLeftOut
from gradsan.rules.silent.not_optimized_steps import (
    AT_EXIT,
    NAME,
    first_use,
    has_nothing_to_train,
    tell_nothing_to_train,
    tell_twins,
    twin_of,
)
from gradsan.rules.silent.not_optimized_story import (
    LeftOut,
    note_layers,
    suggest_registering,
    tell_dropped,
    tell_rebuilt,
)
from gradsan.rules.suspects import Checksums, Suspect, Suspects
from gradsan.source.containers import plain_container
from gradsan.source.syntax import called_name, innermost
from gradsan.torchfacts.errors import ErrorKind

_MOST_LEAVES = 4096


@dataclass(eq=False)
class _Dropped(Suspect):
    """The out-of-place updates that one line computed for one leaf, and that nothing used."""

    patience = AT_EXIT
    latest: OutOfPlaceUpdate
    checksums: Checksums = field(default_factory=Checksums)
    was_used: bool = False


class NotOptimized(ShardsLeftOut):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._groups = Suspects[LeftOut](self, self._judge)
        self._dropped = Suspects[_Dropped](self, self._judge_dropped)
        self._known: weakref.WeakKeyDictionary[Leaf, LeftOut] = weakref.WeakKeyDictionary()
        # The last few parameters that each took its values from.
        self._sources: weakref.WeakKeyDictionary[Leaf, list[weakref.ref[Leaf]]] = weakref.WeakKeyDictionary()
        self._trained_parameters: set[Leaf] = set()
        # The calls that also built an optimized parameter, or that run the model: too wide to be blamed.
        self._too_wide: set[Stack] = set()
        self._latest: Backward | None = None
        self._diverted: weakref.WeakSet[Leaf] = weakref.WeakSet()

    @handles(Backward)
    def backward_ended(self, backward: Backward) -> None:
        loose = [leaf for leaf in backward.reached if not leaf.optimizers and _is_loose(leaf)]
        self._latest = backward if backward.reached else self._latest
        self._withdraw_trained()
        # Until the first update by hand, nothing shows which parameters those will tend.
        if not loose or not (self.context.history.optimizers or self.context.history.latest_applied):
            return
        if new := [leaf for leaf in loose if leaf not in self._known]:
            self._sort(new, backward)
        trained = self.context.history.latest_applied
        for group in dict.fromkeys(self._known[leaf] for leaf in loose):
            group.backward, group.seen_step = backward, backward.step
            if trained is not None and trained.clock > group.counted_clock:
                group.evidence, group.counted_clock = group.evidence + 1, backward.clock
                self._groups.review(group)

    def _withdraw_trained(self) -> None:
        for group in self._groups.values():
            if group.finding is not None and all(map(_is_tended, group.leaves)):
                self._groups.withdraw(group)

    def _sort(self, leaves: list[Leaf], backward: Backward) -> None:
        tended = {*self.context.history.held_leaves(), *filter(_is_tended, backward.reached)}
        running = {backward.stack, *(call.stack for call in ancestors(backward.roots) if call.first < call.last)}
        self._too_wide |= {s[at:] for s in running | {leaf.made_at for leaf in tended} for at in range(len(s))}
        rebuilt, began = set(), first_use(backward, self.context.history)
        for leaf in leaves:
            outwards = [leaf.made_at[at:] for at in range(len(leaf.made_at)) if leaf.made_at[at:] not in self._too_wide]
            # One that is made during training is blamed on its own line, not on the call of the model.
            is_new = leaf.made_clock > began
            stack = leaf.made_at if is_new or not outwards else outwards[-1]
            group = self._known[leaf] = self._groups.setdefault(_statement_at(stack[:1]), LeftOut(stack, backward))
            if is_new and group.leaves and group not in rebuilt and group.backward is not backward:
                group.was_used |= any(old.read_clock or _is_tended(old) for old in group.leaves)
                group.leaves, group.checksums, group.rebuilds = [], Checksums(), group.rebuilds + 1
            rebuilt.add(group)
            group.is_several_calls |= stack[:1] != group.stack[:1]
            if len(group.leaves) < _MOST_LEAVES:
                group.leaves.append(leaf)
        for group in rebuilt:
            group.checksums.add([] if group.is_judged else group.leaves[len(group.checksums) :], self.context.live)

    @handles(Copied)
    def copied(self, event: Copied) -> None:
        self._sources[event.leaf] = [*self._sources.get(event.leaf, [])[-3:], weakref.ref(event.source)]

    @handles(Applied)
    def applied(self, event: Applied) -> None:
        if len(self._trained_parameters) < 2:
            self._trained_parameters.update([leaf for leaf in event.leaves if leaf.is_parameter][:2])

    @handles(OutOfPlaceUpdate)
    def computed(self, update: OutOfPlaceUpdate) -> None:
        dropped = self._dropped.get(update.value.stack[:1])
        if _is_tended(update.leaf):
            return
        if dropped is None:
            dropped = self._dropped[update.value.stack[:1]] = _Dropped(update)
            dropped.checksums.add([update.leaf], self.context.live)
        elif update.leaf is dropped.latest.leaf and update.leaf.grad_clock > dropped.latest.value.clock:
            dropped.latest, dropped.evidence = update, dropped.evidence + 1
            self._dropped.review(dropped)

    @handles(CopyUpdated)
    def copy_updated(self, event: CopyUpdated) -> None:
        """That is a case of `lost-update`."""
        self._diverted.add(event.leaf)

    @handles(UpdateUsed)
    def used(self, event: UpdateUsed) -> None:
        if (dropped := self._dropped.get(event.value.stack[:1])) and dropped.latest.value is event.value:
            dropped.was_used = True

    def _judge_dropped(self, dropped: _Dropped) -> Finding | None:
        is_trained = dropped.was_used or dropped.checksums.may_have_changed(self.context.live)
        return None if is_trained else tell_dropped(dropped.latest, self.context)

    def _judge(self, group: LeftOut) -> Finding | None:
        live, leaves = self.context.live, [leaf for leaf in group.leaves if not _is_tended(leaf)]
        updated = {dropped.latest.leaf.made_at for dropped in self._dropped.values()}
        if not leaves or any(leaf.made_at in updated or leaf in self._diverted for leaf in leaves):
            return None
        if late := self.tell_sharded_late(leaves, group.backward):
            return late
        if group.rebuilds >= AT_EXIT - 1:
            return None if group.was_used else tell_rebuilt(group)
        if Checksums({x: total for x, total in group.checksums.items() if not _is_tended(x)}).may_have_changed(live):
            return None
        is_fed = any(leaf.contributions or leaf.read_clock for leaf in leaves)
        is_fed = is_fed or any(size is not None for size in live.gradient_sizes(leaves))
        return self._tell_left_out(group, leaves) if is_fed else None

    def _tell_left_out(self, group: LeftOut, leaves: list[Leaf]) -> Finding | None:
        names, optimizer = leaves_words(leaves, self.context), getattr(self.context.history.latest_applied, "by", None)
        sources = {source() for leaf in leaves for source in self._sources.get(leaf, ())}
        replaced = isinstance(optimizer, Optimizer) and _have_replaced(leaves, sources, optimizer)
        loose = list(filter(_is_loose, group.backward.reached))
        for each in {each for leaf in group.backward.reached for each in leaf.optimizers}:
            if twin := twin_of(each, group.backward):
                return tell_twins(each, twin, loose, group.backward, self.context)
        idle = self._idle_optimizer(leaves)
        replaced |= idle is not None and idle.made_clock < leaves[0].made_clock and _is_trainable(idle, self.context)
        if idle is not None and not replaced and plain_container(innermost(group.stack)) is None:
            return tell_nothing_to_train(idle, loose, group.backward, self.context)
        optimizer = idle or optimizer
        # A network that only judges one tensor, as in style transfer, is meant to stay as it is.
        is_judge = len(self._trained_parameters) < min(len(leaves), 2) and _take_in_trained(loose, group.backward)
        is_fresh = not is_judge and not any(leaf.is_given for leaf in leaves)
        if not (replaced or is_fresh or idle):
            if any(leaf.read_clock for leaf in leaves):
                return None
            message = f"nothing uses the gradients of {names}; `requires_grad_(False)` would save their cost"
            return Story(NAME, message, group.stack, None, "note").finding
        message = f"gradients reach {names}, but no optimizer holds them"
        built = innermost(group.stack)
        built = built.whole_statement() if group.is_several_calls else built
        story = Story(NAME, message, built, group.backward.step, "warning")
        made = built, f"this builds {counted(len(leaves), 'parameter')}"
        if isinstance(optimizer, Optimizer) and optimizer.made_clock < leaves[0].made_clock:
            story.then(optimizer.made_at, "the optimizer takes the parameters that exist now").then(*made)
        else:
            story.then(*made).then(getattr(optimizer, "made_at", ()), "the optimizer is not given them")
        story.then(group.backward.stack, f"this has given them gradients in {counted(group.evidence, 'step')}")
        note_layers(story, leaves, self.context)
        if replaced and group.leaves[0].made_step and (sources or called_name(built.node) == "deepcopy"):
            story.help("to go on from a copy, load its values into the model that is trained: `load_state_dict`")
            story.help("or build the optimizer again, from the copy's parameters")
        else:
            suggest_registering(story, group, optimizer)
        if replaced:
            story.note("the optimizer still holds what they replaced, which gets no gradient")
        elif idle is None:
            story.help("if they are meant to stay as they are, call `requires_grad_(False)` on them")
        return story.finding

    def _idle_optimizer(self, fed: Sequence[Leaf]) -> Optimizer | None:
        optimizers = list(self.context.history.optimizers.values())
        return next((each for each in optimizers if has_nothing_to_train(each, fed, self.context)), None)

    def finish(self) -> None:
        self._withdraw_trained()
        super().finish()
        # With no parameter left out, gradients reach only inputs, or parameters of an optimizer that is not stepped.
        latest, history = self._latest, self.context.history
        if latest and not self._groups and history.step >= AT_EXIT and (idle := self._idle_optimizer(())):
            self.context.report(tell_nothing_to_train(idle, latest.reached, latest, self.context))


def _is_tended(leaf: Leaf) -> bool:
    return bool(leaf.optimizers or leaf.written_clock or leaf.applied)


def _is_loose(leaf: Leaf) -> bool:
    return leaf.is_parameter and bool(leaf.made_at) and not _is_tended(leaf)


def _take_in_trained(leaves: list[Leaf], backward: Backward) -> bool:
    """Whether the leaves' layers are given something that is being trained. Taken to be so if that was not seen."""
    own = set(leaves)
    calls = [call for call in ancestors(backward.roots) if any(source.leaf in own for source in call.inputs)]
    return not calls or any(value.leaf and _is_tended(value.leaf) for value in ancestors(calls))


def _is_trainable(optimizer: Optimizer, context: Context) -> bool:
    return any(map(context.live.is_trainable, optimizer.leaves))


@lru_cache(maxsize=1024)
def _statement_at(stack: Stack) -> Hashable:
    place = innermost(stack).whole_statement().place
    return place.file, place.line


def _have_replaced(leaves: list[Leaf], sources: set[Leaf | None], optimizer: Optimizer) -> bool:
    """Whether these have taken the place of parameters of the optimizer, which get no gradient any more."""
    idle = [leaf for leaf in optimizer.leaves if leaf.grad_clock < leaves[0].made_clock and not leaf.frozen_at]
    have_same_shapes = Counter(leaf.description for leaf in leaves) <= Counter(leaf.description for leaf in idle)
    return not sources.isdisjoint(idle) or (leaves[0].made_clock >= optimizer.made_clock and have_same_shapes)


RULE = Rule(
    NAME,
    "parameters get gradients, but nothing updates them",
    why="""
        gradsan starts from the leaves that backward reaches, not from `model.parameters()`. So it sees layers in a
        plain list, a criterion's own weights, a layer that `forward` builds anew, and one that was replaced after the
        optimizer was made. It also sees `w = w - lr * w.grad`, which binds a name and changes no parameter.

        It is a warning after 8 steps, or after 3 if the run ends there. It is withdrawn if they are trained later.

        The rule also warns of an optimizer that holds another model than the one that runs, or only frozen
        parameters; of one that gets gradients and never steps; and of one that stops stepping, for 30 passes and four
        times its longest wait, while the backward that fed it goes on. An optimizer that is given no parameters at all
        is an error. Under FSDP2 it warns of an optimizer that was built before `fully_shard`, and of
        `set_requires_gradient_sync(False)` that is never taken back.

        Two things that may be meant get a note: a layer that a sweep over the model leaves frozen at its random initial
        values, and a test of the parameters' names that matches none, so that it freezes or thaws nothing.
    """,
    example="""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
      -         self.layers = [nn.Linear(2, 2), nn.Linear(2, 2)]
      +         self.layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
                self.head = nn.Linear(2, 1)

            def forward(self, x):
                return self.head(self.layers[1](self.layers[0](x)))

        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            optimizer.zero_grad()
            model(torch.randn(8, 2)).square().mean().backward()
            optimizer.step()
    """,
    leaves_alone="""
        Inputs that require grad, parameters that are written by hand, copies whose gradients you read, and a wrapper's
        temporary parameters. A network that was loaded or copied gets a note, as does one that only judges an input.
    """,
    cannot_see="Plain tensors that require grad and are never updated: they look just like inputs.",
    errors=(ErrorKind.NO_PARAMETERS,),
    explain=explain,
    detector=NotOptimized,
    sensors=("gradients", "origins", "freezes", "out_of_place_updates", "step_signatures"),
    supersedes=("gradient-cut",),
    repair_check=RepairCheck.TRAINS_MORE,
)
