import ast
import weakref
from collections import Counter
from dataclasses import dataclass, field

from gradsan.findings.model import Finding, Severity
from gradsan.history.events import Applied, Backward, Proposal
from gradsan.history.stacks import Stack
from gradsan.history.tracing import ancestors
from gradsan.history.values import Leaf, Optimizer
from gradsan.rules.base import Context, Rule, Tracker
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import counted, leaves_words
from gradsan.source.cells import running_cell
from gradsan.source.containers import plain_container
from gradsan.source.flow import split_at_common_function
from gradsan.source.syntax import called_name, innermost

NAME = "not-optimized"
_PATIENCE, _AT_EXIT = 8, 3
_FINGERPRINTS = 4
_MOST_LEAVES = 4096


@dataclass(eq=False)
class _Group:
    """The parameters without an optimizer that one line built."""

    place: Stack
    backward: Backward
    leaves: list[Leaf] = field(default_factory=list)
    fingerprints: dict[Leaf, float | None] = field(default_factory=dict)
    # The rounds in which they got a gradient and other things were trained; and those in which they were new.
    rounds: int = 0
    rebuilds: int = 0
    counted_clock: int = 0
    # Earlier ones were read or written, as in an inner loop.
    was_used: bool = False
    is_judged: bool = False
    finding: Finding | None = None


@dataclass
class _Dropped:
    """The updates that one line computed."""

    latest: Proposal
    fingerprint: float | None
    first: Leaf
    count: int = 0
    is_judged: bool = False


