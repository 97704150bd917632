"""Keeps a copy of a compiled graph that can be run eagerly, one call at a time."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Interpreter

from gradsan.probe import private_compiler, sequences

_HARMLESS_PACKAGES = frozenset({"torch", "builtins", "math", operator.add.__module__})
_HARMLESS_OPERATORS = frozenset({"aten", "prims"})


@dataclass(eq=False)
class Copy:
    graph: Graph
    # What its `get_attr` nodes stand for, and a copy of each that is the graph of a block.
    attributes: dict[str, Any] = field(default_factory=dict)
    blocks: dict[str, "Copy"] = field(default_factory=dict)


def _only_computes(node: Any) -> bool:
    """Not if it may talk to other ranks, or run the program's own code."""
    target = node.target
    if node.op != "call_function":
        return node.op != "call_module" and "hook" not in target
    if (namespace := getattr(target, "namespace", None)) is not None:
        return namespace in _HARMLESS_OPERATORS or target.__name__ in {*private_compiler.BLOCKS, private_compiler.APPLY}
    module = getattr(target, "__module__", None) or "torch"
    return module.partition(".")[0] in _HARMLESS_PACKAGES and not private_compiler.has_effects(module)


def copy_of(graph: Graph, output: Any) -> Copy | None:
    """None if running it again could be noticed."""
    if not all(map(_only_computes, graph.nodes)):
        return None
    copy = Copy(Graph())
    copy.graph.output(copy.graph.graph_copy(graph, {}))
    for node, original in zip(copy.graph.nodes, graph.nodes, strict=True):
        # The example values would keep the compiler's state alive.
        node.meta = {"name": original.name}
        if node.op == "get_attr":
            held = copy.attributes[node.target] = private_compiler.attribute_of(output, node.target)
            if isinstance(held, torch.fx.GraphModule):
                if (block := copy_of(held.graph, output)) is None:
                    return None
                copy.blocks[node.target] = block
    return copy


class Rerun(Interpreter):
    def __init__(self, copy: Copy, prefix: str = "") -> None:
        super().__init__(torch.nn.Module(), graph=copy.graph)
        self._copy, self._prefix = copy, prefix
        # By the name of each call: its result, and the range of the autograd nodes that it made.
        self.results: dict[str, tuple[Any, int, int]] = {}

    def fetch_attr(self, target: str) -> Any:
        held = self._copy.attributes[target]
        return held.clone() if isinstance(held, torch.Tensor) else held

    def run_node(self, node: Any) -> Any:
        name, first = self._prefix + node.meta["name"], sequences.next_sequence()
        if getattr(node.target, "__name__", "") in private_compiler.BLOCKS:
            block = Rerun(self._copy.blocks[node.args[0].target], f"{name}.")
            block.results = self.results
            return block.run(*self.fetch_args_kwargs_from_env(node)[0][1:])
        result = super().run_node(node)
        self.results[name] = result, first, sequences.next_sequence()
        return result
