"""Tells which leaves a pass really reaches through compiled regions, and at which a NaN from inside would show.

A region is one node, with an edge to each input that requires grad, even to those that are cut off inside it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from gradsan.history.tracing import breadth_first
from gradsan.history.values import COMPILED_IN, Leaf, Value
from gradsan.torchfacts.operators import LINEAR, name_set

_STAYING_FINITE = LINEAR - name_set("div div_ __itruediv__") | name_set("linear matmul embedding conv1d conv2d conv3d")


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


def sentinels_inside(roots: Sequence[Value]) -> Iterator[Any]:
    """Small leaves, one of which gets any NaN that a call in a region makes in backward. Nothing for eager code."""
    behind = breadth_first(roots, _tracked_inputs)
    covered: set[Value] = set()
    for value in sorted(behind, key=lambda value: value.clock) if any(map(COMPILED_IN.on, behind)) else ():
        if not covered.isdisjoint(value.inputs):
            covered.add(value)
        elif value.leaf is None and value.op.name not in _STAYING_FINITE:
            leaves = {
                each: tensor
                for each in breadth_first([value], _tracked_inputs)
                if each.leaf and (tensor := each()) is not None
            }
            if leaves:
                smallest = min(leaves, key=lambda each: leaves[each].numel())
                covered |= {value, smallest}
                yield leaves[smallest]
