"""What a file's names refer to, and where they are read and bound."""

import libcst as cst
from libcst.helpers import get_full_name_for_node

from gradsan.repair.tree import Splice, Tree

# A notebook cell's imports are in another cell.
_CUSTOMARY = {"torch": "torch", "nn": "torch.nn", "F": "torch.nn.functional", "dist": "torch.distributed"}


def imports(tree: Tree) -> dict[str, str]:
    """Each name that the module imports, with the full name of what it stands for."""
    found = {}
    for alias in tree.within(tree.module, cst.ImportAlias):
        statement, name = tree.parent(alias), alias.evaluated_name
        if tree.scope(statement) is not tree.module:
            continue
        if isinstance(statement, cst.ImportFrom):
            package = get_full_name_for_node(statement.module) if statement.module else ""
            found[alias.evaluated_alias or name] = f"{package}.{name}"
        elif alias.evaluated_alias:
            found[alias.evaluated_alias] = name
        else:
            found[name.partition(".")[0]] = name.partition(".")[0]
    return found


def qualified(tree: Tree, node: cst.CSTNode) -> str:
    """`torch.nn.functional.relu` for `F.relu`; empty for what does not come from an import."""
    if isinstance(node, cst.Attribute):
        owner = qualified(tree, node.value)
        return owner and f"{owner}.{node.attr.value}"
    if not isinstance(node, cst.Name):
        return ""
    name = (_CUSTOMARY | imports(tree)).get(node.value, "")
    return name if name and node.value not in bound(tree, tree.scope(node)) else ""


def torch_name(tree: Tree) -> tuple[str, list[Splice]]:
    """What the file calls torch, and the import to add if it has none."""
    for name, meaning in imports(tree).items():
        if meaning == "torch":
            return name, []
    for index, statement in enumerate(tree.module.body):
        first = statement.body[0] if isinstance(statement, cst.SimpleStatementLine) else statement
        is_future = isinstance(first, cst.ImportFrom) and getattr(first.module, "value", None) == "__future__"
        if not (index == 0 and is_docstring(statement)) and not is_future:
            start = tree.line_start(tree.start((getattr(statement, "decorators", None) or [statement])[0]))
            return "torch", [Splice(start, start, "import torch\n")]
    return "torch", []


def is_docstring(statement: cst.CSTNode) -> bool:
    first = statement.body[0] if isinstance(statement, cst.SimpleStatementLine) else None
    return isinstance(first, cst.Expr) and isinstance(first.value, cst.BaseString)


def variables(tree: Tree, root: cst.CSTNode) -> list[cst.Name]:
    """The names under `root` that are variables, not attributes or keywords."""
    return [
        name
        for name in tree.within(root, cst.Name)
        if name is not getattr(tree.parent(name), "attr", None)
        and name is not getattr(tree.parent(name), "keyword", None)
    ]


def mentions(tree: Tree, root: cst.CSTNode, text: str) -> list[cst.BaseExpression]:
    """Each occurrence of a variable or a dotted name, read or bound."""
    if text.isidentifier():
        return [name for name in variables(tree, root) if name.value == text]
    return [node for node in tree.within(root, cst.BaseExpression) if tree.code(node) == text]


def is_target(tree: Tree, node: cst.CSTNode) -> bool:
    """Whether the node is being bound."""
    parent = tree.parent(node)
    if isinstance(parent, cst.Element | cst.StarredElement):
        return is_target(tree, tree.parent(parent))
    if isinstance(parent, cst.Param | cst.AsName):
        return parent.name is node and not isinstance(tree.parent(parent), cst.ImportAlias)
    return getattr(parent, "target", None) is node


def bound(tree: Tree, root: cst.CSTNode) -> set[str]:
    """The variables that `root` binds, apart from those private to its comprehensions and inner functions."""
    scope = root if isinstance(root, cst.FunctionDef | cst.ClassDef | cst.Module) else tree.scope(root)
    return {
        name.value
        for name in variables(tree, root)
        if is_target(tree, name)
        and tree.scope(name) is scope
        and not any(isinstance(each, cst.CompFor | cst.Lambda) for each in tree.lineage(name))
    }


def used(tree: Tree, root: cst.CSTNode) -> set[str]:
    return {name.value for name in variables(tree, root)}


def loops(tree: Tree, node: cst.CSTNode) -> list[cst.For | cst.While]:
    """The loops around the node in its own function, innermost first."""
    scope = tree.scope(node)
    return [each for each in tree.lineage(node) if isinstance(each, cst.For | cst.While) and tree.scope(each) is scope]


def is_read_later(tree: Tree, name: str, statement: cst.CSTNode) -> bool:
    """Whether the value that a variable has after the statement may be read, further down or in the next iteration."""
    scope, end = tree.scope(statement), tree.end(statement)
    everywhere = mentions(tree, scope, name)
    if any(isinstance(tree.parent(each), cst.NameItem) for each in everywhere):
        return True  # global or nonlocal
    paths = [[each for each in everywhere if tree.start(each) >= end]]
    paths += [mentions(tree, loop, name) for loop in loops(tree, statement)[:1]]
    return any(_starts_with_read(tree, path, statement) for path in paths)


def _starts_with_read(tree: Tree, path: list[cst.BaseExpression], origin: cst.CSTNode) -> bool:
    for mention in path:
        statement = tree.statement(mention)
        if isinstance(statement, cst.AugAssign) or not is_target(tree, mention):
            return True
        # `x = f(x)` reads before it binds, and a binding in another branch may not happen.
        reads = isinstance(statement, cst.Assign) and tree.code(mention) in used(tree, statement.value)
        if not reads and tree.contains(tree.parent(tree.parent(statement)), origin):
            return False
    return False
