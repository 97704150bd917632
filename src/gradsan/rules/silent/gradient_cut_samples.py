"""Finds a `sample()` that was meant to be an `rsample()`, although its parameters still get a gradient."""

from dataclasses import dataclass

from gradsan.findings.model import Finding
from gradsan.history.tracing import ancestors
from gradsan.history.values import Backward, Leaf, Value
from gradsan.rules.base import Context
from gradsan.rules.shared.cuts import is_sample, suggest_joining
from gradsan.rules.shared.graphs import around_cut
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.rules.silent.gradient_cut_notes import NAME
from gradsan.rules.silent.gradient_cut_terms import computed_from, summands

# These have no differentiable form.
_DISCRETE = frozenset({"multinomial", "bernoulli", "binomial", "poisson", "floor", "argmax"})
_LOGARITHMS = frozenset({"log", "log1p", "softplus", "log_sigmoid"})
_MULTIPLYING = frozenset({"mul", "mul_", "__imul__", "__rmul__", "matmul", "__matmul__", "dot", "einsum"})


@dataclass
class JudgedSample:
    """A term of the loss is a verdict on a sample, as a critic's on an action."""

    cut: Value
    added: Value
    # The trained parameters behind the sample, and those of the judge.
    sampler: list[Leaf]
    judge: set[Leaf]


def judged_sample(backward: Backward, cuts: dict[Value, list[Leaf]], calls: list[Value]) -> JudgedSample | None:
    """`calls` are those behind the loss, and `cuts` the cuts among them with their leaves."""
    reached = {leaf for leaf in backward.reached if leaf.optimizers}
    for stack in dict.fromkeys(cut.stack for cut in cuts if cut.step == backward.step and is_sample(cut)):
        own = [cut for cut in cuts if cut.stack == stack]
        sampler = list(dict.fromkeys(leaf for cut in own for leaf in cuts[cut] if leaf in reached))
        if not sampler or any(call.stack == stack and call.op.name in _DISCRETE for call in calls):
            continue
        drawn = computed_from(own, calls)
        if any(_weighs_log_probability(call, drawn, sampler) for call in drawn):
            continue
        for term, added in summands(backward.roots):
            if added is not None and term in drawn and not _reaches(term, sampler):
                path = [call for call in ancestors([term]) if call in drawn and call.stack != stack]
                used = {source.leaf for call in path for source in call.inputs}
                judge = {leaf for leaf in used if leaf is not None and leaf.is_parameter}.difference(sampler)
                # With no network, it may be the part of a log-density that corrects for squashing.
                if judge or (path and not any(call.op.name in _LOGARITHMS for call in path)):
                    return JudgedSample(own[0], added, sampler, judge)
    return None


def _reaches(value: Value, leaves: list[Leaf]) -> bool:
    return not {source.leaf for source in ancestors([value], across_cuts=False)}.isdisjoint(leaves)


def _weighs_log_probability(call: Value, drawn: set[Value], sampler: list[Leaf]) -> bool:
    """As a score-function estimator does, which needs no gradient through the sample."""
    if call.op.name not in _MULTIPLYING or not call.tracked or len(call.inputs) != 2:
        return False
    return drawn.issuperset(call.inputs) and _reaches(call, sampler)


def tell_sample(sample: JudgedSample, backward: Backward, context: Context) -> Finding:
    names = leaves_words(sample.sampler, context)
    message = f"a term of the loss gives {names} no gradient, because a sample has no graph"
    story = Story(NAME, message, sample.cut.stack, backward.step, "warning")
    story.then(sample.cut.stack, "this draws from their distribution, and drops the graph")
    story.then(sample.added.stack, "so the term that judges the sample cannot improve it")
    story.then(backward.stack, "this trains them on the other terms alone")
    story.finding.graph = around_cut(backward.roots, sample.cut, context)
    suggest_joining(story, sample.cut, context.history)
    return story.finding
