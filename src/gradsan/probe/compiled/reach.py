"""Tells which leaves a pass really reaches through compiled regions.

A region is one node, with an edge to each input that requires grad, even to those that are cut off inside it.
"""

from collections.abc import Sequence

from gradsan.history.tracing import breadth_first
from gradsan.history.values import COMPILED_IN, Leaf, Value


def _tracked_inputs(value: Value) -> list[Value]:
    return [source for source in value.inputs if source.tracked] if value.leaf is None else []


def really_reached(leaves: Sequence[Leaf], roots: Sequence[Value]) -> Sequence[Leaf]:
    """`leaves` are those that autograd's graph leads to."""
    behind = breadth_first(roots, _tracked_inputs)
    regions = dict.fromkeys(region for value in behind if value.marks and (region := COMPILED_IN.on(value)))
    # Where the record ends short of a leaf, any leaf may lie behind it.
    if not regions or any(value.leaf is None and not _tracked_inputs(value) for value in behind):
        return leaves
    cut_off = {value.leaf for value in breadth_first(regions, _tracked_inputs)} - {value.leaf for value in behind}
    for leaf in leaves:
        leaf.may_get_zeros |= leaf in cut_off
    return [leaf for leaf in leaves if leaf not in cut_off]
