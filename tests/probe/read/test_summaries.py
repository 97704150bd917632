"""Tensors as a few numbers, read in batches."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

from gradsan.probe.read.summaries import fetch, nonfinite_among, summarize


def test_each_measure():
    [summary] = summarize([torch.tensor([[3.0, -4.0]], requires_grad=True)], "nonfinite", "largest", "norm")
    assert (summary.nonfinite, summary.largest, summary.norm) == (0, 4, 5)
    assert summarize([torch.tensor([1, math.nan, -math.inf])], "nonfinite")[0].nonfinite == 2


def test_what_cannot_be_read_keeps_its_position():
    tensors = [None, torch.ones(2, device="meta"), torch.ones(2), torch.ones(0), torch.ones(2).to_sparse()]
    assert [each and each.largest for each in summarize(tensors, "largest")] == [None, None, 1, None, None]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64])
def test_a_checksum_shows_the_smallest_change_and_a_swap(dtype):
    values = torch.randn(30, 30, generator=torch.Generator().manual_seed(0)).to(dtype).T
    nudged, swapped = values.clone(memory_format=torch.contiguous_format), values.flip(0)
    nudged.view(torch.uint8)[5, 0] ^= 1
    sums = [each.checksum for each in summarize([values, values.contiguous(), nudged, swapped], "checksum")]
    assert sums[0] == sums[1] and len(set(sums)) == 3


def test_a_sum_that_overflows_is_not_taken_for_an_infinity():
    large = torch.full((8,), 60_000, dtype=torch.float16)
    assert nonfinite_among([large, None, torch.tensor(math.nan), torch.ones(2), large * 2]) == [2, 4]


def test_many_scalars_take_one_read_for_each_dtype():
    reads = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads.extend({func.__name__} & {"item", "tolist"})
            return func(*args, **(kwargs or {}))

    numbers = [1, 0.5, 2**60 + 1, 1.5] * 25
    scalars = list(map(torch.tensor, numbers))
    with Reads():
        assert fetch(scalars) == numbers
    assert reads == ["tolist", "tolist"]
