"""Old copies of parameters, from records."""

import pytest
from bench import Bench, at

from gradsan.history.evidence import StaleCopy
from gradsan.rules.silent.stale_value import StaleValue


def use_copy(ties, *, is_applied=True):
    """In each step the new graph meets the same old one, at the node with the next of these numbers."""
    bench, stack = Bench(StaleValue), at(3)
    weight = bench.parameter("weight", at(1))
    optimizer = bench.optimizer([weight], at(2))
    for tie in ties:
        bench.feed(StaleCopy(bench.backward([weight], stack), [weight], tie, None, None, oldest=0, is_cast=False))
        if not is_applied:
            weight.contributions = []
        bench.step(optimizer, at(4))
    return bench


@pytest.mark.parametrize(("steps", "found"), [(1, []), (2, [("warning", 3)]), (5, [("warning", 3)])])
def test_it_is_reported_once_at_the_second_update(steps, found):
    assert use_copy([0] * steps).found == found


def test_a_gradient_that_is_never_applied_does_no_harm():
    bench = use_copy([0] * 5, is_applied=False)
    bench.finish()
    assert bench.found == []


def test_a_growing_graph_is_left_to_graph_leak_until_the_end():
    bench = use_copy([0, 1, 2, 3])
    assert bench.found == []
    bench.finish()
    assert bench.found == [("warning", 3)]
