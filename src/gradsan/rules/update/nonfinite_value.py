from dataclasses import dataclass

from gradsan.common.units import counted, number_words
from gradsan.findings.model import Finding
from gradsan.history.evidence import GradientsCleared, NonFinite
from gradsan.history.update_evidence import NonFiniteGradient, NonFiniteLoss, Poisoned, ScaleUpdated, Source
from gradsan.history.values import COMPILED_REGION, Applied, Backward
from gradsan.rules.base import Context, Detector, Rule, handles
from gradsan.rules.shared.nonfinite import CHECK_DATA, advice_for, start_story
from gradsan.rules.shared.story import TRY_EAGER, Story
from gradsan.rules.shared.words import leaves_words, op_words
from gradsan.rules.suspects import Suspect, Suspects
from gradsan.source.syntax import innermost
from gradsan.torchfacts.operators import UNSEEN

NAME = "nonfinite-value"
_IN_FLOAT32 = "compute this in float32: cast its inputs with `.float()`, inside `torch.autocast(..., enabled=False)`"
# Skipped steps in a row: behind a non-finite loss, during a run and at its end; and behind a finite one.
_PATIENCE, _AT_EXIT, _BACKING_OFF = 12, 5, 24


@dataclass(eq=False)
class _Stall(Suspect):
    """The evidence is the steps in a row that were skipped for their gradients."""

    gradient: NonFinite | None = None
    loss: NonFiniteLoss | None = None
    scaler: ScaleUpdated | None = None
    bad_losses: int = 0

    def is_ripe(self, *, at_exit: bool) -> bool:
        if self.bad_losses >= (_AT_EXIT if at_exit else _PATIENCE):
            return True
        # No overflow is left for a scale below 1 to cure.
        is_hopeless = self.scaler is None or self.scaler.factor < 1
        return is_hopeless and self.evidence >= (_PATIENCE if at_exit else _BACKING_OFF)


