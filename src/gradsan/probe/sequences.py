"""The sequence numbers of autograd's nodes, with those made on the engine's threads put in their caller's order."""

from threading import get_ident
from typing import Any

from gradsan.history.numbering import Numbering
from gradsan.probe.private import ACCUMULATOR, current_node, keep_from_compiler, real_sequence, real_sequence_of

# One for the process, since nodes outlive a watch.
numbering = Numbering()
# The key of a node's number in its `metadata`.
STAMP = "gradsan.number"


def is_engine_thread() -> bool:
    """Whether this thread runs nodes for a pass that another one started."""
    return bool(numbering.callers) and get_ident() not in numbering.callers and current_node() is not None


def next_sequence() -> int:
    """The number of the next node that this thread makes."""
    if numbering.callers and is_engine_thread():
        return numbering.of_engine(get_ident(), real_sequence())
    return numbering.of_program(real_sequence()) if numbering.is_shifted else real_sequence()


keep_from_compiler(next_sequence, callees_too=True)


def sequence_of(node: Any) -> int:
    if not numbering.is_shifted or type(node) is ACCUMULATOR:
        return real_sequence_of(node)
    number: int | None = node.metadata.get(STAMP)
    return numbering.of_program(real_sequence_of(node)) if number is None else number
