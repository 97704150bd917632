from collections import Counter
from collections.abc import Sequence

from gradsan.findings.model import Finding
from gradsan.history.evidence import Replicated
from gradsan.history.failures import Failure
from gradsan.history.tracing import ancestors, leaves_behind
from gradsan.history.values import Leaf
from gradsan.rules.base import Context, Rule
from gradsan.rules.shared.cuts import REENTRANT, cuts_before, suggest_joining, tell_cut
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.torchfacts.errors import ErrorKind

NAME = "ddp-mismatch"


def explain(failure: Failure, context: Context) -> list[Finding]:
    model = next(iter(failure.all(Replicated)), None)
    if model is None:
        return []
    if ErrorKind.DDP_READY_TWICE in failure.kinds:
        index = failure.kinds.get(ErrorKind.DDP_PARAMETER_INDEX)
        twice = model.leaves[int(index[0]) : int(index[0]) + 1] if index else []
        return [_tell_twice(failure, twice, context)]
    return _tell_unused(failure, model, context)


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


def _tell_unused(failure: Failure, model: Replicated, context: Context) -> list[Finding]:
    history = context.history
    passes = [backward for backward in history.backwards if backward.accumulates]
    last = next((backward for backward in reversed(passes) if backward.outer is None), None)
    listed = list(map(int, " ".join(failure.kinds.get(ErrorKind.DDP_UNUSED_INDICES, ())).split()))
    reached = {leaf for backward in passes if last and last in (backward, backward.outer) for leaf in backward.reached}
    if listed and max(listed) < len(model.leaves):
        unused = [model.leaves[index] for index in listed]
    else:
        unused = [leaf for leaf in model.leaves if leaf not in reached]
    if not unused:
        return []
    cuts = cuts_before(last.roots if last else (), history)
    cut = next((cut for cut in cuts if set(leaves_behind(cut)) & set(unused)), None)
    since = passes[-2].clock if len(passes) > 1 else 0
    calls = (call for call in history.calls() if call.clock > since and call.tracked)
    use = next((call for call in calls if any(source.leaf in unused for source in call.inputs)), None)
    made_at = unused[0].made_at[:1] != model.stack[:1] and unused[0].made_at
    cause = cut.stack if cut else use.stack if use else made_at or model.stack
    message = f"DistributedDataParallel waits for a gradient that never comes, for {leaves_words(unused, context)}"
    story = Story(NAME, message, cause, failure.step)
    if not (cut or use):
        story.then(cause, "this is built, and not used in that step")
    story.then(model.stack, "this expects a gradient for every parameter in every step")
    if cut is not None:
        tell_cut(story, cut)
        suggest_joining(story, cut)
    elif use is not None:
        story.then(use.stack, "this result has no part in the loss", use.step)
    story.then(last.stack if last else (), "this backward does not reach them", last.step if last else None)
    story.then(failure.stack, "the next forward pass raises", failure.step)
    search = "if they are unused in some steps, let DDP look for that, at the cost of a graph walk a step"
    story.help(search, "set-keyword", model.stack, name="find_unused_parameters", value="True")
    return [story.help("if they are never used, freeze or remove them before wrapping the model").finding]


RULE = Rule(
    NAME,
    "DistributedDataParallel gets no gradient for a parameter, or gets two",
    why="""
        DistributedDataParallel expects exactly one gradient for each parameter in each step. If one is missing,
        the next forward pass raises "Expected to have finished reduction". If one comes twice, as when a layer
        runs in two reentrant checkpoints, backward raises "mark a variable ready only once". PyTorch gives the
        parameter's number; gradsan gives its name and line.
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