class NotOptimized(Tracker):
    events = (Applied, Proposal)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._groups: dict[Stack, _Group] = {}
        self._known: weakref.WeakKeyDictionary[Leaf, _Group] = weakref.WeakKeyDictionary()
        self._dropped: dict[Stack, _Dropped] = {}
        self._unstepped: Counter[Optimizer] = Counter()
        self._trained: Applied | None = None
        self._trained_parameters: set[Leaf] = set()
        # The calls that also built an optimized parameter, or that run the model: too wide to be blamed.
        self._optimized_places: set[Stack] = set()

    @property
    def is_suspicious(self) -> bool:
        step = self.context.history.step
        return any(not group.is_judged and group.backward.step >= step - 2 for group in self._groups.values())

    def backward_ended(self, backward: Backward) -> None:
        loose = [leaf for leaf in backward.reached if leaf.is_parameter and leaf.born and not _is_tended(leaf)]
        waiting = {each for leaf in backward.reached for each in leaf.optimizers if not each.has_stepped}
        if waiting:
            self._unstepped.update(waiting)
            self._unstepped = Counter({each: n for each, n in self._unstepped.items() if not each.has_stepped})
        if any(leaf not in self._known for leaf in loose):
            self._sort(loose, backward)
        for group in dict.fromkeys(self._known[leaf] for leaf in loose if leaf in self._known):
            group.backward = backward
            if self._trained is not None and self._trained.clock > group.counted_clock:
                group.rounds, group.counted_clock = group.rounds + 1, backward.clock
                if group.rounds >= _PATIENCE and not group.is_judged:
                    self._judge(group)
        self._withdraw_trained()

    def _withdraw_trained(self) -> None:
        for group in self._groups.values():
            if group.finding is not None and all(map(_is_tended, group.leaves)):
                self.context.withdraw(group.finding)
                group.finding = None

    def _sort(self, loose: list[Leaf], backward: Backward) -> None:
        tended = {*self.context.history.held_leaves(), *filter(_is_tended, backward.reached)}
        self._optimized_places |= {leaf.born[at:] for leaf in tended for at in range(len(leaf.born))}
        running = {backward.stack, *(call.stack for call in ancestors(backward.roots) if call.first < call.last)}
        self._optimized_places |= {stack[at:] for stack in running for at in range(len(stack))}
        rebuilt = set()
        for leaf in loose:
            if leaf in self._known:
                continue
            outwards = [leaf.born[at:] for at in range(len(leaf.born))]
            # One that is made during training is blamed on its own line, not on the call of the model.
            is_new = leaf.born_clock > _first_use(backward, self.context)
            place = leaf.born if is_new else [leaf.born, *(p for p in outwards if p not in self._optimized_places)][-1]
            group = self._groups.setdefault(place[:1], _Group(place, backward))
            if is_new and group.leaves and group not in rebuilt and group.backward is not backward:
                group.was_used |= any(old.read_clock or _is_tended(old) for old in group.leaves)
                group.leaves, group.fingerprints, group.rebuilds = [], {}, group.rebuilds + 1
            rebuilt.add(group)
            self._known[leaf] = group
            if len(group.leaves) < _MOST_LEAVES:
                group.leaves.append(leaf)
            if len(group.fingerprints) < _FINGERPRINTS and not group.is_judged:
                group.fingerprints[leaf] = self.context.live.fingerprint(leaf)

    def observed(self, event: object) -> None:
        if isinstance(event, Applied):
            self._trained = event
            if len(self._trained_parameters) < 2:
                self._trained_parameters.update([leaf for leaf in event.leaves if leaf.is_parameter][:2])
        elif isinstance(event, Proposal) and not _is_tended(event.leaf):
            self._proposed(event)

    def _proposed(self, proposal: Proposal) -> None:
        place = proposal.value.stack[:1]
        dropped = self._dropped.get(place)
        if dropped is None:
            self._dropped[place] = _Dropped(proposal, self.context.live.fingerprint(proposal.leaf), proposal.leaf)
        elif proposal.leaf is dropped.first and proposal.leaf.fed_clock > dropped.latest.value.clock:
            dropped.is_judged |= dropped.latest.value.mark().is_used
            dropped.latest, dropped.count = proposal, dropped.count + 1
            if dropped.count >= _AT_EXIT and not dropped.is_judged:
                dropped.is_judged = True
                if dropped.fingerprint == self.context.live.fingerprint(dropped.first):
                    self.context.report(_tell_dropped(proposal, self.context))

    def _judge(self, group: _Group) -> None:
        group.is_judged = True
        live = self.context.live
        is_rebuilt = group.rebuilds >= _AT_EXIT - 1
        leaves = [leaf for leaf in group.leaves if not _is_tended(leaf)]
        if not leaves or any(each.first.born == leaf.born for each in self._dropped.values() for leaf in leaves):
            return
        if is_rebuilt:
            if not group.was_used:
                group.finding = _tell_rebuilt(group)
        elif any(before is None or before != live.fingerprint(leaf) for leaf, before in group.fingerprints.items()):
            return
        elif any(live.gradient_size(leaf) is not None or leaf.contributions or leaf.read_clock for leaf in leaves):
            group.finding = self._tell_left_out(group, leaves)
        if group.finding is not None:
            self.context.report(group.finding)

    def _tell_left_out(self, group: _Group, leaves: list[Leaf]) -> Finding | None:
        assert self._trained is not None
        names, optimizer = leaves_words(leaves, self.context), self._trained.by
        replaced = _replaced(leaves, optimizer) if isinstance(optimizer, Optimizer) else []
        # A network that only judges one tensor, as in style transfer, is meant to stay as it is.
        is_judge = len(self._trained_parameters) < min(len(leaves), 2)
        is_fresh = not is_judge and not any(leaf.is_given for leaf in leaves)
        if not replaced and not is_fresh:
            if any(leaf.read_clock for leaf in leaves):
                return None
            message = f"nothing uses the gradients of {names}; `requires_grad_(False)` would save their cost"
            return Story(NAME, message, group.place, None, "note").finding
        story = Story(
            NAME, f"gradients reach {names}, but no optimizer holds them", group.place, group.backward.step, "warning"
        )
        made = group.place, f"this builds {counted(len(leaves), 'parameter')}"
        if isinstance(optimizer, Optimizer) and optimizer.born_clock < leaves[0].born_clock:
            story.then(optimizer.born, "the optimizer takes the parameters that exist now").then(*made)
        else:
            story.then(*made).then(getattr(optimizer, "born", ()), "the optimizer is not given them")
        story.then(group.backward.stack, f"this has given them gradients in {counted(group.rounds, 'step')}")
        if replaced:
            story.note("the optimizer still holds what they replaced, which gets no gradient")
        _suggest_registering(story, group, optimizer)
        return story.help("if they are meant to stay as they are, call `requires_grad_(False)` on them").finding

    def finish(self) -> None:
        self._withdraw_trained()
        for optimizer, passes in self._unstepped.items():
            fed = [leaf for leaf in optimizer.leaves if leaf.fed_clock]
            is_unused = not any(leaf.applied or leaf.written_clock or leaf.read_clock for leaf in fed)
            if passes >= _AT_EXIT and not optimizer.has_stepped and is_unused and self._trained is not None:
                if running_cell(optimizer.born) and not self._is_fed_in_latest_cell(fed):
                    continue
                self.context.report(_tell_unstepped(optimizer, fed, self.context))
        for group in self._groups.values():
            if not group.is_judged and group.rounds + 1 >= _AT_EXIT:
                self._judge(group)

    def _is_fed_in_latest_cell(self, leaves: list[Leaf]) -> bool:
        """If not, they belong to an experiment that the notebook has left behind."""
        began = _first_use(self.context.history.backwards[-1], self.context)
        return any(leaf.fed_clock > began for leaf in leaves)


def _is_tended(leaf: Leaf) -> bool:
    return bool(leaf.optimizers or leaf.written_clock or leaf.applied)


