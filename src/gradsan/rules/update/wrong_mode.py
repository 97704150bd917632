from gradsan.common.units import counted
from gradsan.findings.model import Finding
from gradsan.history.events import StepEnded
from gradsan.history.failures import Failure
from gradsan.history.tracing import ancestors
from gradsan.history.update_evidence import ModeIgnored, RecurrentInEval, TrainedInEval
from gradsan.history.values import Applied, Backward, Stack
from gradsan.rules.base import Context, Detector, RepairCheck, Rule, handles
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import quoted
from gradsan.rules.suspects import Repeated, Tally
from gradsan.source.flow import split_at_common_function
from gradsan.source.paths import dotted
from gradsan.source.spelling import name_in_caller, owner_of
from gradsan.source.syntax import called_name, innermost
from gradsan.torchfacts.errors import ErrorKind
from gradsan.torchfacts.modes import BATCH_NORM
from gradsan.torchfacts.operators import CRITERIA

NAME = "wrong-mode"
_SCORING = CRITERIA | {"argmax", "max", "topk"}
_MOST_NOTES = 64


class WrongMode(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stuck = Tally[TrainedInEval](self, self._tell, 5, 3)
        # The passes in eval mode that no update has applied yet.
        self._unapplied: dict[Stack, TrainedInEval] = {}
        self._ignored: list[ModeIgnored] = []
        # Passes without gradients in training mode, until it is known whether they are evaluations.
        self._unswitched: list[ModeIgnored] = []

    @handles(TrainedInEval)
    def trained(self, event: TrainedInEval) -> None:
        self._unapplied[event.switch.stack] = event

    @handles(Applied)
    def applied(self, update: Applied) -> None:
        for stack, event in list(self._unapplied.items()):
            if any(event.backward in leaf.contributions for leaf in set(event.leaves).intersection(update.leaves)):
                self._stuck.count((stack[:1], event.was_on), self._unapplied.pop(stack))

    def _tell(self, suspect: Repeated[TrainedInEval]) -> Finding:
        event = suspect.latest
        switch, kinds = event.switch, " and ".join(event.kinds)
        name = quoted(self.context.names.of_module(switch.module), "the model")
        message = f"{name} stays in eval mode after an evaluation, and is trained with {kinds} off"
        story = Story(NAME, message, switch.stack, event.backward.step, "warning" if event.was_on else "note")
        story.then(switch.stack, "this switches it to eval mode", switch.step)
        story.then(event.evaluated_at, "this evaluates it, and no `train()` follows", switch.step)
        story.then(
            event.call.stack,
            f"this has trained it that way for {counted(suspect.evidence, 'step')}",
            event.backward.step,
        )
        if BATCH_NORM in event.kinds:
            story.note("its running statistics no longer follow the weights")
        ours, theirs = split_at_common_function(switch.stack, event.call.stack)
        advice, is_known = "switch back before training goes on", bool(ours and theirs and switch.is_whole)
        # Code after the loop may rely on the mode that the last evaluation leaves.
        if is_known and (model := name_in_caller(dotted(owner_of(ours[0], "eval", "train")), ours)):
            is_called_alike = ours[-1].scope is theirs[-1].scope
            return story.help(advice, "insert" * is_called_alike, theirs[-1], ours[-1], code=f"{model}.train()").finding
        return story.help(f"{advice}, with `train()`").finding

    @handles(ModeIgnored)
    def ignored(self, event: ModeIgnored) -> None:
        kept = self._unswitched if event.case == "never switched" else self._ignored
        if len(kept) < _MOST_NOTES:
            kept.append(event)

    @handles(Backward)
    def backward_ended(self, backward: Backward) -> None:
        if self._unswitched:
            behind = set(ancestors(backward.roots))
            self._sort_unswitched([event for event in self._unswitched if event.call not in behind])

    @handles(StepEnded)
    def step_ended(self, event: StepEnded) -> None:
        self._unswitched = []

    def _sort_unswitched(self, events: list[ModeIgnored]) -> None:
        """Keep those that went into a score. The others made targets or samples."""
        calls = self.context.history.calls() if events else []
        scored = set(ancestors(call for call in calls if call.op.name in _SCORING and call.grad_off is not None))
        self._ignored += [event for event in events if event.call in scored]
        self._unswitched = []

    def remark(self) -> None:
        self._sort_unswitched(self._unswitched)
        for event in self._ignored:
            leaf, cause = event.leaf, event.call.stack
            if leaf is not None and (
                leaf.written_clock or not leaf.frozen_by or leaf.grad_clock > leaf.frozen_by.clock
            ):
                continue
            name = quoted(self.context.names.of_module(event.module), "its module")
            if leaf is not None:
                cause = leaf.frozen_at
                message = f"this freezes {name}, but its running statistics still move: only `eval()` stops them"
            elif event.case == "left off":
                cause = event.switched_at
                if called_name(innermost(cause).node) in {"", "eval", "train"}:
                    continue
                message = f"this leaves {name} in eval mode, and it is trained with {event.kind} off: call `train()`"
            elif event.case == "in eval":
                message = f"this dropout stays on although {name} is in eval mode"
            else:
                message = f"{name} is evaluated with {event.kind} still in training mode: `eval()` is never called"
                cause = self._outermost_call(event)
            if self.context.history.has_trained:
                self.context.report(Story(NAME, message, cause, None, "note").finding)

    @staticmethod
    def _outermost_call(event: ModeIgnored) -> Stack:
        """The line that calls the model, and not the one in its `forward`."""
        stack = event.call.stack
        inside = [at for at, entry in enumerate(stack) if entry.code.co_name == "forward"]
        return stack[max(inside, default=-1) + 1 :] or stack


def explain(failure: Failure, context: Context) -> list[Finding]:
    return [_tell_refused(event, failure, context) for event in failure.all(RecurrentInEval)]


def _tell_refused(event: RecurrentInEval, failure: Failure, context: Context) -> Finding:
    name, switch = quoted(context.names.of_module(event.layer), "a recurrent layer"), event.switch
    cause = innermost(switch.stack) if event.call else innermost(switch.stack).inferred()
    story = Story(NAME, f"{name} runs in eval mode, in which cuDNN has no backward for it", cause, failure.step)
    story.then(cause, "this switches it to eval mode", switch.step)
    if event.call is not None:
        story.then(event.call.stack, "this runs it, and keeps nothing for backward", event.call.step)
    story.then(failure.stack, "backward reaches it, and raises", failure.step)
    story.help("to train it, switch back with `train()` before the forward pass")
    return story.help("for gradients in eval mode, run it under `torch.backends.cudnn.flags(enabled=False)`").finding


RULE = Rule(
    NAME,
    "a model goes on training in eval mode",
    why="""
        `eval()` lasts until `train()`. gradsan warns when a model was training, was switched for a pass that no
        backward follows, and has then been trained by the same line for 5 steps with its dropout or batch norm still
        off. 3 steps suffice if the run ends there.

        On a GPU, cuDNN has no backward for an LSTM, GRU or RNN that ran in eval mode. PyTorch raises, and gradsan
        names the `eval()`.

        These get a note, since they may be meant: dropout that stays on in a module in eval mode, as when `F.dropout`
        or attention is not told the mode; running statistics that move in a frozen batch norm; an evaluation of a model
        on which `eval()` is never called; training in eval mode that began after an evaluation, in another loop; and
        training a model that a library has left in eval mode, as `from_pretrained` does.
    """,
    example="""
        model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(2):
      +     model.train()
            for step in range(5):
                optimizer.zero_grad()
                model(torch.randn(8, 2)).square().mean().backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                model(torch.randn(8, 2))
    """,
    leaves_alone="""
        A layer or a part that is put in eval mode by itself, dropout that is switched back on to draw samples, and a
        model that is tuned in eval mode with no evaluation before.
    """,
    cannot_see="Layers of your own that read `self.training` and call no dropout or batch norm.",
    errors=(ErrorKind.RECURRENT_IN_EVAL,),
    explain=explain,
    detector=WrongMode,
    sensors=("gradients", "modes", "recurrent_modes"),
    repair_check=RepairCheck.NEW_UPDATE,
)
