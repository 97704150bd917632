"""Tells what a call in the source calls, and which expressions it is given."""

import ast
from functools import lru_cache

from gradsan.source.files import SourceFile
from gradsan.source.flow import target_names, transfer
from gradsan.source.syntax import Syntax, called_name


def calls_torch(syntax: Syntax, *names: str) -> bool:
    """Whether this is a call of PyTorch's own function of one of these names, and not of a library that uses it."""
    node, file = syntax.node, syntax.file
    if not isinstance(node, ast.Call) or file is None:
        return False
    package = syntax.package_of(node)
    if not isinstance(node.func, ast.Name):
        return package == "torch" and called_name(node) in names
    # A notebook imports in one cell and calls in another.
    return package in {"torch", None} and _renamed(file).get(node.func.id, node.func.id) in names


@lru_cache(maxsize=64)
def _renamed(file: SourceFile) -> dict[str, str]:
    return {node.asname: node.name for node in ast.walk(file.tree) if isinstance(node, ast.alias) and node.asname}


@lru_cache(maxsize=64)
def _calls_by_name(file: SourceFile) -> dict[str, list[ast.Call]]:
    found: dict[str, list[ast.Call]] = {}
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Call):
            found.setdefault(called_name(node), []).append(node)
    return found


def calls_named(name: str, near: list[Syntax]) -> list[Syntax]:
    """The calls of a function or method of this name, in the files of `near`."""
    by_file = {syntax.file: syntax for syntax in near if syntax.file is not None}
    return [syntax.at(call) for file, syntax in by_file.items() for call in _calls_by_name(file).get(name, ())]


def callee_built(call: Syntax, near: list[Syntax]) -> Syntax | None:
    """`nn.MSELoss()` for `criterion(x, y)`, if the files of `near` assign that name only once."""
    name, found = called_name(call.node), []
    for file, syntax in {each.file: each for each in near if each.file is not None}.items():
        for node in ast.walk(file.tree):
            targets, values = (transfer(node) if isinstance(node, ast.Assign | ast.AnnAssign) else None) or ([], [])
            # Handing it on, as in `self.criterion = criterion`, builds nothing.
            if values and isinstance(values[0], ast.Call) and name in map(_last_part, target_names(targets)):
                found.append(syntax.at(_before_moves(values[0])))
    return found[0] if len(found) == 1 else None


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _before_moves(call: ast.Call) -> ast.Call:
    """`nn.MSELoss()` in `nn.MSELoss().to(device)`."""
    while isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Call):
        call = call.func.value
    return call


def operands_of(node: ast.AST | None) -> list[ast.expr]:
    """What an operator or a call is given, also inside a literal list or tuple. A method's owner comes last."""
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.Subscript):
        return [node.value]
    if not isinstance(node, ast.Call):
        return []
    given = [*node.args, *(keyword.value for keyword in node.keywords)]
    owner = [node.func.value] if isinstance(node.func, ast.Attribute) else []
    return [item for each in given for item in getattr(each, "elts", [each])] + owner
