import ast

from gradsan.findings.model import Finding
from gradsan.history.failures import Failure, Node
from gradsan.history.tracing import ancestors
from gradsan.history.values import Backward, Leaf, Value
from gradsan.rules.base import Context, RepairCheck, Rule
from gradsan.rules.raised.graph_freed_ties import below, find_ties, freeing_pass
from gradsan.rules.shared.callers import own_use
from gradsan.rules.shared.carrying import Carried, find_carried, suggest_detaching, suggest_recomputing
from gradsan.rules.shared.graphs import around_nodes
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words
from gradsan.sketch.nodes import FREED
from gradsan.source.callees import calls_torch
from gradsan.source.cells import running_cell
from gradsan.source.flow import adds_to
from gradsan.source.syntax import called_name, frames_of, innermost, short_text
from gradsan.torchfacts.errors import ErrorKind
from gradsan.torchfacts.operators import ADDING, SCALING, SUBTRACTING, name_set

NAME = "graph-freed"
_RAISES = "this backward reaches the freed graph, and raises"
_MOST_TIES = 12
# The calls that put a loss together from its terms.
_WEIGHING = ADDING | SUBTRACTING | SCALING | name_set("sum mean neg stack squeeze to float clone")


def explain(failure: Failure, context: Context) -> list[Finding]:
    freed = [node for node in failure.graph if node.is_freed]
    if failure.backward is None or not freed:
        return []
    # The engine runs newer nodes first, so the failing pass cannot itself have freed the oldest.
    oldest = min(freed, key=lambda node: node.sequence)
    makers = context.history.makers(failure.backward)
    first = freeing_pass(failure.backward, oldest, makers.get(oldest.sequence), context)
    if first is None:
        return []
    findings: dict[object, Finding] = {}
    for tie in find_ties(failure, oldest, first, makers, context)[:_MOST_TIES]:
        carried = find_carried(tie.node.sequence, tie.value, tie.user, failure.stack, context)
        finding = _tell(failure, first, tie.node, carried, context)
        stale = (node for node in below(tie.node) if node.is_freed)
        finding.graph = around_nodes(failure, {max(stale, key=lambda n: n.sequence, default=oldest): FREED}, context)
        findings.setdefault((finding.cause.file, finding.cause.line), finding)
    return list(findings.values())


def _tell(failure: Failure, first: Backward, tie: Node, carried: Carried | None, context: Context) -> Finding:
    assert failure.backward is not None
    behind = [node.leaf for node in below(tie) if node.leaf is not None]
    updates = [update for update in context.history.updates if update.clock > first.clock]
    updated = [leaf for leaf in behind if any(leaf in update.optimizer.leaves for update in updates)]
    is_next_round = first.stack == failure.stack and (first.accumulates or bool(updates))
    is_recurrent = carried is not None and carried.is_recurrent
    is_two_passes = carried is None or not (updated or is_next_round or is_recurrent)
    is_same_loss = bool(first.roots) and first.roots == failure.backward.roots
    if (is_same_loss or is_two_passes) and _is_cell_run_again(failure, first):
        return _tell_cell_run_again(failure, first)
    if is_same_loss and (is_two_passes or not updated):
        return _tell_same_loss(failure, first, bool(updated), context)
    if is_two_passes or carried is None:
        is_cleared = first.accumulates and any(f.grad_clock >= first.clock and not f.contributions for f in behind)
        story = _tell_two_passes(failure, first, carried)
        _suggest_for_two_passes(story, failure.backward, first, carried, bool(updates) or is_cleared)
        if not updated:
            _suggest_retaining(story, first, behind if updates else [], context)
        return story.finding
    story = _tell_carried(failure, first, carried)
    if updated:
        story.note(
            f"`retain_graph=True` is no cure: {leaves_words(updated, context)} changed since that graph was built"
        )
    if _is_running_loss(carried, failure.backward):
        _suggest_resetting(story, carried, failure.backward)
        return story.finding
    if carried.starved and not carried.is_recurrent and first.stack != failure.stack:
        message = f"if the second loss is not meant to train {leaves_words(carried.starved, context)}, detach it there"
        _suggest_detaching_use(story, message, carried, failure.backward, first)
    if carried.is_recurrent or carried.is_data:
        suggest_detaching(story, carried, failure.stack)
    if not carried.is_recurrent:
        suggest_recomputing(story, carried)
    return story.finding


def _tell_carried(failure: Failure, first: Backward, carried: Carried) -> Story:
    name = carried.words
    story = Story(NAME, f"{name} keeps a graph that an earlier backward has freed", carried.cause, failure.step)
    is_kept_first = carried.value is not None and carried.value.clock < first.clock
    if is_kept_first:
        carried.tell(story)
    story.then(first.stack, "this backward frees the graph", first.step)
    if not is_kept_first:
        carried.tell(story)
    story.then(carried.used, f"{name} ties the new loss to the old graph", failure.step)
    return story.then(failure.stack, _RAISES, failure.step)


def _is_running_loss(carried: Carried, failing: Backward) -> bool:
    """Whether it is a sum of loss terms, which should start again. State and statistics are meant to go on."""
    if carried.value is None or not adds_to(carried.keeper.syntax.statement, carried.keeper.name):
        return False
    dependent = {carried.value}
    for call in sorted(ancestors(failing.roots, across_cuts=False), key=lambda call: call.clock):
        if not dependent.isdisjoint(call.inputs):
            dependent.add(call)
    return len(dependent) > 1 and all(call.op.name in _WEIGHING for call in dependent - {carried.value})


