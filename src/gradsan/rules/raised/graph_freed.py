from gradsan.findings.model import Finding
from gradsan.history.failures import Failure, Node
from gradsan.history.tracing import ancestors, breadth_first
from gradsan.history.values import Backward, Value
from gradsan.rules.base import Context, RepairCheck, Rule
from gradsan.rules.shared.carrying import Carried, find_carried, suggest_detaching, suggest_recomputing
from gradsan.rules.shared.graphs import around_nodes
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import leaves_words, quoted
from gradsan.sketch.nodes import FREED
from gradsan.source.cells import running_cell
from gradsan.torchfacts.errors import ErrorKind

NAME = "graph-freed"
_RAISES = "this backward reaches the freed graph, and raises"
_MOST_TIES = 12


def explain(failure: Failure, context: Context) -> list[Finding]:
    freed = [node for node in failure.graph if node.is_freed]
    if failure.backward is None or not freed:
        return []
    # The engine runs newer nodes first, so the failing pass cannot itself have freed the oldest.
    oldest = min(freed, key=lambda node: node.sequence)
    makers = context.history.makers(failure.backward)
    first = _freeing_pass(failure.backward, oldest, makers.get(oldest.sequence), context)
    if first is None:
        return []
    findings: dict[object, Finding] = {}
    for tie, user in _ties(failure, oldest, first, makers, context)[:_MOST_TIES]:
        sides = makers.get(tie.sequence), makers.get(user.sequence) if user else None
        carried = find_carried(tie.sequence, *sides, failure.stack, context)
        finding = _tell(failure, first, tie, carried, context)
        stale = (node for node in _below(tie) if node.is_freed)
        finding.graph = around_nodes(failure, {max(stale, key=lambda n: n.sequence, default=oldest): FREED}, context)
        findings.setdefault((finding.cause.file, finding.cause.line), finding)
    return list(findings.values())


def _freeing_pass(failing: Backward, node: Node, maker: Value | None, context: Context) -> Backward | None:
    passes = [b for b in context.history.backwards if b is not failing and b is not failing.outer and not b.retains]
    passes = [backward for backward in passes if backward.sequence > node.sequence] or passes[-1:]
    through = (b for b in passes if maker is not None and maker in ancestors(b.roots, across_cuts=False))
    return next(through, passes[0] if passes else None)


def _below(node: Node) -> list[Node]:
    return breadth_first([node], lambda parent: parent.children)


def _ties(
    failure: Failure, oldest: Node, first: Backward, makers: dict[int, Value], context: Context
) -> list[tuple[Node, Node | None]]:
    """The nodes where the new graph meets the old one, each with the new node that uses it."""
    graph = [node for node in failure.graph if node.leaf is None]
    shared = set(ancestors(first.roots, across_cuts=False))
    is_known = makers.get(oldest.sequence) in shared
    old = {n for n in graph if n.sequence < first.sequence and (not is_known or makers.get(n.sequence) in shared)}
    # What was computed from the old graph alone and then stored ties just as well, even if made after that pass.
    derived, routine = set(old), {value.stack for value in shared}
    for node in sorted(graph, key=lambda node: node.sequence):
        if node.sequence >= first.sequence and derived.issuperset(node.children) and len(derived) < len(old) + 20:
            derived.add(node)
            maker = makers.get(node.sequence)
            if maker is None or maker.stack not in routine:
                carried = find_carried(node.sequence, maker, None, failure.stack, context)
                if carried is not None and carried.keeper.is_store:
                    old.update(part for part in _below(node) if part.leaf is None)
    edges = {child: node for node in reversed(graph) if node not in old for child in node.children if child in old}
    ties: list[tuple[Node, Node | None]] = []
    for tie, user in list(edges.items())[:200]:
        below = _below(tie)
        if oldest in below or (is_known and any(node.is_freed for node in below)):
            ties.append((tie, user))
    return ties or [(graph[0], None)]


