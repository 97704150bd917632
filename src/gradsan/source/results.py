"""Follows the result of an expression to the name that it is given, and out of its function."""

import ast

from gradsan.source.flow import own_nodes
from gradsan.source.syntax import Syntax, called_name, short_text


def parent_of(syntax: Syntax) -> ast.AST | None:
    outwards = syntax.outwards()
    next(outwards, None)
    return next(outwards, None)


def is_result(syntax: Syntax) -> bool:
    """Whether its function returns this very value, at once or through a variable."""
    parent = parent_of(syntax)
    if isinstance(parent, ast.Return | ast.Lambda):
        return True
    name, statement = syntax.assigned_name(), syntax.statement
    if name is None or statement is None or syntax.scope is None:
        return False
    later = [node for node in own_nodes(syntax.scope) if getattr(node, "lineno", 0) > (statement.end_lineno or 0)]
    if any(isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store) for node in later):
        return False
    return any(isinstance(node, ast.Return) and short_text(node.value) == name for node in later)


def given_name(syntax: Syntax) -> str | None:
    """The variable, attribute or buffer that an expression's result is bound to."""
    if isinstance(syntax.node, ast.AugAssign):
        return short_text(syntax.node.target)
    parent = parent_of(syntax)
    if isinstance(parent, ast.AnnAssign | ast.NamedExpr):
        return short_text(parent.target)
    match parent:
        case ast.Call(func=ast.Attribute(value=owner), args=[ast.Constant(value=str(name)), value, *_]) if (
            called_name(parent) == "register_buffer" and value is syntax.node
        ):
            return f"{ast.unparse(owner)}.{name}"
    return syntax.assigned_name()


def with_accessors(syntax: Syntax) -> Syntax:
    """`model(x).logits[0]` for `model(x)`: what is taken from the result in the same expression."""
    while True:
        parent = parent_of(syntax)
        is_part = isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is syntax.node
        if not isinstance(parent, ast.expr) or not (is_part or getattr(parent, "func", None) is syntax.node):
            return syntax
        syntax = syntax.at(parent)
