"""The notes of `gradient-cut`: facts about a loss that may well be deliberate."""

from collections.abc import Iterable

from gradsan.findings.model import Finding
from gradsan.history.tracing import ancestors, depth_first, unaliased
from gradsan.history.values import Backward, Leaf, Optimizer, Value
from gradsan.rules.base import Context
from gradsan.rules.shared.cuts import COPYING, cut_words, is_sample
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.torchfacts.operators import ADDING, COMPARISONS, DETACHING, SCALING, SUBTRACTING, Role

NAME = "gradient-cut"
_CONSTANTS = frozenset({"zeros", "ones", "full", "empty", "eye", "tensor", "exponential_"})
_CHOOSING = frozenset(
    {"argmax", "argmin", "argsort", "topk", "sort", "max", "min", "multinomial", "bernoulli", "nonzero"}
)
_FROZEN_STEPS = 10
_CRITERIA = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")


def partial_cut(cuts: dict[Value, list[Leaf]], backward: Backward) -> tuple[int, Finding] | None:
    """The likeliest slip among the cuts whose parameters get a gradient by another path, and its rank."""
    reached = {leaf for leaf in backward.reached if leaf.optimizers}
    smooth = _smoothly_behind(backward.roots)
    near = [cut for cut, leaves in cuts.items() if cut in smooth and not reached.isdisjoint(leaves)]
    fed_to_layers = {call.inputs[0] for call in smooth if any(source.leaf for source in call.inputs[1:])}
    ranked = [(rank, cut) for cut in near if (rank := _rank(cut, cut in fed_to_layers))]
    estimators = set()
    for rank, cut in sorted(ranked, key=lambda pair: pair[0]):
        is_current = all(source.step == backward.step for source in cut.inputs if source.leaf is None)
        if cut.stack in estimators or _is_straight_through(cut, smooth):
            estimators.add(cut.stack)
        elif is_current:
            message = f"{cut_words(cut)}, so the parameters behind this get gradients only by other paths"
            return rank, Story(NAME, message, cut.stack, cut.step, "note").finding
    return None


def _smoothly_behind(roots: Iterable[Value]) -> set[Value]:
    """What reaches the roots by another way than as a mask or an index."""
    rough = COMPARISONS | _CHOOSING
    return set(depth_first(roots, lambda value: () if value.op.name in rough or value.leaf else value.inputs))


def _rank(cut: Value, is_fed_to_layer: bool) -> int:
    if is_sample(cut):
        return 1
    if cut.grad_off is not None or cut.leaf is not None:
        return 0
    if cut.op.name in COPYING or cut.op.flat:
        return 2
    # A detached factor or target is too ordinary to mention.
    return 3 if cut.op.name in DETACHING and is_fed_to_layer else 0


def _is_straight_through(cut: Value, calls: set[Value]) -> bool:
    """Whether the cut value is summed with one that it was computed from, which carries the gradient instead."""
    carriers, origins = {cut}, {value for value in ancestors(cut.inputs) if value.tracked}
    for call in sorted(calls, key=lambda call: call.clock):
        is_sum = call.op.name in ADDING or call.op.name in SUBTRACTING
        # On the way it may be scaled or clamped, but no layer may take it.
        passes_on = call.op.name in SCALING or carriers.issuperset(each for each in call.inputs if each.tracked)
        if (is_sum or passes_on or not call.tracked) and not carriers.isdisjoint(call.inputs):
            if is_sum and not origins.isdisjoint(call.inputs):
                return True
            carriers.add(call)
    return False


def batch_ignored(backward: Backward, behind: list[Value]) -> Finding | None:
    """A loss against labels, whose prediction is made from parameters and constants alone."""
    criterion = next((v for v in behind if v.tracked and v.op.name.endswith(_CRITERIA) and len(v.inputs) > 1), None)
    if criterion is None:
        return None
    prediction = list(ancestors(criterion.inputs[:1]))
    sources = [value for value in prediction if not value.inputs and value.leaf is None]
    if any(value.op.name not in _CONSTANTS and value.op.role is not Role.CREATE for value in sources):
        return None
    layers = [v for v in prediction if v.op.name in {"linear", "conv1d", "conv2d", "conv3d"}]
    if not layers or any(value.leaf and not value.leaf.is_parameter for value in prediction):
        return None
    made = next((value for value in sources if value.op.name != "tensor"), None)
    if made is None or len(sources) != sum(value.op.name != "tensor" for value in sources):
        return None
    message = "the prediction is computed from parameters and constants alone, so it does not depend on the batch"
    return Story(NAME, message, criterion.stack, backward.step, "note").finding


def idle(leaves: list[Leaf], calls: Iterable[Value], context: Context) -> Finding:
    wanted = set(leaves)
    use = next((c for c in calls if c.tracked and any(unaliased(s).leaf in wanted for s in c.inputs)), None)
    why = "this result never reaches a loss" if use else "the loss does not use them"
    message = f"no gradient reaches {leaves_words(leaves, context)}: {why}"
    cause = use.stack if use else leaves[0].made_at or leaves[0].optimizers[0].made_at
    return Story(NAME, message, cause, None, "note").finding


def frozen_late(optimizer: Optimizer, seen_clock: int, context: Context) -> Finding | None:
    """Parameters that were trained, then frozen, and that the optimizer has gone on without.

    Its last closely watched step, at `seen_clock`, must come after the freeze: a light step may undo one unseen.
    """
    frozen = {x: by for x in optimizer.leaves if (by := x.frozen_by) and 0 < x.grad_clock < by.clock < seen_clock}
    leaves = [x for x, by in frozen.items() if by.step + _FROZEN_STEPS <= optimizer.stepped_step]
    leaves = [leaf for leaf in leaves if not context.live.is_trainable(leaf)]
    if not leaves:
        return None
    call = frozen[leaves[0]]
    message = f"no gradient reaches {leaves_words(leaves, context)} from step {call.step} on: this freezes them"
    return Story(NAME, message, call.stack, None, "note").finding
