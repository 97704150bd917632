"""A profile shows the program's operators and none of gradsan's."""

from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import gradsan
from gradsan.session.schedule import FIRST_STEPS


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(FIRST_STEPS + 4):
        optimizer.zero_grad()
        (model(torch.ones(2, 4)).square().sum() + 1).sqrt().backward()
        optimizer.step()


def operators(is_watched):
    with ExitStack() as stack:
        if is_watched:
            stack.enter_context(gradsan.watch())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train()
    return Counter(event.name for event in profile.events())


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_profile_counts_the_same_operators_in_both_tiers():
    alone = operators(False)
    assert alone["aten::sum"] > FIRST_STEPS
    assert operators(True) == alone
