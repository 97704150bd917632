"""Which expressions and statements give a tensor's memory another name, as far as syntax shows."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsan.source.files import SourceFile
from gradsan.source.paths import dotted, root_of
from gradsan.source.syntax import called_name
from gradsan.torchfacts.operators import ALIASES, name_set

_PARTS = name_set(
    "select narrow diagonal real imag chunk split split_with_sizes tensor_split hsplit vsplit dsplit unbind"
)
# These return the tensor itself if there is nothing to convert.
_CONVERSIONS = name_set("to type type_as cpu cuda float double half bfloat16 long contiguous numpy")
_STORING = name_set("append appendleft extend add insert setdefault update put")
_CONTAINERS = name_set("list tuple dict OrderedDict defaultdict deque")
_ABOUT = name_set("""
    shape size dim ndim numel dtype device is_cuda requires_grad requires_grad_ grad grad_fn retain_grad register_hook
    backward new_zeros new_ones new_empty new_full new_tensor
""")


class View(NamedTuple):
    """An expression that shares memory with the tensor of that name."""

    name: str
    is_part: bool = False
    # It is a list, tuple or dict with the tensor in it.
    is_held: bool = False


class Link(NamedTuple):
    target: str
    source: View


def views_in(file: SourceFile, node: ast.AST | None) -> list[View]:
    match node:
        case ast.IfExp(body=first, orelse=second):
            return views_in(file, first) + views_in(file, second)
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Dict(values=items):
            return [view._replace(is_held=True) for item in items for view in views_in(file, item)]
        case ast.BinOp(left=ast.Tuple() | ast.List() as items) | ast.BinOp(right=ast.Tuple() | ast.List() as items):
            return views_in(file, items)
        case ast.Subscript(value=base, slice=index) if _is_basic(index):
            return [view._replace(is_part=True) for view in views_in(file, base)]
        case ast.Call(func=ast.Attribute(value=base)) | ast.Attribute(value=base) if _shares(node, base):
            is_function = isinstance(node, ast.Call) and root_of(dotted(base) or "") in file.packages
            found = views_in(file, next(iter(getattr(node, "args", ())), None) if is_function else base)
            return [view._replace(is_part=view.is_part or called_name(node) in _PARTS) for view in found]
    name = dotted(node)
    return [View(name)] if name and root_of(name) not in file.packages else []


def _shares(node: ast.AST, base: ast.expr) -> bool:
    name = called_name(node)
    # `self.data` and `self.flatten(x)` are the object's own.
    if dotted(base) == "self" or any(each.arg == "copy" for each in getattr(node, "keywords", ())):
        return False
    return name in ALIASES or name in _CONVERSIONS or (isinstance(node, ast.Call) and name.endswith("_"))


def _is_basic(index: ast.expr) -> bool:
    """An index that is a tensor or a list makes a copy, and a variable may be either."""
    if isinstance(index, ast.Tuple):
        return all(map(_is_basic, index.elts))
    return isinstance(index, ast.Slice | ast.Constant) or isinstance(getattr(index, "operand", None), ast.Constant)


def links_in(file: SourceFile, statement: ast.AST) -> Iterator[Link]:
    match statement:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                yield from _assigned(file, target, value)
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            yield from _assigned(file, target, value)
        case ast.AugAssign(target=target, value=ast.Tuple() | ast.List() as value):
            yield from _assigned(file, target, value)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=method)) as call) if method in _STORING:
            while isinstance(owner, ast.Subscript):
                owner = owner.value
            yield from _stored(file, owner, *call.args, *(keyword.value for keyword in call.keywords))


def _assigned(file: SourceFile, target: ast.expr, value: ast.expr) -> Iterator[Link]:
    if isinstance(target, ast.Tuple | ast.List):
        if isinstance(value, ast.Tuple | ast.List):
            for pair in zip(target.elts, value.elts, strict=False):
                yield from _assigned(file, *pair)
        else:
            for part in target.elts:
                yield from (Link(name, view._replace(is_part=True)) for name, view in _assigned(file, part, value))
    elif isinstance(target, ast.Subscript):
        if _is_container_item(file, target):
            yield from _stored(file, target.value, value)
    elif name := dotted(target):
        yield from (Link(name, view) for view in views_in(file, value))


def _stored(file: SourceFile, container: ast.expr, *values: ast.expr) -> Iterator[Link]:
    if name := dotted(container):
        yield from (Link(name, view._replace(is_held=True)) for value in values for view in views_in(file, value))


def _is_container_item(file: SourceFile, item: ast.Subscript) -> bool:
    """Assigning to a tensor's item copies the values, while a list or dict keeps the tensor."""
    if isinstance(item.slice, ast.JoinedStr) or isinstance(getattr(item.slice, "value", None), str):
        return True
    for node in file.spelled(called_name(item.value)):
        value = getattr(file.parents[node], "value", None) if isinstance(file.parents[node], ast.Assign) else None
        value = value.left if isinstance(value, ast.BinOp) else value
        if isinstance(value, ast.List | ast.ListComp | ast.Dict | ast.DictComp) or called_name(value) in _CONTAINERS:
            return True
    return False


def reads_values(file: SourceFile, node: ast.expr) -> bool:
    """False where a name only gives its shape, is tested for None, or is a container that gets another item."""
    parent = file.parents[node]
    if isinstance(node, ast.Attribute) and (node.attr in _ABOUT or node.attr in {"append", "extend", "clear"}):
        return False
    if isinstance(parent, ast.Compare):
        return not isinstance(parent.ops[0], ast.Is | ast.IsNot)
    if isinstance(parent, ast.Subscript) and parent.value is node:
        return isinstance(parent.ctx, ast.Load)
    if isinstance(parent, ast.AugAssign) and parent.target is node:
        return not isinstance(parent.value, ast.Tuple | ast.List)
    function = called_name(parent) if isinstance(parent, ast.Call) and node in parent.args else ""
    return not (function in {"len", "isinstance"} or function.endswith(("_like", "_as")))


def picks_part(file: SourceFile, node: ast.expr) -> bool:
    parent = file.parents[node]
    return (isinstance(parent, ast.Subscript) and parent.value is node) or getattr(node, "attr", "") in _PARTS
