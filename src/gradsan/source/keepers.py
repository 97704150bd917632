"""Finds the statement that keeps a tensor beyond the step that made it."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gradsan.history.values import Stack
from gradsan.source.flow import contains, graph_names, is_returned, own_nodes, target_names, transfer
from gradsan.source.syntax import Syntax, called_name, frames_of

_CACHES = frozenset({"cache", "lru_cache", "cached_property", "cached", "cachedmethod"})


@dataclass(frozen=True)
class Keeper:
    syntax: Syntax
    # What it is kept in: `self.state`, `history`, `hidden`.
    name: str | None
    # The variable that is stored, if the statement stores one.
    stored: str | None = None
    # False if the statement only binds a variable.
    is_store: bool = False
    # The decorator that keeps the results of its function.
    cache: Syntax | None = None


def find_keeper(made: Stack, holders: Collection[str] = (), running: Stack = ()) -> Keeper | None:
    """Follow a tensor from where it was made, through returns, to an attribute, a container or a variable.

    `holders` are the names known to hold it, which decide between several stores. For state that is made anew in each
    step, `running` is the stack of the later use: a list that a finished call has returned is followed further.
    """
    fallback = None
    for syntax in frames_of(made):
        move = transfer(syntax.statement) if syntax.statement else None
        names = target_names(move[0]) if move else []
        stores = list(_stores(syntax, names, holders=holders))
        store = next((keeper for keeper in stores if _last_part(keeper.name) in holders), None)
        if store is None and stores and not any(name in holders for name in names):
            store = stores[0]
        store = store or next((keeper for keeper in _carriers(syntax, names) if keeper.name in holders), None)
        if store is not None and running and _is_handed_out(store, running):
            names = [store.name or ""]
        elif store is not None:
            return store
        held = next((name for name in reversed(names) if name in holders), names[-1] if names else None)
        fallback = Keeper(syntax.whole_statement(), held)
        for decorator in getattr(syntax.scope, "decorator_list", ()):
            if called_name(decorator) in _CACHES:
                return Keeper(syntax.whole_statement(), f"{syntax.place.function}()", cache=syntax.at(decorator))
        if not is_returned(syntax, names):
            break
    return fallback


def _is_handed_out(store: Keeper, running: Stack) -> bool:
    """Whether the container is a new one in each call of its function, which returns it."""
    moves = (transfer(node) for node in own_nodes(store.syntax.scope or ast.Pass()) if isinstance(node, ast.Assign))
    is_own = any(getattr(name, "id", "") == store.name for move in moves if move for name in _flat(move[0]))
    is_running = any(syntax.scope is store.syntax.scope for syntax in frames_of(running))
    return is_own and not is_running and is_returned(store.syntax, [store.name or ""])


def _flat(targets: list[ast.expr]) -> list[ast.expr]:
    return [part for target in targets for part in (target.elts if isinstance(target, ast.Tuple) else [target])]


def find_store(near: Stack, holders: Collection[str]) -> Keeper | None:
    """The first store under one of the names `holders`, in the files on a stack."""
    stores = (_store_in_file(syntax, name) for name in holders for syntax in frames_of(near))
    return next(filter(None, stores), None)


def _store_in_file(near: Syntax, holder: str) -> Keeper | None:
    """The statement in a file that stores something with a graph under the name `holder`."""
    for node in ast.walk(near.file.tree) if near.file else ():
        move = transfer(node) if isinstance(node, ast.stmt) and not isinstance(node, ast.For) else None
        if move is None or not any(_may_have_graph(value) for value in move[1]):
            continue
        for name in target_names(move[0]):
            if _last_part(name) == holder and isinstance(node, ast.stmt):
                return Keeper(near.at(node).inferred(), name, is_store=True)
    return None


def _may_have_graph(value: ast.expr) -> bool:
    return bool(graph_names(value)) and called_name(value) not in {"zeros", "ones", "empty", "tensor", "list", "deque"}


def _last_part(name: str | None) -> str:
    return (name or "").rpartition(".")[2]


def _stores(syntax: Syntax, names: Collection[str], depth: int = 0, holders: Collection[str] = ()) -> Iterator[Keeper]:
    """The statements that put the node's value, or one of `names`, into an attribute or a container."""
    for node in own_nodes(syntax.scope or ast.Pass()):
        if not isinstance(node, ast.stmt) or node.lineno < (syntax.statement or node).lineno:
            continue
        move = transfer(node)
        if move is not None and _outlasts_function(node, move[0]):
            kept = next((name for name in target_names(move[0]) if "." in name), target_names(move[0])[0])
            # A container that is known to hold it may have got it inside a record, as in `append(Item(x, y))`.
            inside = graph_names if _last_part(kept) in holders and isinstance(node, ast.Expr) else _passed_on
            passed = [name for value in move[1] for name in names if name in inside(value)]
            if passed or node is syntax.statement:
                stored = passed[0] if passed and node is not syntax.statement else None
                yield Keeper(syntax.at(node), kept, stored, is_store=True)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and depth == 0:
            yield from _stores_in_callee(syntax, node.value, names)


def _carriers(syntax: Syntax, names: Collection[str]) -> Iterator[Keeper]:
    """The statements like `state = new`, whose variable the next round reads before it gets this far."""
    nodes = list(own_nodes(syntax.scope or ast.Pass()))
    last = (syntax.statement and syntax.statement.end_lineno) or 0
    loop = next((node for node in syntax.outwards() if isinstance(node, ast.For | ast.While)), None)
    read = {n.id for n in nodes if isinstance(n, ast.Name) and loop and loop.lineno <= n.lineno <= last}
    for node in nodes:
        if isinstance(node, ast.Assign) and node.lineno > last and isinstance(node.targets[0], ast.Name):
            passed = [name for name in names if name in _passed_on(node.value)]
            if passed and node.targets[0].id in read - set(names):
                yield Keeper(syntax.at(node), node.targets[0].id, passed[0], is_store=True)


def _passed_on(value: ast.expr) -> set[str]:
    """The names that an expression hands on as they are, alone or inside a literal."""
    if isinstance(value, ast.Tuple | ast.List | ast.Dict):
        return set().union(*map(_passed_on, value.values if isinstance(value, ast.Dict) else value.elts))
    if isinstance(value, ast.IfExp):
        return _passed_on(value.body) | _passed_on(value.orelse)
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr in {"cpu", "to"}:
        return _passed_on(value.func.value)
    return {value.id} if isinstance(value, ast.Name) else set()


def _outlasts_function(statement: ast.stmt, targets: list[ast.expr]) -> bool:
    parts = _flat(targets)
    return isinstance(statement, ast.Expr) or any(isinstance(part, ast.Attribute | ast.Subscript) for part in parts)


def _stores_in_callee(syntax: Syntax, call: ast.Call, names: Collection[str]) -> Iterator[Keeper]:
    for function in syntax.file.nodes(ast.FunctionDef) if syntax.file and not contains(call, syntax.node) else ():
        if function.name == called_name(call):
            parameters = [arg.arg for arg in function.args.args if arg.arg not in {"self", "cls"}]
            given = [name for name, arg in zip(parameters, call.args, strict=False) if _passed_on(arg) & set(names)]
            if given:
                inside = _stores(syntax.at(function.body[0]), given, 1)
                yield from (keeper for keeper in inside if keeper.stored or _is_first(keeper, given))


def _is_first(keeper: Keeper, names: Collection[str]) -> bool:
    return keeper.syntax.node is not None and not graph_names(keeper.syntax.node).isdisjoint(names)
