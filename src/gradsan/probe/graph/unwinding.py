"""Lets a long chain of nodes that Python has touched be freed without overflowing the stack.

PyTorch frees a graph in a loop, but recurses into each node that has ever had a Python object, at about 300 bytes of
stack each. So a chain that gradsan has walked gets a joint now and then: a node whose children are also held by an
object in its `metadata`. That object dies just after the node, and hands them to a loop. All is still freed before the
statement that dropped the graph ends, in whichever thread that is.
"""

import threading
from collections.abc import Iterable
from typing import Any

from gradsan.probe.private import ACCUMULATOR, keep_from_compiler

# The most nodes between two joints.
SEGMENT = 128
_KEY = "gradsan.children"


class _Loop(threading.local):
    # While this thread frees a graph, the children of the joints that it has met.
    waiting: list[list[Any]] | None = None


_loop = _Loop()


class _Joint:
    __slots__ = ("children",)

    def __init__(self, children: list[Any]) -> None:
        self.children = children

    def __del__(self) -> None:
        if _loop.waiting is not None:
            _loop.waiting.append(self.children)
            return
        try:
            waiting = _loop.waiting = [self.children]
            while waiting:
                waiting.pop().clear()
        finally:
            _loop.waiting = None


keep_from_compiler(_Joint.__del__, callees_too=True)


def add_joints(nodes: Iterable[Any]) -> None:
    """Give it each node that has a child whose number is not a lower one in the same `SEGMENT` of numbers.

    That bounds each path, and walks of a growing graph choose the same nodes again.
    """
    for node in nodes:
        metadata = node.metadata
        if _KEY not in metadata:
            children = [child for child, _ in node.next_functions if type(child) is not ACCUMULATOR]
            metadata[_KEY] = _Joint(children)
