"""Tensors as a few numbers, read in batches."""

import math

import pytest
import torch

from gradsan.probe.read import host
from gradsan.probe.read.host import fetch
from gradsan.probe.read.summaries import flagged, nonfinite_among, summarize, totals_of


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


@pytest.mark.parametrize("is_on_host", [True, False])
def test_a_total_is_finite_if_its_tensor_is(monkeypatch, is_on_host):
    monkeypatch.setattr(host, "is_on_host", lambda tensor: is_on_host)
    large, hole = torch.full((8,), 60_000, dtype=torch.float16), torch.tensor([1, math.nan, 2], requires_grad=True)
    tensors = [large, hole, None, -2 * large, torch.ones(0), torch.ones(2, device="meta"), hole * 1j, torch.arange(3)]
    assert flagged(fetch(totals_of(tensors))) == [1, 3, 6]


def test_many_scalars_of_any_dtypes_take_one_read(monkeypatch):
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(tensor) or tolist(tensor))
    dtypes = {True: torch.bool, -3: torch.int8, 0.5: torch.bfloat16, 2**60 + 1: torch.int64, 0.1: torch.float64}
    scalars = [None, torch.tensor(-math.inf), *(torch.tensor(number, dtype=dtype) for number, dtype in dtypes.items())]
    numbers = fetch(scalars * 20)
    assert (numbers, len(reads)) == ([None, -math.inf, *dtypes] * 20, 1)
    assert numbers[2] is True
