"""Finds another name that reads what a write puts in a tensor, on any path, whether or not the run took it.

The search goes back from the write to where the tensor was made, then forward along the same statements to collect
the names that it is given, and then on from the write to a use of one of them.
"""

import ast
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gradsan.history.values import Stack
from gradsan.source.paths import END, dotted, is_within, paths_in, root_of, scope_of
from gradsan.source.sharing import View, links_in, picks_part, reads_values, views_in
from gradsan.source.syntax import Syntax, called_name, frames_of


class SecondName(NamedTuple):
    name: str
    # Where it is read; or, if it outlasts its function, where it is given the tensor.
    syntax: Syntax
    is_read: bool


class _Holder(NamedTuple):
    name: str
    # The write changes only a part of what it holds.
    is_wider: bool
    is_container: bool
    since: ast.AST


class _Trail:
    """The names that one tensor has when a statement runs."""

    def __init__(self, at: Syntax, view: View, made: Collection[ast.AST], *, follows_sources: bool = True) -> None:
        assert at.file is not None and at.statement is not None
        self._at, self._file, self._end = at, at.file, at.statement
        self._paths = paths_in(at.file, scope_of(at.file, at.statement))
        self._made, self._follows_sources = made, follows_sources
        self.own = _Holder(view.name, view.is_part, False, self._end)
        # The name by which the tensor is handed on towards the statement, before each point on the way there.
        self._carriers: dict[ast.AST, dict[str, bool]] = {}
        # Where a name gets it from something that the trail does not follow.
        self.origins: list[tuple[ast.AST, _Holder]] = []
        self._go_back()

    def _go_back(self) -> None:
        pending: list[tuple[ast.AST, str, bool]] = [(self._end, self.own.name, self.own.is_wider)]
        self._carriers[self._end] = {self.own.name: self.own.is_wider}
        for point, name, is_wider in pending:
            for earlier in self._paths.before.get(point, ()):
                sources = [View(name)]
                if earlier is self._paths.scope or self._paths.is_rebound(name, earlier):
                    sources = self._sources(name, earlier)
                    if not sources:
                        self.origins.append((earlier, _Holder(name, is_wider, False, earlier)))
                for source in sources:
                    if source.name not in (known := self._carriers.setdefault(earlier, {})):
                        known[source.name] = is_wider or source.is_part
                        pending.append((earlier, source.name, known[source.name]))

    def _sources(self, name: str, point: ast.AST) -> list[View]:
        if point in self._made or not self._follows_sources:
            return []
        return [view for target, view in links_in(self._file, point) if target == name and not view.is_held]

    def _first_holders(self) -> Iterator[_Holder]:
        for point, holder in self.origins:
            yield holder
            # As in `a = b = f(x)`.
            twins = list(map(dotted, getattr(point, "targets", ())))
            yield from (holder._replace(name=name) for name in twins if name and holder.name in twins)

    def holders(self) -> list[_Holder]:
        """Those of its names that hold when the statement begins."""
        pending = [(holder.since, holder) for holder in self._first_holders()]
        seen: set[tuple[ast.AST, str]] = set()
        found = []
        for point, holder in pending:
            for following in self._paths.after[point]:
                if following not in self._carriers or (following, holder.name) in seen:
                    continue
                seen.add((following, holder.name))
                if following is self._end:
                    found.append(holder)
                if not self._paths.is_rebound(holder.name, following):
                    pending.append((following, holder))
                pending += [(following, each) for each in self._passed_on(holder, following)]
        return found

    def _passed_on(self, holder: _Holder, point: ast.AST) -> Iterator[_Holder]:
        if not any(is_within(text, holder.name) for text, _ in self._paths.uses(point).read):
            return
        for target, view in links_in(self._file, point):
            if view.name != holder.name or root_of(target) == "ctx" or (point in self._made and not view.is_held):
                continue
            carried = (self._carriers.get(each, {}) for each in self._paths.after[point])
            is_wider = next((known[target] for known in carried if target in known), None)
            # Two parts of one tensor are mostly different parts.
            if is_wider is not None or not (view.is_part and holder.is_wider):
                is_container = view.is_held or (holder.is_container and not view.is_part)
                is_wider = holder.is_wider and not is_container if is_wider is None else is_wider
                yield _Holder(target, is_wider, is_container, point)

    def reader(self, holder: _Holder) -> SecondName | None:
        """A use of the name after the write."""

        def counts(node: ast.expr) -> bool:
            return reads_values(self._file, node) and not (holder.is_wider and picks_part(self._file, node))

        write, paths = self._at.node, self._paths
        assert write is not None
        past = write.end_lineno or 0, write.end_col_offset or 0
        reads = (node for text, node in paths.uses(self._end).read if is_within(text, holder.name) and counts(node))
        read = next((node for node in reads if (node.lineno, node.col_offset) >= past), None)
        if read is None and not paths.is_rebound(holder.name, self._end):
            read = paths.next_read(holder.name, self._end, counts)
        return self.kept(holder) if read is None else SecondName(holder.name, self._at.at(read), True)

    def kept(self, holder: _Holder) -> SecondName | None:
        """If the name is an attribute, a global or a caller's container, which other functions can read."""
        paths, root = self._paths, root_of(holder.name)
        is_callers = root in paths.parameters and (root != holder.name or holder.is_container)
        if paths.scope is self._file.tree or (root in paths.variables and not is_callers):
            return None
        if paths.is_rebound(holder.name, self._end) or END not in paths.ahead(holder.name, self._end):
            return None
        stores = (each for each in (holder.since, self._first_use(holder.name)) if each is not paths.scope)
        return SecondName(holder.name, self._at.at(_located(next(stores), self._end)), False)

    def _first_use(self, name: str) -> ast.AST:
        uses = (
            node for point in self._carriers for text, node in self._paths.uses(point).read if is_within(text, name)
        )
        return next(uses, self._end)

    def parameters(self) -> Iterator[_Holder]:
        """Those through which the tensor came from the caller."""
        given = (holder for point, holder in self.origins if point is self._paths.scope)
        return (holder for holder in given if holder.name in self._paths.parameters)