def _tell(failure: Failure, first: Backward, tie: Node, carried: Carried | None, context: Context) -> Finding:
    assert failure.backward is not None
    behind = [node.leaf for node in _below(tie) if node.leaf is not None]
    updates = [update for update in context.history.updates if update.clock > first.clock]
    updated = [leaf for leaf in behind if any(leaf in update.optimizer.leaves for update in updates)]
    is_next_round = first.stack == failure.stack and (first.accumulates or bool(updates))
    is_recurrent = carried is not None and carried.is_recurrent
    is_two_passes = carried is None or not (updated or is_next_round or is_recurrent)
    is_same_loss = bool(first.roots) and first.roots == failure.backward.roots
    if (is_same_loss or is_two_passes) and _is_cell_run_again(failure, first):
        return _tell_cell_run_again(failure, first)
    if is_same_loss and (is_two_passes or not updated):
        return _tell_same_loss(failure, first, bool(updated))
    if is_two_passes or carried is None:
        return _tell_two_passes(failure, first, carried, bool(updates), bool(updated))
    name = quoted(carried.keeper.name)
    story = Story(NAME, f"{name} keeps a graph that an earlier backward has freed", carried.keeper.syntax, failure.step)
    is_kept_first = carried.value is not None and carried.value.clock < first.clock
    if is_kept_first:
        carried.tell(story)
    story.then(first.stack, "this backward frees the graph", first.step)
    if not is_kept_first:
        carried.tell(story)
    story.then(carried.used, f"{name} ties the new loss to the old graph", failure.step)
    story.then(failure.stack, _RAISES, failure.step)
    if updated:
        names = leaves_words(updated, context)
        story.note(f"`retain_graph=True` is no cure: {names} changed since that graph was built")
    if carried.value in first.roots:
        message = f"{name} is the loss of the step before: start it from 0 in each step"
        return story.help(message, "reset-after", failure.stack, name=carried.keeper.name).finding
    if carried.is_recurrent or carried.is_data:
        suggest_detaching(story, carried, failure.stack)
    if not carried.is_recurrent:
        suggest_recomputing(story, carried)
    return story.finding


def _is_cell_run_again(failure: Failure, first: Backward) -> bool:
    """A kernel is not told which cell it runs, so the same text counts as the same cell."""
    before, now = running_cell(first.stack), running_cell(failure.stack)
    return before is not None and now is not None and before.name != now.name and before.text == now.text


def _tell_cell_run_again(failure: Failure, first: Backward) -> Finding:
    story = Story(NAME, "this cell ran twice, with no new forward pass in between", first.stack, first.step)
    story.then(first.stack, "its first run frees the graph")
    story.then(failure.stack, "this run needs the graph again, and raises")
    return story.help("run the cell with the forward pass again first, or put both in one cell").finding


def _tell_same_loss(failure: Failure, first: Backward, is_stale: bool) -> Finding:
    story = Story(NAME, "backward runs twice on the same loss", first.stack, first.step)
    story.then(first.stack, "this backward frees the graph", first.step)
    story.then(failure.stack, "this backward needs it again, and raises", failure.step)
    story.help("run the forward pass again before each backward")
    if not is_stale:
        _suggest_retaining(story, first)
    return story.finding


def _suggest_retaining(story: Story, first: Backward) -> None:
    message = "keep the graph for the second pass; nothing in it changes in between"
    story.help(message, "set-keyword", first.stack, name="retain_graph", value="True")


def _tell_two_passes(
    failure: Failure, first: Backward, carried: Carried | None, stepped: bool, is_stale: bool
) -> Finding:
    through = f" behind {quoted(carried.keeper.name)}" if carried and carried.keeper.name else ""
    story = Story(NAME, f"this backward frees the graph{through}, which a second one needs", first.stack, first.step)
    if carried is not None:
        story.then(carried.keeper.syntax, "both passes go through this", carried.value.step if carried.value else None)
    story.then(first.stack, "this backward frees the graph", first.step)
    story.then(failure.stack, "this backward needs it again, and raises", failure.step)
    if stepped and carried is not None and carried.value is not None:
        # The step in between was for other parameters, as in a GAN: the first loss should stop at the shared tensor.
        for user in ancestors(first.roots, across_cuts=False):
            if carried.value in user.inputs:
                message = "if the first loss is not meant to train what lies behind it, detach it there"
                story.help(message, "detach-operand", user.stack, text=carried.keeper.name, index="0")
                break
    elif first.accumulates:
        story.help("add the losses up and call backward once, which is also faster")
    if not is_stale:
        _suggest_retaining(story, first)
    return story.finding


RULE = Rule(
    NAME,
    "backward goes through a graph that an earlier backward freed",
    why="""
        Backward frees the tensors that its graph saved. If a later loss is tied to that graph, PyTorch raises
        "backward through the graph a second time". The right cure depends on the tie:

        | The tie | The cure |
        | --- | --- |
        | State carried from step to step | Detach it |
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