class NonFiniteValue(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stalls = Suspects[_Stall](self, _tell_stall)
        # What is known of the gradients that have been neither applied nor skipped yet.
        self._gradient: NonFinite | None = None
        self._loss: NonFiniteLoss | None = None
        self._has_scaler = False

    @handles(NonFiniteGradient)
    def gradient(self, event: NonFiniteGradient) -> None:
        if self._gradient is None or self._gradient.backward is not event.found.backward:
            self._gradient = event.found

    @handles(NonFiniteLoss)
    def loss(self, event: NonFiniteLoss) -> None:
        self._loss = event

    @handles(ScaleUpdated)
    def scale_updated(self, event: ScaleUpdated) -> None:
        self._has_scaler = True
        if event.has_skipped:
            self._skipped(event)
        else:
            self._went_on()

    @handles(GradientsCleared)
    def cleared(self, event: GradientsCleared) -> None:
        if not self._has_scaler and self._gradient is not None and self._gradient.backward in event.passes:
            self._skipped(None)

    @handles(Applied)
    def applied(self, event: Applied) -> None:
        # A fused optimizer is called for a skipped step too.
        if not self._has_scaler and event.leaves:
            self._went_on()

    def _went_on(self) -> None:
        self._gradient = self._loss = None
        if self._stalls:
            self._stalls.withdraw(self._stalls.pop(None))

    def _skipped(self, scaler: ScaleUpdated | None) -> None:
        stall = self._stalls.setdefault(None, _Stall())
        stall.gradient, stall.loss, stall.scaler = self._gradient or stall.gradient, self._loss, scaler
        stall.evidence, stall.bad_losses = stall.evidence + 1, stall.bad_losses + 1 if self._loss else 0
        stall.seen_step, self._gradient, self._loss = self.context.history.step, None, None
        if not self.context.history.ruined:
            self._stalls.review(stall)

    def finish(self) -> None:
        if self.context.history.ruined:
            self._stalls.clear()

    @handles(Poisoned)
    def poisoned(self, event: Poisoned) -> None:
        tell = {"weights": _tell_weights, "buffer": _tell_buffer, "state": _tell_state}[event.where]
        story = tell(event, leaves_words(event.leaves, self.context))
        if event.sound_step is not None and event.step - event.sound_step > 1:
            story.note(f"it happened between steps {event.sound_step} and {event.step}")
            story.finding.watch_steps = f"{event.sound_step}:{event.step}" if event.where == "buffer" else None
        self.context.report(story.finding)


def _tell_stall(stall: _Stall) -> Finding | None:
    if stall.loss is not None and stall.loss.source is not None:
        story = _start_in_forward(stall.loss.source, stall.loss.backward)
    elif stall.gradient is not None:
        story = start_story(NAME, stall.gradient)
    elif stall.scaler is not None:
        story = Story(NAME, "the gradients stay non-finite", stall.scaler.call.stack, stall.scaler.call.step)
        story.help("run the step without the scaler and with `--every-step`, to see where they begin")
    else:
        return None
    story.finding.message += ", and every step is skipped"
    skipped = f"{counted(stall.evidence, 'step')} in a row"
    if stall.scaler is None:
        return story.note(f"the program has dropped the gradients of {skipped}").finding
    label = f"the scaler has skipped {skipped}, and its scale has fallen to {number_words(stall.scaler.factor)}"
    return story.then(stall.scaler.call.stack, label).finding


def _start_in_forward(source: Source, backward: Backward) -> Story:
    call, operation = source.call, op_words(source.call.op.name)
    if call.op is COMPILED_REGION:
        region = innermost(call.stack).inferred()
        story = Story(
            NAME, f"the loss stays non-finite, because a compiled region gives {source.kind}", region, backward.step
        )
        story.then(region, "this runs the region").then(backward.stack, "so the gradients are not finite, at any scale")
        return story.note(TRY_EAGER).help(CHECK_DATA)
    is_overflow = source.kind == "Inf" and source.dtype == "float16"
    what = f"{operation} overflows float16" if is_overflow else f"{operation} gives {source.kind}"
    what = f"an input holds {source.kind}" if source.is_data else what
    story = Story(NAME, f"the loss stays non-finite, because {what}", call.stack or backward.stack, backward.step)
    story.then(call.stack, "it enters here" if source.is_data else f"this gives the first {source.kind}")
    if source.turned_by is not None:
        story.then(source.turned_by.stack, f"{op_words(source.turned_by.op.name)} turns that into NaN")
    story.then(backward.stack, "so the gradients are not finite, at any scale")
    if is_overflow and not source.is_data:
        return (
            story.note("float16 ends at 65,504")
            .help(_IN_FLOAT32)
            .help("or use bfloat16, which has the range of float32")
        )
    return story.help(CHECK_DATA if source.is_data else advice_for(operation, is_value=True))


def _tell_weights(event: Poisoned, names: str) -> Story:
    if event.how == "made":
        story = Story(NAME, f"{event.kind} is in {names} before any step", event.stack, event.step)
        story.then(event.stack, "it has been there since this made or loaded them")
        return story.help("initialise every parameter: `torch.empty` and `to_empty` leave the memory as it was")
    story = Story(NAME, f"this {event.how} puts {event.kind} into {names}", event.stack, event.step)
    story.then(event.optimizer.made_at if event.optimizer else (), f"this optimizer works in {event.dtype}")
    story.then(event.stack, "backward gave finite gradients, but after this the weights are not finite")
    if event.how == "write":
        return story.help("keep a divisor away from 0, and check the values that this writes")
    if event.dtype == "float16":
        story.note("in float16 an `eps` of 1e-8 is 0, and so is the square of a small gradient")
        return story.help("keep the trained parameters in float32, or raise `eps` to 1e-4")
    return story.help("check the learning rate, and what the step divides by or takes the root of")


def _tell_buffer(event: Poisoned, names: str) -> Story:
    birth, write = event.birth, innermost(event.stack)
    is_born = birth is not None and not birth.is_inferred and birth.call.op is not UNSEEN and birth.call.stack
    cause = (
        innermost(birth.call.stack) if birth and is_born else write if event.sound_step is None else write.inferred()
    )
    story = Story(NAME, f"{event.kind} has got into {event.name}, and stays there", cause, event.step)
    if birth and is_born:
        story.then(cause, "this brings it" if birth.is_data else f"{op_words(birth.call.op.name)} makes it")
    story.then(write if is_born else cause, "this averages it in, during the forward pass")
    story.note("skipping the step keeps it from the weights, but not from a buffer")
    return story.help("check the batch before the forward pass, or put the buffers back when a step is skipped")


def _tell_state(event: Poisoned, names: str) -> Story:
    message = f"the optimizer's `{event.name}` holds {event.kind} for {names}, whose elements there no longer learn"
    story = Story(NAME, message, event.stack, event.step)
    story.then(event.stack, f"this has overflowed {event.dtype}" if event.kind == "Inf" else "this has put it there")
    return story.help("clip the gradients before the step, and keep the trained parameters in float32")


RULE = Rule(
    NAME,
    "NaN or Inf is in a weight, a buffer or an optimizer's state, or stops all learning",
    why="""
        A NaN or Inf can do harm without being an applied gradient.

        If the loss is never finite, a `GradScaler` skips every step and says nothing. After 12 such steps in a row, or
        5 if the run ends there, gradsan names the operation that first made it from finite inputs, or the input that
        brought it. To find that, it reads the result of every call for two forward passes. Behind a finite loss, it
        waits until the scale has fallen below 1.

        Skipping a step does not protect running statistics, which change in the forward pass. An optimizer can make
        NaN by itself, as Adam does in float16, or keep an Inf in its state. A parameter may never have been
        initialised. Each of these is an error.
    """,
    example="""
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            x = torch.randn(8, 2) / (step != 2)
      +     if not x.isfinite().all():
      +         continue
            loss = model(x).square().mean()
            if loss.isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    """,
    leaves_alone="""
        Masks of -Inf, NaN that marks missing targets, a scaler that backs off, a few batches that are skipped, and
        buffers that the program puts right within a step.
    """,
    cannot_see="""
        A loss that is skipped before backward, and a weight of Inf in float32, which may be a mask. Buffers and
        optimizer state that go bad in a lightly watched step are found in the next window, without the batch.
    """,
    detector=NonFiniteValue,
    sensors=("gradients", "nonfinite", "scalers", "poisons", "nonfinite_losses"),
)