def find_second_name(write: Stack, written: str, made: Stack, *, is_call: bool, is_leaf: bool) -> SecondName | None:
    """`written` is the text of the tensor at the write, and `made` is where its memory was allocated, if known.

    With `is_call`, a library does the write, so that the written name is a second one too. The older names of a leaf
    do not count: PyTorch never lets a write reach them.
    """
    frames, makers = frames_of(write), frames_of(made)
    at = frames[0] if frames else None
    if at is None or at.file is None or at.statement is None:
        return None
    statements = [each.statement for each in makers if each.statement]
    views = views_in(at.file, ast.parse(written, mode="eval").body)
    if len(views) != 1 or (is_call and _is_made_inside(at, views[0], statements)):
        return None
    is_part = views[0].is_part or isinstance(at.node, ast.Subscript)
    is_part = is_part or isinstance(getattr(at.node, "target", None), ast.Subscript)
    trail = _Trail(at, View(views[0].name, is_part), statements, follows_sources=not is_leaf)
    found = _search(trail, frames, makers, counts_own=is_call and not is_leaf, asks_callers=not is_leaf)
    return next(filter(None, found), None)


def is_read_on(write: Syntax, written: str) -> bool:
    """Whether anything but a second name needs the write: its own name is read again, or it is a value."""
    file, statement = write.file, write.statement
    views = views_in(file, ast.parse(written, mode="eval").body) if file else []
    if file is None or statement is None or not views or "." in views[0].name:
        return True
    if isinstance(write.node, ast.Call) and not isinstance(statement, ast.Expr):
        return True
    own = set(ast.walk(statement))
    paths = paths_in(file, scope_of(file, statement))
    return paths.next_read(views[0].name, statement, lambda node: node not in own) is not None


def _search(
    trail: _Trail, frames: list[Syntax], makers: list[Syntax], *, counts_own: bool, asks_callers: bool = True
) -> Iterator[SecondName | None]:
    for holder in trail.holders():
        if counts_own or holder.name != trail.own.name:
            yield trail.reader(holder)
    made = [each.statement for each in makers if each.statement]
    for depth, maker in enumerate(makers):
        if any(point is maker.statement for point, _ in trail.origins):
            yield from _kept_by_makers(makers[:depth], made)
    for parameter in trail.parameters() if asks_callers else ():
        for outer in _callers(frames):
            for view in _argument(outer[0], frames[0], parameter.name):
                if not _is_made_inside(outer[0], view, made):
                    view = View(view.name, view.is_part or parameter.is_wider)
                    further = _Trail(outer[0], view, made)
                    yield from _search(further, outer, makers, counts_own=True, asks_callers=len(outer) > 1)


def _kept_by_makers(makers: list[Syntax], made: list[ast.stmt]) -> Iterator[SecondName | None]:
    """The functions that made the tensor may have stored it before they returned it."""
    for maker in makers:
        if maker.file is None or maker.statement is None:
            continue
        for point in paths_in(maker.file, scope_of(maker.file, maker.statement)).after:
            for view in views_in(maker.file, point.value) if isinstance(point, ast.Return) else ():
                trail = _Trail(maker.at(_located(point, maker.statement)), view, made)
                if any(origin is maker.statement for origin, _ in trail.origins):
                    yield from map(trail.kept, trail.holders())


def _callers(frames: list[Syntax]) -> Iterator[list[Syntax]]:
    """The caller that ran, with those above it. Then the file's other calls of a function of that name."""
    if frames[1:] and frames[1].statement is not None:
        yield frames[1:]
    file, name = frames[0].file, getattr(frames[0].scope, "name", "")
    for node in file.spelled(name) if file and name not in {"forward", "__call__", "__init__"} else ():
        call = file.parents[node] if file else None
        if isinstance(call, ast.Call) and call.func is node and not any(call is each.node for each in frames[1:2]):
            yield [frames[0].at(call)]


def _argument(call: Syntax, inside: Syntax, parameter: str) -> list[View]:
    """What a call passes for a parameter of the function around `inside`."""
    function, node = inside.scope, call.node
    if not isinstance(node, ast.Call) or not isinstance(function, ast.FunctionDef) or not (call.file and inside.file):
        return []
    # Anything else is called by a library, as a hook is, with arguments of the library's choosing.
    if function.name not in {called_name(node), "forward", "__call__"}:
        return []
    names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    is_method = isinstance(inside.file.parents[function], ast.ClassDef) and names[:1] in (["self"], ["cls"], ["ctx"])
    given = dict(zip(names[is_method:], node.args, strict=False))
    return [view for view in views_in(call.file, call.keyword(parameter) or given.get(parameter)) if not view.is_held]


def _is_made_inside(call: Syntax, argument: View, made: Collection[ast.AST]) -> bool:
    """As in an `nn.Sequential`, whose later layers never see its argument. But `x = block(x)` in a loop makes `x`."""
    if call.statement not in made:
        return False
    is_in_loop = any(isinstance(node, ast.For | ast.While) for node in call.outwards())
    return not (is_in_loop and argument.name in map(dotted, getattr(call.statement, "targets", ())))


def _located(node: ast.AST, otherwise: ast.stmt) -> ast.expr | ast.stmt:
    return node if isinstance(node, ast.expr | ast.stmt) else otherwise
