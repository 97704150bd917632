"""What an edit is given."""

from collections.abc import Mapping
from dataclasses import dataclass

import libcst as cst

from gradsan.repair.tree import Tree, expect, require


@dataclass(frozen=True)
class Request:
    tree: Tree
    # One for each of the remedy's places.
    nodes: tuple[cst.CSTNode, ...]
    options: Mapping[str, str]

    @property
    def node(self) -> cst.CSTNode:
        return self.nodes[0]

    @property
    def second(self) -> cst.CSTNode:
        require(len(self.nodes) > 1, "the edit needs two places")
        return self.nodes[1]

    @property
    def expression(self) -> cst.BaseExpression:
        """The first place as an expression: for a statement or an assignment's target, the value."""
        node = self.node
        if isinstance(self.tree.parent(node), cst.AssignTarget):
            node = self.tree.statement(node)
        if isinstance(node, cst.Expr | cst.Assign | cst.AnnAssign | cst.Return):
            return expect(node.value, cst.BaseExpression)
        if isinstance(node, cst.With) and len(node.items) == 1:
            return node.items[0].item
        return node.decorator if isinstance(node, cst.Decorator) else expect(node, cst.BaseExpression)

    @property
    def call(self) -> cst.Call:
        return expect(self.expression, cst.Call)

    def option(self, name: str) -> str:
        require(self.options.get(name), f"the edit needs the option {name}")
        return self.options[name]

    def number(self, name: str) -> int:
        require(self.option(name).isdecimal(), f"the option {name} is not a count")
        return int(self.options[name])
