"""Follows a value through Python code, where no PyTorch call shows the way."""

import ast
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import pairwise

from gradsan.history.values import Stack
from gradsan.source.syntax import Syntax, called_name, frames_of

_STORING_METHODS = {"append", "extend", "add", "insert", "appendleft", "update", "setdefault", "put", "push"}
_GRAPH_DROPPERS = {"detach", "item", "data", "tolist", "numpy", "size", "shape", "argmax"}
_PYTHON_CASTS = {"float", "int", "len", "print", "str", "format"}


def names_in(node: ast.AST) -> set[str]:
    """The variables and dotted attributes that an expression mentions."""
    return {ast.unparse(part) for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute)}


@lru_cache(maxsize=64)
def own_nodes(scope: ast.AST) -> tuple[ast.AST, ...]:
    """The nodes of a function or module in source order, without those of the functions that it defines."""
    return tuple(_own_nodes(scope))


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child
            yield from _own_nodes(child)


def contains(outer: ast.AST, inner: ast.AST | None) -> bool:
    return any(part is inner for part in ast.walk(outer))


def transfer(node: ast.AST) -> tuple[list[ast.expr], list[ast.expr]] | None:
    """The targets and the values of an assignment, a loop or a call such as `append`."""
    match node:
        case ast.Assign(targets=targets, value=value):
            return targets, [value]
        case ast.AugAssign(target=target, value=value) | ast.NamedExpr(target=target, value=value):
            return [target], [value]
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            return [target], [value]
        case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
            return [target], [value]
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=method)) as call) if (
            method in _STORING_METHODS
        ):
            return [owner], [*call.args, *(keyword.value for keyword in call.keywords)]
    return None


def target_names(targets: Collection[ast.expr]) -> list[str]:
    names = []
    for target in targets:
        while isinstance(target, ast.Subscript | ast.Starred):
            target = target.value
        names += target_names(target.elts) if isinstance(target, ast.Tuple | ast.List) else [ast.unparse(target)]
    return names


def adds_to(statement: ast.AST | None, name: str | None) -> bool:
    """Whether this is `name += ...` or `name = name + ...`, or the same with a minus."""
    match statement:
        case ast.AugAssign(target=target, op=ast.Add() | ast.Sub()):
            return name in {ast.unparse(target), *target_names([target])}
        case ast.Assign(targets=[target], value=ast.BinOp() as value):
            return name in {ast.unparse(target), *target_names([target])} and ast.unparse(target) in _terms(value)
    return False


def _terms(node: ast.expr) -> list[str]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        return _terms(node.left) + (_terms(node.right) if isinstance(node.op, ast.Add) else [])
    return [ast.unparse(node)]


def graph_names(node: ast.AST) -> set[str]:
    """The names whose graph an expression may keep: not those behind `.item()` or `.detach()`."""
    if isinstance(node, ast.Attribute) and node.attr in _GRAPH_DROPPERS:
        return set()
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _PYTHON_CASTS:
        return set()
    if isinstance(node, ast.JoinedStr | ast.Compare):
        return set()
    own = {ast.unparse(node)} if isinstance(node, ast.Name | ast.Attribute) else set()
    return own.union(*map(graph_names, ast.iter_child_nodes(node)))


def reached_names(syntax: Syntax, carried: Collection[str] = ()) -> set[str]:
    """The names in the node's function that may be computed from it, or from the `carried` names."""
    moves = [move for node in own_nodes(syntax.scope or ast.Pass()) if (move := transfer(node))]
    reached, before = set(carried), -1
    while len(reached) > before:
        before = len(reached)
        for targets, values in moves:
            if any(contains(value, syntax.node) or names_in(value) & reached for value in values):
                reached.update(target_names(targets))
    return reached


def is_returned(syntax: Syntax, names: Collection[str]) -> bool:
    exits = (node for node in own_nodes(syntax.scope or ast.Pass()) if isinstance(node, ast.Return | ast.Yield))
    return any(contains(node, syntax.node) or not names_in(node).isdisjoint(names) for node in exits)


def split_at_common_function(first: Stack, second: Stack) -> tuple[list[Syntax], list[Syntax]]:
    """Both stacks from their innermost frame out to the function in which they part."""
    ours, theirs = frames_of(first), frames_of(second)
    while (
        len(ours) > 1 and len(theirs) > 1 and ours[-1].place == theirs[-1].place and ours[-2].scope is theirs[-2].scope
    ):
        ours.pop()
        theirs.pop()
    return ours, theirs


@lru_cache(maxsize=4096)
def flows(source: Stack, sink: Stack) -> bool:
    """Whether the Python value made at `source` may be used by the expression at `sink`."""
    ours, theirs = split_at_common_function(source, sink)
    if not ours or not theirs or theirs[-1].node is None:
        return False
    attributes: set[str] = set()
    for syntax in ours[:-1]:
        reached = reached_names(syntax)
        attributes |= {name for name in reached if name.startswith("self.")}
        if not is_returned(syntax, reached):
            return any(syntax.node is not None and names_in(syntax.node) & attributes for syntax in theirs)
    start, end = ours[-1], theirs[-1]
    if start.scope is not end.scope or end.node is None:
        return False
    return contains(end.node, start.node) or bool(names_in(end.node) & reached_names(start))


def latest_assignment(syntax: Syntax, name: str | None) -> Syntax | None:
    """The last statement before this one in its function that assigns to `name`."""
    earlier = (node for node in own_nodes(syntax.scope or ast.Pass()) if isinstance(node, ast.Assign | ast.AugAssign))
    moves = [(node, transfer(node)) for node in earlier if node.lineno < syntax.place.line]
    return next((syntax.at(node) for node, move in reversed(moves) if move and name in target_names(move[0])), None)


def condition_of(syntax: Syntax) -> Syntax | None:
    """The nearest test in its function that decides whether this runs: one around it, or one that jumps over it."""
    for inner, outer in pairwise(syntax.outwards()):
        if isinstance(outer, ast.If | ast.IfExp) and inner is not outer.test:
            return syntax.at(outer.test)
        block = getattr(outer, "body", None)
        for earlier in reversed(block[: block.index(inner)]) if isinstance(block, list) and inner in block else ():
            if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], ast.Continue | ast.Break | ast.Return):
                return syntax.at(earlier.test)
        if outer is syntax.scope:
            break
    return None


def grad_switch_around(stack: Stack, switches: Collection[str]) -> tuple[Syntax, Syntax] | None:
    """The innermost `with` item or decorator that calls one of `switches`, and the node that it covers."""
    return next(((call, syntax) for syntax in frames_of(stack) if (call := switch_around(syntax, switches))), None)


def switch_around(syntax: Syntax, switches: Collection[str]) -> Syntax | None:
    """The same within one function."""
    for node in syntax.outwards():
        calls = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
        calls = node.decorator_list if isinstance(node, ast.FunctionDef) else calls
        for call in calls:
            if called_name(call) in switches:
                return syntax.at(call)
        if isinstance(node, ast.FunctionDef):
            break
    return None
