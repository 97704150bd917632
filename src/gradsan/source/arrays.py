"""Finds where Python code writes to a NumPy array, which no PyTorch call shows."""

import ast
from collections.abc import Iterator

from gradsan.history.values import Stack
from gradsan.source.flow import own_nodes, reached_names, target_names
from gradsan.source.syntax import Syntax, called_name, frames_of

_WRITING_METHODS = {"fill", "sort", "partition", "put", "itemset"}
_WRITING_FUNCTIONS = {"copyto", "shuffle", "fill_diagonal", "putmask", "place", "put", "put_along_axis", "readinto"}


def find_array_write(shared: Stack) -> Syntax | None:
    """The one statement that writes to the array which is shared at `shared`. None if there are none or several."""
    syntax = next(iter(frames_of(shared)), None)
    if syntax is None or syntax.file is None or syntax.scope is None or not isinstance(syntax.node, ast.Call):
        return None
    is_wrapped = called_name(syntax.node) in {"from_numpy", "as_tensor", "asarray", "frombuffer"}
    is_wrapped &= syntax.package_of(syntax.node) != "numpy"
    names = set(target_names(syntax.node.args[:1])) if is_wrapped else reached_names(syntax)
    nodes = ast.walk(syntax.file.tree) if any("." in name for name in names) else own_nodes(syntax.scope)
    writes = [node for node in nodes if isinstance(node, ast.stmt | ast.expr) and names & set(_written(node))]
    return syntax.at(writes[0]).inferred() if len(writes) == 1 else None


def _written(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.AugAssign):
        yield from target_names([node.target])
    elif isinstance(node, ast.Assign):
        yield from target_names([target for target in node.targets if isinstance(target, ast.Subscript)])
    elif isinstance(node, ast.Call):
        yield from target_names([keyword.value for keyword in node.keywords if keyword.arg == "out"])
        if isinstance(node.func, ast.Attribute) and node.func.attr in _WRITING_METHODS:
            yield from target_names([node.func.value])
        if called_name(node) in _WRITING_FUNCTIONS:
            yield from target_names(node.args[:1])
