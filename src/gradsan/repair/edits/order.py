"""Edits that change when a statement runs."""

from collections.abc import Sequence

import libcst as cst

from gradsan.repair.edits import expressions as ex
from gradsan.repair.edits import layout, names
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Splice, Tree, expect, require

_JUMPS = (cst.Return, cst.Break, cst.Continue, cst.Yield)
# Evaluating these again gives another tensor, not a fresh graph for the same one.
_NOT_REPEATABLE = ("rand", "normal", "uniform", "bernoulli", "multinomial", "sample", "rsample", "Parameter", "next")


def move_after(request: Request) -> list[Splice]:
    return _move(request, after=True)


def move_before(request: Request) -> list[Splice]:
    return _move(request, after=False)


def recompute(request: Request) -> list[Splice]:
    tree = request.tree
    assignment = expect(tree.statement(request.node), cst.Assign)
    require(len(assignment.targets) == 1, "several targets")
    calls = tree.within(assignment.value, cst.Call)
    require(not any(ex.called(call).startswith(_NOT_REPEATABLE) or ex.is_in_place(call) for call in calls), "varies")
    if tree.scope(assignment) is tree.scope(request.second):
        return _move_into_loop(tree, assignment, request.second)
    return _inline_attribute(tree, assignment, request.second)


def _move(request: Request, *, after: bool) -> list[Splice]:
    tree = request.tree
    require(tree.scope(request.node) is tree.scope(request.second), "different functions")
    moved, anchor = _as_siblings(tree, [request.node, request.second])
    require(moved is not anchor, "the same statement")
    require(not any(isinstance(each, cst.FunctionDef | cst.ClassDef) for each in (moved, anchor)), "a definition")
    block = layout.siblings(tree, moved)
    here, there = block.index(moved), block.index(anchor) + after
    crossed = block[here + 1 : there] if here < there else block[there:here]
    for statement in [moved, *crossed]:
        require(not _may_jump(tree, statement), "the moved statement would run at other times")
    for statement in crossed:
        require(names.bound(tree, moved).isdisjoint(names.used(tree, statement)), "its result is needed on the way")
        require(names.bound(tree, statement).isdisjoint(names.used(tree, moved)), "its inputs change on the way")
    return layout.move(tree, moved, anchor, after=after)


def _may_jump(tree: Tree, statement: cst.CSTNode) -> bool:
    for node in tree.within(statement, cst.CSTNode):
        if isinstance(node, _JUMPS) and tree.scope(node) is tree.scope(statement):
            stays = isinstance(node, cst.Break | cst.Continue) and tree.contains(statement, names.loops(tree, node)[0])
            if not stays:
                return True
    return False


def _as_siblings(tree: Tree, nodes: Sequence[cst.CSTNode]) -> list[cst.CSTNode]:
    """For each node, the statement around it in the innermost block that holds them all."""
    block = next(
        each
        for each in tree.lineage(nodes[0])
        if isinstance(each, cst.IndentedBlock | cst.Module) and all(tree.contains(each, node) for node in nodes)
    )
    lifted = [next(each for each in tree.lineage(node) if tree.parent(each) is block) for node in nodes]
    require(all(len(each.body) == 1 for each in lifted if isinstance(each, cst.SimpleStatementLine)), "shared line")
    return lifted


def _move_into_loop(tree: Tree, assignment: cst.Assign, use: cst.CSTNode) -> list[Splice]:
    statement = layout.whole(tree, assignment)
    first, loop = _as_siblings(tree, [assignment, use])
    require(first is statement and tree.start(first) < tree.start(loop), "the assignment is conditional, or later")
    targets = [tree.code(target) for target in ex.items(assignment.targets[0].target)]
    uses = [mention for target in targets for mention in names.mentions(tree, loop, target)]
    require(uses and not any(names.is_target(tree, each) for each in uses), "the loop has its own value")
    anchor = min(_as_siblings(tree, uses), key=tree.start)
    require(any(tree.contains(loop, each) for each in names.loops(tree, tree.parent(anchor))), "not used in a loop")
    block = layout.siblings(tree, statement)
    between = block[block.index(statement) + 1 : block.index(loop)]
    for earlier in [assignment.value, *between]:
        require(not any(names.mentions(tree, earlier, target) for target in targets), "needed before the loop")
    for crossed in [*between, loop]:
        require(names.bound(tree, crossed).isdisjoint(_free_names(tree, assignment.value)), "its inputs change")
    return layout.move(tree, statement, anchor, after=False)


def _free_names(tree: Tree, value: cst.BaseExpression) -> set[str]:
    return names.used(tree, value) - {
        name.value for name in names.variables(tree, value) if names.is_target(tree, name)
    }


def _inline_attribute(tree: Tree, assignment: cst.Assign, use: cst.CSTNode) -> list[Splice]:
    target, value = expect(assignment.targets[0].target, cst.Attribute), assignment.value
    owner, method = tree.enclosing(assignment, cst.ClassDef), tree.enclosing(assignment, cst.FunctionDef)
    statement = layout.whole(tree, assignment)
    require(ex.is_name(target.value, "self") and tree.contains(owner, use), "not an attribute of this class")
    require(tree.parent(statement) is method.body, "the assignment is conditional")
    uses = [each for each in tree.within(tree.module, cst.Attribute) if each.attr.value == target.attr.value]
    uses = [each for each in uses if each is not target and not names.qualified(tree, each)]
    foreign = [each for each in uses if not ex.is_name(each.value, "self")]
    uses = [each for each in uses if tree.contains(owner, each)]
    require(uses and not foreign, "the attribute is used from outside")
    require(not any(names.is_target(tree, each) or tree.contains(value, each) for each in uses), "assigned again")

    free, local = _free_names(tree, value) - {"self"}, names.bound(tree, method)
    stored = {tree.code(each) for each in tree.within(method, cst.Assign)}
    require(all(f"self.{name} = {name}" in stored for name in free & local), "it needs a local variable")
    code = tree.code(value)
    for name in reversed(names.variables(tree, value)):
        if name.value in free & local:
            offset = tree.start(name) - tree.start(value)
            code = f"{code[:offset]}self.{code[offset:]}"
    for each in uses:
        require((free - local).isdisjoint(names.bound(tree, tree.scope(each))), "a global is shadowed at the use")
    return [layout.remove(tree, statement), *(tree.replace(each, ex.fitted(tree, code, value, each)) for each in uses)]
