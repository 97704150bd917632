import ast
from dataclasses import dataclass, field

from gradsan.common.units import counted, share_words
from gradsan.findings.model import Finding, Severity
from gradsan.history.update_evidence import FreezeUndone, FrozenScaled, IdleFreeze, MaskedMoved
from gradsan.history.values import Applied, Leaf, Optimizer, Stack
from gradsan.rules.base import Context, Detector, RepairCheck, Rule, handles
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.rules.suspects import Checksums, Repeated, Suspect, Suspects, Tally
from gradsan.source.paths import dotted
from gradsan.source.spelling import assignments_to, files_of, owner_of
from gradsan.source.syntax import Syntax, called_name, innermost

NAME = "frozen-changes"
_PATIENCE, _AT_EXIT = 5, 3
_MOST_FREEZES = 4096


@dataclass(eq=False)
class _Moving(Suspect):
    """The leaves that one line was meant to freeze. The evidence is the updates in a row that have taken them in."""

    patience, patience_at_exit = _PATIENCE, _AT_EXIT
    leaves: list[Leaf]
    update: Applied
    # None if the freeze worked, but left an old gradient.
    freeze: IdleFreeze | None
    checksums: Checksums = field(default_factory=Checksums)


class FrozenChanges(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._freezes: dict[int, IdleFreeze] = {}
        self._idle: dict[Leaf, IdleFreeze] = {}
        self._moving = Suspects[_Moving](self, self._judge)
        self._masked = Tally[MaskedMoved](self, self._tell_masked, _PATIENCE, _AT_EXIT)
        self._scaled = Tally[FrozenScaled](self, self._judge_scaled, _PATIENCE, _AT_EXIT)
        self._before_scaling = Checksums()

    @handles(IdleFreeze)
    def frozen(self, event: IdleFreeze) -> None:
        if len(self._freezes) < _MOST_FREEZES:
            self._freezes[event.owner] = event
            self._idle |= dict.fromkeys(event.leaves, event)

    @handles(FreezeUndone)
    def thawed(self, event: FreezeUndone) -> None:
        for leaf in getattr(self._freezes.pop(event.owner, None), "leaves", ()):
            self._idle.pop(leaf, None)

    @handles(Applied)
    def applied(self, event: Applied) -> None:
        groups: dict[tuple[Stack, str], tuple[IdleFreeze | None, list[Leaf]]] = {}
        for leaf in event.leaves:
            freeze, frozen_by = self._idle.get(leaf), leaf.frozen_by
            if freeze is not None and not (frozen_by and frozen_by.clock > freeze.clock):
                groups.setdefault((freeze.stack[:1], freeze.attribute), (freeze, []))[1].append(leaf)
            elif frozen_by and 0 < leaf.grad_clock < frozen_by.clock and not self.context.live.is_trainable(leaf):
                groups.setdefault((frozen_by.stack[:1], ""), (None, []))[1].append(leaf)
        for key, suspect in list(self._moving.items()):
            # A freeze for a step or two, as between the halves of a GAN's step, is no pause in training.
            is_own = suspect.update.by is event.by and isinstance(event.by, Optimizer)
            if is_own and key not in groups and not suspect.is_judged:
                del self._moving[key]
        for key, (freeze, leaves) in groups.items():
            suspect = self._moving.setdefault(key, _Moving(leaves, event, freeze))
            if suspect.seen_step != event.step and not suspect.is_judged:
                suspect.checksums.add(leaves if suspect.evidence == 1 else [], self.context.live)
                suspect.update, suspect.seen_step, suspect.evidence = event, event.step, suspect.evidence + 1
                self._moving.review(suspect)

    def _judge(self, suspect: _Moving) -> Finding | None:
        leaves = suspect.checksums.changes(self.context.live)
        if not any(leaves.values()):
            return None
        if suspect.freeze is not None:
            return self._tell_idle(suspect, suspect.freeze)
        # The program may be putting them back, or moving them itself.
        if any(leaf.frozen_by and leaf.written_clock > leaf.frozen_by.clock for leaf in leaves):
            return None
        return self._tell_leftover(suspect)

    def _tell_idle(self, suspect: _Moving, freeze: IdleFreeze) -> Finding:
        names, update, name = leaves_words(suspect.leaves, self.context), suspect.update, freeze.attribute
        near = files_of(freeze.stack, update.stack, suspect.leaves[0].made_at)
        assignments = assignments_to(name, near)
        cause = innermost(freeze.stack).whole_statement() if freeze.stack else None
        if cause is None:
            cause = assignments[0].inferred() if assignments else innermost(suspect.leaves[0].made_at or update.stack)
        statement = cause.node if isinstance(cause.node, ast.Assign) else None
        owner = getattr(statement.targets[0], "value", None) if statement else None
        why = {
            "module": f"`{name}` on a module is only an attribute",
            "alias": "this sets the flag of a detached alias, not of the parameter",
            "misspelling": f"`{name}` is only an attribute, since the flag is `requires_grad`",
        }[freeze.target]
        # A class may keep an option under that name.
        severity: Severity = "note" if dotted(owner) == "self" else "warning"
        story = Story(
            NAME,
            f"this freezes nothing, and {names} go{'es' * (len(suspect.leaves) == 1)} on training",
            cause,
            update.step,
            severity,
        )
        story.then(cause, why).then(
            update.stack, f"this has changed the weights in {counted(suspect.evidence, 'step')} since"
        )
        if freeze.target == "alias":
            return story.help(
                "call `requires_grad_(False)` on the parameters, as `named_parameters()` gives them"
            ).finding
        # Another assignment may be meant to thaw them, and would have to change too.
        targets = [each.node.targets[0] for each in assignments if isinstance(each.node, ast.Assign)]
        advice = "call `requires_grad_`, which sets the flag of each parameter"
        if not statement or not owner or [*map(ast.unparse, targets)].count(ast.unparse(statement.targets[0])) != 1:
            return story.help(advice).finding
        code = f"{cause.code_of(owner)}.requires_grad_({cause.code_of(statement.value)})"
        return story.help(advice, "replace", cause, code=code, alters="parameters").finding

    def _tell_leftover(self, suspect: _Moving) -> Finding:
        leaves, update = suspect.leaves, suspect.update
        freeze, names = innermost(leaves[0].frozen_at), leaves_words(leaves, self.context)
        message = f"the optimizer still moves {names}, frozen with a `.grad` left on"
        story = Story(NAME, message, freeze, update.step, "warning")
        story.then(
            freeze, "this stops new gradients, but leaves the old one", getattr(leaves[0].frozen_by, "step", None)
        )
        story.then(update.stack, "this steps whatever has a `.grad`, with momentum and weight decay", update.step)
        story.note(f"that has changed them in {counted(suspect.evidence, 'step')} since the freeze")
        advice = "set their `.grad` to None when you freeze them"
        if (code := _clearing(freeze)) is None:
            return story.help(advice).finding
        return story.help(advice, "insert", freeze, code=code, after="yes", alters="parameters").finding

    @handles(FrozenScaled)
    def scaled(self, event: FrozenScaled) -> None:
        if event.stack not in self._scaled:
            self._before_scaling.add([event.leaf], self.context.live)
        self._scaled.count(event.stack, event)

    def _judge_scaled(self, suspect: Repeated[FrozenScaled]) -> Finding | None:
        leaf, stack, live = suspect.first.leaf, suspect.first.stack, self.context.live
        # The factor may be 1, and the freeze may have been for a step or two.
        if not self._before_scaling.changes(live).get(leaf) or live.is_trainable(leaf):
            return None
        name = leaves_words([leaf], self.context)
        story = Story(NAME, f"the optimizer decays {name}, which is frozen", stack, int(suspect.seen_step), "warning")
        story.then(leaf.frozen_at, "this freezes it").then(leaf.optimizers[0].made_at, "this takes it all the same")
        story.then(stack, f"this has scaled it in {counted(suspect.evidence, 'step')}, without a gradient")
        return story.help(
            "skip the parameters whose `.grad` is None, or leave frozen ones out of the optimizer"
        ).finding

    @handles(MaskedMoved)
    def masked(self, event: MaskedMoved) -> None:
        self._masked.count(event.leaf, event)

    def _tell_masked(self, suspect: Repeated[MaskedMoved]) -> Finding:
        event = suspect.latest
        leaf, update, optimizer = event.leaf, event.update, event.update.optimizer
        options = next((group.options for group in update.groups if leaf in group.leaves), {})
        force = "weight decay" if options.get("weight_decay") else "momentum"
        message = f"{force} moves the elements of {leaves_words([leaf], self.context)} whose gradient is set to zero"
        cause = optimizer.made_at if force == "weight decay" or not event.masked_at else event.masked_at
        story = Story(NAME, message, cause, update.step, "warning")
        decay = f" with a weight decay of {options.get('weight_decay')}" if force == "weight decay" else ""
        story.then(optimizer.made_at, f"this builds {optimizer.name}{decay}")
        story.then(event.masked_at, "this zeroes their gradient, to hold them still")
        story.then(
            update.stack, f"this has moved them by {share_words(event.distance)} in {counted(suspect.evidence, 'step')}"
        )
        if not event.masked_at:
            story.note("a hook on the parameter zeroes their gradient")
        masked = {each.latest.leaf for each in self._masked.values()}
        made = innermost(optimizer.made_at)
        trained = {each for each in optimizer.leaves if each.grad_clock}
        if force == "weight decay":
            is_editable = trained <= masked and called_name(made.node) == optimizer.name and len(update.groups) == 1
            story.help(
                "train it without weight decay", "set-keyword" * is_editable, made, name="weight_decay", value="0.0"
            )
        else:
            story.help("zero the optimizer's state for those elements when the masking begins")
        return story.help("or write their old values back after each step").finding


def _clearing(freeze: Syntax) -> str | None:
    """The statement that drops the gradients of what this one freezes."""
    if isinstance(freeze.node, ast.Attribute):
        return (
            f"{freeze.code_of(freeze.node.value)}.grad = None"
            if _is_false(getattr(freeze.statement, "value", None))
            else None
        )
    owner = owner_of(freeze, "requires_grad_")
    if owner is None or not any(map(_is_false, getattr(freeze.node, "args", ()))):
        return None
    loops = (
        node.target
        for node in freeze.outwards()
        if isinstance(node, ast.For) and "parameters" in called_name(node.iter)
    )
    is_tensor = any(dotted(owner) == dotted(each) for target in loops for each in ast.walk(target))
    return freeze.code_of(owner) + (".grad = None" if is_tensor else ".zero_grad()")


def _is_false(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is False


RULE = Rule(
    NAME,
    "weights that the program froze still move",
    why="""
        gradsan warns when weights have changed in 5 steps in a row, or in 3 if the run ends there, after one of these:

        - `requires_grad = False` was set on a module or a detached alias, or was misspelled. None of that has any
          effect.
        - A parameter was frozen while it had a `.grad`. An optimizer steps whatever has one, so that gradient, momentum
          and weight decay go on moving it.
        - The same elements of a gradient are set to zero in each step, by a write or a hook, but weight decay or
          momentum moves them.
        - A frozen parameter is in an optimizer of your own that decays it before it looks for a gradient.
    """,
    example="""
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
      - model[0].requires_grad = False
      + model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            optimizer.zero_grad()
            model(torch.randn(8, 2)).square().mean().backward()
            optimizer.step()
    """,
    leaves_alone="""
        Elements that are written back after the step, masks that change, rows of an embedding that no batch happens to
        use, and gradients that are assigned by hand. A module that sets `self.requires_grad` gets a note.
    """,
    cannot_see="Masks inside an optimizer's own step, and those on sparse or sharded gradients.",
    detector=FrozenChanges,
    sensors=("gradients", "freezes", "masks", "step_signatures"),
    repair_check=RepairCheck.NEW_UPDATE,
)
