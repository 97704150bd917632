"""Sketches stand for their tensors."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsan.compare.sketches import distance, have_equal_bits, pooled, pooled_distance
from gradsan.probe.read import sketches
from gradsan.probe.read.sketches import sketches_of

shapes = st.lists(st.integers(1, 20), max_size=4)
quickly = settings(max_examples=60, derandomize=True, deadline=None)


def random(shape, seed=0, dtype=torch.float32):
    return (10 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(dtype)


@quickly
@given(shapes, st.data())
def test_a_change_of_any_one_element_is_measured_exactly(shape, data):
    ours = random(shape, dtype=torch.float64)
    theirs = ours.clone()
    theirs.view(-1)[data.draw(st.integers(0, ours.numel() - 1))] += 0.25
    assert distance(*sketches_of([ours, theirs])) == pytest.approx(0.25)


@pytest.mark.parametrize("shape", [(300,), (40, 50), (8, 16, 32), (16, 8, 3, 3), (70_000, 3)])
def test_the_distance_estimates_the_norm_of_the_difference(shape):
    pairs = [(random(shape, seed), random(shape, -seed)) for seed in range(1, 41)]
    ratios = torch.tensor([distance(*sketches_of(pair)) / (pair[0] - pair[1]).norm() for pair in pairs])
    assert ratios.min() > 0.1 and ratios.max() < 3 and ratios.square().mean() == pytest.approx(1, abs=0.3)


@quickly
@given(shapes, st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]), st.data())
def test_the_checksum_shows_the_last_bit(shape, dtype, data):
    ours = random(shape, dtype=dtype)
    theirs = ours.clone()
    element = theirs.view(-1)[data.draw(st.integers(0, ours.numel() - 1))]
    element.copy_(element.nextafter(torch.tensor(math.inf, dtype=dtype)))
    same, other = sketches_of([ours.clone()]), sketches_of([ours, theirs])
    assert have_equal_bits(same[0], other[0]) and not have_equal_bits(*other)


@pytest.mark.parametrize("change", [torch.neg, torch.t, torch.flipud, torch.fliplr])
def test_the_same_magnitudes_may_be_other_bits(change):
    assert not have_equal_bits(*sketches_of([random((8, 8)), change(random((8, 8)))]))


def test_memory_layout_and_pieces_make_no_difference(monkeypatch):
    tensor = random((26, 5, 8, 8))
    [whole] = sketches_of([tensor])
    monkeypatch.setattr(sketches, "_HOST_PIECE", 50)
    assert have_equal_bits(whole, *sketches_of([tensor.contiguous(memory_format=torch.channels_last)]))


def test_a_pool_ignores_how_rows_are_dealt_out():
    batch = random((12, 3, 20))
    whole = pooled(sketches_of([batch]))
    assert pooled_distance(whole, pooled(sketches_of([batch[::2], batch[1::2]]))) < 1e-6
    assert pooled_distance(whole, pooled(sketches_of([batch[::2], batch[::2]]))) > 0.01


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_tiny_and_huge_values(scale):
    [sketch] = sketches_of([torch.full((4, 4), scale)])
    assert (sketch.norm, sketch.nonfinite) == (pytest.approx(4 * scale, rel=1e-6, abs=0), "")


def test_odd_tensors():
    masked, broken = torch.tensor([3.0, -math.inf, 4]), torch.tensor([math.nan, math.inf])
    sparse, others = torch.eye(4).to_sparse(), [torch.tensor([3 + 4j]).conj(), torch.tensor([True, False])]
    found = sketches_of([masked, broken, sparse, *others, torch.tensor([3, 4]), torch.ones(1).expand(9)])
    assert [each.norm for each in found] == [5, 0, 2, 5, 1, 5, 3]
    assert [each.nonfinite for each in found[:3]] == ["Inf", "NaN", ""] and masked[1] == -math.inf
    assert sketches_of([None, torch.empty(0), torch.ones(2, device="meta")]) == [None] * 3
