from collections import Counter
from collections.abc import Sequence

from gradsan.findings.model import Finding
from gradsan.history.evidence import Replicated
from gradsan.history.failures import Failure
from gradsan.history.tracing import ancestors
from gradsan.history.values import Leaf
from gradsan.rules.base import Context, Rule
from gradsan.rules.raised.ddp_mismatch_unused import NAME, tell_unused
from gradsan.rules.shared.cuts import REENTRANT, suggest_joining
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.torchfacts.errors import ErrorKind


def explain(failure: Failure, context: Context) -> list[Finding]:
    model = next(iter(failure.all(Replicated)), None)
    if model is None:
        return []
    if ErrorKind.DDP_READY_TWICE in failure.kinds:
        index = failure.kinds.get(ErrorKind.DDP_PARAMETER_INDEX)
        twice = model.leaves[int(index[0]) : int(index[0]) + 1] if index else []
        return [_tell_twice(failure, twice, context)]
    return tell_unused(failure, model, context)


def _tell_twice(failure: Failure, twice: Sequence[Leaf], context: Context) -> Finding:
    name = leaves_words(twice, context) or "a parameter"
    message = f"DistributedDataParallel gets the gradient of {name} twice"
    outer = failure.backward and (failure.backward.outer or failure.backward)
    checkpoints = [call for call in ancestors(outer.roots if outer else ()) if call.op.name == REENTRANT]
    if checkpoints:
        # The forward pass of a checkpoint shows which parameters it uses, though it builds no graph.
        uses = [c for c in context.history.calls() if c.grad_off is not None and any(i.leaf in twice for i in c.inputs)]
        stacks = [call.stack for call in checkpoints]
        counts = Counter(stack for stack in stacks if any(use.stack[-len(stack) :] == stack for use in uses))
        counts = counts or Counter(stacks)
        call = next(call for call in checkpoints if call.stack == counts.most_common(1)[0][0])
        story = Story(NAME, message, call.stack, failure.step)
        story.then(call.stack, "each reentrant checkpoint delivers its own gradient for the parameters that it uses")
        story.then(outer.stack if outer else (), "the second one arrives in this backward, which raises")
        suggest_joining(story, call)
        return story.finding
    passes = (each for each in context.history.backwards if each.accumulates and each.step == failure.step)
    earlier = [each for each in passes if each is not failure.backward]
    uses = [call for call in ancestors(outer.roots if outer else ()) if any(i.leaf in twice for i in call.inputs)]
    cause = earlier[-1].stack if earlier else max(uses, key=lambda call: call.clock).stack if uses else failure.stack
    story = Story(NAME, message, cause, failure.step)
    story.then(cause, "this backward delivers it once" if earlier else "this uses it outside the wrapped forward pass")
    story.then(failure.stack, "this delivers it again, and raises")
    return story.help("use parameters only inside the wrapped forward pass, and call backward once for each").finding


RULE = Rule(
    NAME,
    "DistributedDataParallel gets no gradient for a parameter, or gets two",
    why="""
        DistributedDataParallel expects exactly one gradient for each parameter in each step. If one is missing,
        the next forward pass raises "Expected to have finished reduction". If one comes twice, as when a layer
        runs in two reentrant checkpoints, backward raises "mark a variable ready only once". PyTorch gives the
        parameter's number; gradsan gives its name and line.

        The parameters that count are those that required grad when the model was wrapped, so freeze layers first.
    """,
    example="""
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        model = nn.Linear(2, 1)
      - model.spare = nn.Linear(2, 1)
      + model.spare = nn.Linear(2, 1).requires_grad_(False)
        model = nn.parallel.DistributedDataParallel(model)
        for step in range(2):
            model(torch.randn(3, 2)).sum().backward()
    """,
    leaves_alone="Unused parameters under `find_unused_parameters=True`.",
    cannot_see="Ranks that hang because they took different branches.",
    errors=(ErrorKind.DDP_UNFINISHED, ErrorKind.DDP_READY_TWICE),
    explain=explain,
    sensors=("ddp",),
    supersedes=("gradient-cut",),
)
