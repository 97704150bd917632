"""A graph under construction, and its way to plain data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gradsan.findings.graph import Edge, GraphData, GraphNode, OmittedLeaf, SourceLine
from gradsan.history.values import Leaf, Stack, StackEntry
from gradsan.sketch.modules import Use, modules_of
from gradsan.source.syntax import innermost, syntax_of

LeafNames = Callable[[Iterable[Leaf]], dict[Leaf, str]]

NEIGHBOURHOOD = 120
MOST_OMITTED_LEAVES = 2_000
_LONGEST_LINE = 400
# These pass a parameter on to the operation that really uses it.
_RELAYS = ("TBackward", "Transpose", "Permute", "View", "Expand", "ToCopy")


@dataclass(eq=False, repr=False)
class Draft:
    node: GraphNode
    stack: Stack = ()
    leaf: Leaf | None = None
    inputs: list["Draft"] = field(default_factory=list)
    # The inputs that get no gradient, or a wrong one.
    broken: list["Draft"] = field(default_factory=list)

    def blame(self, fault: str) -> None:
        self.node.fault, self.broken = fault, self.inputs


def finish(drafts: list[Draft], name_leaves: LeafNames, *, most: int | None = None) -> GraphData:
    """`drafts` are in the order of the forward pass. With `most`, only that many nearest to the faults are kept."""
    drafts = _sources_at_first_use(drafts)
    names = name_leaves(draft.leaf for draft in drafts if draft.leaf)
    _assign_modules(drafts, names)
    kept = set(drafts) if most is None else _nearest(drafts, most)
    index = {draft: at for at, draft in enumerate(draft for draft in drafts if draft in kept)}
    graph = GraphData([draft.node for draft in index], omitted=len(drafts) - len(index))
    for draft in drafts:
        broken = set(draft.broken)
        for source in dict.fromkeys(draft.inputs):
            if source in index and draft in index:
                graph.edges.append(Edge(index[source], index[draft], source in broken))
            else:
                (source if source in index else draft).node.omitted += 1
    lines: dict[SourceLine, int] = {}
    by_entry: dict[StackEntry, int] = {}
    for draft in index:
        if draft.leaf is not None:
            draft.node.name = _name_of(draft.leaf, names)
            draft.node.kind, draft.node.description = "leaf", draft.leaf.description
        for entry in draft.stack[:1]:
            if entry not in by_entry:
                by_entry[entry] = lines.setdefault(_line_of(entry), len(lines))
            draft.node.line = by_entry[entry]
    graph.lines = list(lines)
    omitted = _omitted_leaves(drafts, index) if graph.omitted else []
    graph.lacks_leaves = len(omitted) > MOST_OMITTED_LEAVES
    for leaf, near, later in omitted[:MOST_OMITTED_LEAVES]:
        graph.omitted_leaves.append(OmittedLeaf(_name_of(leaf, names), leaf.description, near, later))
    return graph


def _name_of(leaf: Leaf, names: dict[Leaf, str]) -> str:
    name = names.get(leaf) or (None if leaf.is_parameter else innermost(leaf.made_at).assigned_name())
    return name or ("parameter" if leaf.is_parameter else "leaf")


def _omitted_leaves(drafts: list[Draft], index: dict[Draft, int]) -> list[tuple[Leaf, int | None, bool]]:
    """Nearest first, each with the nearest node that is kept, and whether the leaf comes after it."""
    users, order = _users(drafts), {draft: at for at, draft in enumerate(drafts)}
    # A shared parameter would be near to everything.
    pending = [draft for draft in index if draft.inputs]
    nearest = {draft: draft for draft in index}
    for draft in pending:
        for other in (*draft.inputs, *users.get(draft, ())) if draft.inputs else ():
            if other not in nearest:
                nearest[other] = nearest[draft]
                pending.append(other)
    joined = [(d.leaf, index[near], order[d] > order[near]) for d, near in nearest.items() if d.leaf and d is not near]
    return [*joined, *((draft.leaf, None, False) for draft in drafts if draft.leaf and draft not in nearest)]


def _line_of(entry: StackEntry) -> SourceLine:
    place = syntax_of(entry).place
    text = place.source[0][:_LONGEST_LINE] if place.source else ""
    end = place.end_column if place.end_line == place.line else None
    return SourceLine(place.file, place.line, place.function, text, place.column, end, place.inferred)


def _sources_at_first_use(drafts: list[Draft]) -> list[Draft]:
    """A parameter is older than the whole pass, but belongs beside the operation that takes it."""
    used = {source for draft in drafts for source in draft.inputs}
    ordered: dict[Draft, None] = {}
    for draft in drafts:
        if draft.inputs or draft not in used:
            ordered.update(dict.fromkeys([*(source for source in draft.inputs if not source.inputs), draft]))
    return list(ordered)


def _assign_modules(drafts: list[Draft], names: dict[Leaf, str]) -> None:
    paths = {d: tuple(names[d.leaf].split(".")) for d in drafts if d.leaf in names and d.leaf and d.leaf.is_parameter}
    operations = [draft for draft in drafts if draft.inputs]
    uses = []
    for draft in operations:
        parameters = [paths[source] for source in draft.inputs if len(paths.get(source, ())) > 1]
        uses.append(Use(draft.stack, parameters))
        if parameters and len(draft.inputs) == 1 and draft.node.name.startswith(_RELAYS):
            paths[draft] = parameters[0]
    # Backwards, so that a source ends up with its first user.
    for draft, module in reversed(list(zip(operations, modules_of(uses), strict=True))):
        for each in (draft, *(source for source in draft.inputs if not source.inputs)):
            each.node.module = ".".join(module)


def _users(drafts: list[Draft]) -> dict[Draft, list[Draft]]:
    users: dict[Draft, list[Draft]] = {}
    for draft in drafts:
        for source in draft.inputs:
            users.setdefault(source, []).append(draft)
    return users


def _nearest(drafts: list[Draft], most: int) -> set[Draft]:
    users = _users(drafts)
    # Backward meets the newest fault first.
    pending = [draft for draft in drafts if draft.node.fault][-1:] or drafts[-1:]
    found = set(pending)
    for draft in pending:
        # A shared parameter would lead everywhere at once.
        is_shortcut = not draft.inputs and len(drafts) > most and not draft.node.fault
        for other in (*draft.inputs, *(() if is_shortcut else users.get(draft, ()))):
            if other not in found and len(found) < most:
                found.add(other)
                pending.append(other)
    return set(drafts) if len(drafts) <= most else found