def _suggest_resetting(story: Story, carried: Carried, failing: Backward) -> None:
    keeper = carried.keeper
    statement = keeper.syntax.statement
    assert isinstance(statement, ast.Assign | ast.AugAssign)
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    message = f"`{ast.unparse(target)}` still holds the loss of the step before: start it from 0 in each step"
    caller = next((syntax for syntax in frames_of(failing.stack) if syntax.scope is keeper.syntax.scope), None)
    if caller is None or not isinstance(target, ast.Name):
        story.help(message)
    else:
        story.help(message, "reset-after", caller, name=target.id)


def _is_cell_run_again(failure: Failure, first: Backward) -> bool:
    """A kernel is not told which cell it runs, so the same text counts as the same cell."""
    before, now = running_cell(first.stack), running_cell(failure.stack)
    return before is not None and now is not None and before.name != now.name and before.text == now.text


def _tell_cell_run_again(failure: Failure, first: Backward) -> Finding:
    story = Story(NAME, "this cell ran twice, with no new forward pass in between", first.stack, first.step)
    story.then(first.stack, "its first run frees the graph")
    story.then(failure.stack, "this run needs the graph again, and raises")
    return story.help("run the cell with the forward pass again first, or put both in one cell").finding


def _tell_same_loss(failure: Failure, first: Backward, is_stale: bool, context: Context) -> Finding:
    story = Story(NAME, "backward runs twice on the same loss", first.stack, first.step)
    story.then(first.stack, "this backward frees the graph", first.step)
    story.then(failure.stack, "this backward needs it again, and raises", failure.step)
    story.help("run the forward pass again before each backward")
    if not is_stale:
        _suggest_retaining(story, first, [], context)
    return story.finding


def _suggest_retaining(story: Story, first: Backward, behind: list[Leaf], context: Context) -> None:
    message = "keep the graph for the second pass; nothing in it changes in between"
    if trained_twice := [leaf for leaf in behind if leaf.optimizers and first in leaf.contributions]:
        message = f"if both losses are meant to train {leaves_words(trained_twice, context)}, keep the graph"
    call = innermost(first.stack)
    # The libraries that wrap `backward` under these names pass its keywords on.
    if called_name(call.node) in {"backward", "manual_backward"} or calls_torch(call, "grad"):
        story.help(message, "set-keyword", call, name="retain_graph", value="True")


def _tell_two_passes(failure: Failure, first: Backward, carried: Carried | None) -> Story:
    through = f" behind `{carried.keeper.name}`" if carried and carried.keeper.name else ""
    story = Story(NAME, f"this backward frees the graph{through}, which a second one needs", first.stack, first.step)
    if carried is not None:
        story.then(carried.keeper.syntax, "both passes go through this", carried.value.step if carried.value else None)
    story.then(first.stack, "this backward frees the graph", first.step)
    return story.then(failure.stack, "this backward needs it again, and raises", failure.step)


def _suggest_for_two_passes(
    story: Story, failing: Backward, first: Backward, carried: Carried | None, is_apart: bool
) -> None:
    if is_apart and carried is not None:
        # The two losses train different parameters, as in a GAN: the first should stop at the shared tensor.
        message = f"if the first loss is not meant to train what lies behind {carried.words}, detach it there"
        _suggest_detaching_use(story, message, carried, first, failing)
    elif first.accumulates:
        story.help("add the losses up and call backward once, which is also faster")


def _suggest_detaching_use(story: Story, message: str, carried: Carried, cut: Backward, spared: Backward) -> None:
    """Detach where one loss alone takes the tensor, never inside a module that both go through."""

    def uses(backward: Backward) -> list[Value]:
        return [call for call in ancestors(backward.roots, across_cuts=False) if carried.value in call.inputs]

    names = {carried.keeper.name or "", *carried.holders}
    bare = {name for name in names if not (carried.is_container(name) or carried.holders.get(name.rpartition(".")[2]))}
    found = own_use(uses(cut), uses(spared), bare)
    if found is None:
        story.rival(message)
    elif any(short_text(each) == found[1] for each in ast.iter_child_nodes(found[0].node or ast.Pass())):
        story.help(message, "detach-operand", found[0], text=found[1])
    else:
        # It is inside a literal, as in `torch.cat((a, b))`, or is the owner of a method.
        story.help(message, "detach", found[0], name=found[1])


RULE = Rule(
    NAME,
    "backward goes through a graph that an earlier backward freed",
    why="""
        Backward frees the tensors that its graph saved. If a later loss is tied to that graph, PyTorch raises
        "backward through the graph a second time". The right cure depends on the tie:

        | The tie | The cure |
        | --- | --- |
        | State carried from step to step | Detach it |
        | A sum of losses that goes on growing | Start it from 0 in each step |
        | A value computed once from parameters that are being trained | Compute it in each step |
        | Two losses on one forward pass | One backward on their sum, or `retain_graph=True` on the first |

        PyTorch suggests `retain_graph=True` every time. Across an update it gives another error, or a gradient
        at stale values.
    """,
    example="""
        cell = nn.RNNCell(2, 3)
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
        state = torch.zeros(1, 3)
        for step in range(3):
      -     state = cell(torch.randn(1, 2), state)
      +     state = cell(torch.randn(1, 2), state.detach())
            optimizer.zero_grad()
            state.sum().backward()
            optimizer.step()
    """,
    leaves_alone="Several passes over a retained graph.",
    cannot_see="Python assignments. The statement that keeps a tensor is read from the source.",
    errors=(ErrorKind.GRAPH_FREED,),
    explain=explain,
    supersedes=("stale-value", "graph-leak"),
    repair_check=RepairCheck.NEW_LOSS,
    recipe="`gradsan.recipes.RunningBatchNorm` carries statistics from step to step without their graph.",
)
