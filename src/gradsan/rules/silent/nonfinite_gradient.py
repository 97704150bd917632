from gradsan.history.evidence import NonFinite, NonFiniteWeights
from gradsan.rules.base import Detector, Rule, handles
from gradsan.rules.shared.graphs import around_call
from gradsan.rules.shared.nonfinite import guilty_in, start_story
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.source.syntax import innermost

NAME = "nonfinite-gradient"


class NonFiniteGradient(Detector):
    @handles(NonFiniteWeights)
    def found_in_weights(self, event: NonFiniteWeights) -> None:
        names, steps = leaves_words(event.leaves, self.context), f"{event.first_step} and {event.last_step}"
        cause = innermost(event.backward.stack).inferred()
        story = Story(NAME, f"{names} became NaN or Inf between steps {steps}", cause, None, "warning")
        story.finding.watch_steps = f"{event.first_step}:{event.last_step}"
        self.context.report(story.then(cause, "probably through a gradient from this pass").finding)

    @handles(NonFinite)
    def traced(self, event: NonFinite) -> None:
        backward, guilty, story = event.backward, guilty_in(event), start_story(NAME, event)
        applied = event.leaves[0].applied
        if applied is not None and applied.clock > backward.clock:
            story.then(applied.stack, "this writes it into the weights")
        story.note(f"now not finite: {leaves_words(event.leaves, self.context)}")
        story.finding.graph = around_call(backward.roots, guilty.maker, story.finding.message, self.context)
        self.context.report(story.finding)


RULE = Rule(
    NAME,
    "a NaN or Inf in a gradient was applied to the weights",
    why="""
        Some operations have a finite value but no finite derivative: `sqrt` at 0, `acos` at 1, `x ** 0.5`. Others are
        given a NaN that is masked later, with `torch.where` or an index. That hides it in forward, but in backward
        0 * NaN is NaN. One such step ruins the weights for good.

        gradsan names the operation that first made the NaN or Inf, and the input values that did it. If that
        operation has no graph, as when advantages are normalised, it is named too. In a lightly watched step some of
        this is inferred, and the finding says so.
    """,
    example="""
        x = torch.zeros(4, requires_grad=True)
        optimizer = torch.optim.SGD([x], lr=0.1)
      - torch.sqrt(x.square().sum()).backward()
      + torch.sqrt(x.square().sum() + 1e-12).backward()
        optimizer.step()
    """,
    leaves_alone="""
        Infinities and NaN in forward that leave the gradients finite, such as attention masks. Gradients that never
        reach the weights, because a GradScaler or your own code skips the step or replaces them.
    """,
    cannot_see="""
        The inside of a compiled region that cannot be run again, the input values under checkpointing, and sharded or
        sparse gradients. Once a weight holds NaN, nothing further is reported.
    """,
    detector=NonFiniteGradient,
    sensors=("gradients", "nonfinite"),
)
