"""Finds the plain list or dict that a layer is put into."""

import ast

from gradsan.source.flow import own_nodes, reached_names, target_names, transfer
from gradsan.source.syntax import Syntax

_LITERALS = ast.List | ast.ListComp | ast.Dict | ast.DictComp


def plain_container(built: Syntax) -> Syntax | None:
    """The literal in `self.name = [...]` that holds what is built at `built`, or that it is added to."""
    if built.scope is None or built.statement is None:
        return None
    move = transfer(built.statement)
    names = reached_names(built) | set(target_names(move[0]) if move else ())
    for node in own_nodes(built.scope):
        if isinstance(node, ast.Assign) and isinstance(node.value, _LITERALS):
            target = node.targets[0]
            if isinstance(target, ast.Attribute) and ast.unparse(target) in names:
                return built.at(node.value)
    return None