def _first_use(backward: Backward, context: Context) -> int:
    """When training began, as far as known. In a notebook it begins again with each cell."""
    cell = running_cell(backward.stack)
    passes = (each for each in context.history.backwards if running_cell(each.stack) == cell)
    earlier = next((each for each in passes if each is not backward), None)
    return earlier.clock if earlier else backward.clock


def _replaced(leaves: list[Leaf], optimizer: Optimizer) -> list[Leaf]:
    """The optimizer's own parameters that get no gradient any more, and that these have taken the place of."""
    idle = [leaf for leaf in optimizer.leaves if leaf.fed_clock < leaves[0].born_clock and not leaf.frozen_at]
    sources = {source() for leaf in leaves for source in leaf.sources}
    copied = [leaf for leaf in idle if leaf in sources]
    shapes = Counter(leaf.description for leaf in leaves)
    if (
        copied
        or leaves[0].born_clock < optimizer.born_clock
        or not shapes <= Counter(leaf.description for leaf in idle)
    ):
        return copied
    return [leaf for leaf in idle if leaf.description in shapes][: len(leaves)]


def _suggest_registering(story: Story, group: _Group, optimizer: object) -> None:
    built = innermost(group.place)
    container = plain_container(built)
    if container is not None:
        kind = "ModuleDict" if isinstance(container.node, ast.Dict | ast.DictComp) else "ModuleList"
        kind = kind.replace("Module", "Parameter") if called_name(built.node) == "Parameter" else kind
        story.help(
            f"a plain container hides them from `parameters()`: use `nn.{kind}`", "wrap-container", container, kind=kind
        )
    elif isinstance(optimizer, Optimizer) and optimizer.born_clock < group.leaves[0].born_clock:
        cell = running_cell(optimizer.born)
        if cell is not None and cell != running_cell(group.place):
            story.help(f"the optimizer of {cell.name} is older than these parameters: build it again")
            return
        early, late = split_at_common_function(optimizer.born, group.place)
        story.help("build the optimizer after the model is complete", "move-before", *late[-1:], *early[-1:])
        story.help("or add them with `optimizer.add_param_group`")
    else:
        story.help("pass them to the optimizer too")


def _tell_unstepped(optimizer: Optimizer, leaves: list[Leaf], context: Context) -> Finding:
    message = f"gradients reach {leaves_words(leaves, context)}, but their optimizer never steps"
    severity: Severity = "note" if any(leaf.is_given for leaf in leaves) else "warning"
    story = Story(NAME, message, optimizer.born, None, severity)
    story.then(optimizer.born, f"this {optimizer.name} holds them")
    return story.help("call its `step()` after backward").finding


def _tell_rebuilt(group: _Group) -> Finding:
    place = group.leaves[0].born
    message = "these parameters are built again in each step, so they never learn"
    story = Story(NAME, message, place, group.backward.step, "warning")
    story.then(place, f"this has made new parameters {counted(group.rebuilds + 1, 'time')}")
    story.then(group.backward.stack, "this gives them gradients, which nothing applies")
    return story.help("build them once, in `__init__`, before the optimizer is made").finding


def _tell_dropped(proposal: Proposal, context: Context) -> Finding:
    name, syntax = leaves_words([proposal.leaf], context), innermost(proposal.value.stack)
    message = f"the update of {name} goes into a new tensor, which is dropped"
    story = Story(NAME, message, syntax, proposal.value.step, "warning")
    story.then(syntax, "this makes a new tensor, and leaves the parameter as it was")
    return story.help("update it in place, under `torch.no_grad()`", "in-place", syntax).finding


_EXAMPLE = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = {}
            self.head = nn.Linear(2, 1)

        def forward(self, x):
            return self.head(self.layers[1](self.layers[0](x)))

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        optimizer.zero_grad()
        model(torch.randn(8, 2)).square().mean().backward()
        optimizer.step()
"""

RULE = Rule(
    NAME,
    "parameters get gradients, but nothing updates them",
    why="""
        gradsan starts from the leaves that backward reaches, not from `model.parameters()`. So it sees layers in a
        plain list, a criterion's own weights, a layer that `forward` builds anew, and one that was replaced after the
        optimizer was made. It also sees `w = w - lr * w.grad`, which binds a name and changes no parameter.

        It is a warning after 8 steps, or after 3 if the run ends there. It is withdrawn if they are trained later.
    """,
    faulty=_EXAMPLE.format("[nn.Linear(2, 2), nn.Linear(2, 2)]"),
    repaired=_EXAMPLE.format("nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])"),
    leaves_alone="""
        Inputs that require grad, parameters that are written by hand, copies whose gradients you read, and a wrapper's
        temporary parameters. A network that was loaded or copied gets a note, as does one that only judges an input.
    """,
    cannot_see="Plain tensors that require grad and are never updated: they look just like inputs.",
    tracker=NotOptimized,
)
