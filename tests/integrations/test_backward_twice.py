import pytest
import torch

import gradsan


def in_a_row(loss):
    loss.backward()
    loss.backward()


def in_a_loop(loss):
    for _ in range(2):
        loss.backward()


@pytest.mark.parametrize("twice", [in_a_row, in_a_loop])
def test_one_loss_twice_is_explained_as_that(twice):
    with pytest.raises(RuntimeError), gradsan.watch() as watch:
        loss = torch.ones(3, requires_grad=True).exp().sum()
        twice(loss)
    [finding] = watch.findings
    assert (finding.rule, finding.message) == ("graph-freed", "backward runs twice on the same loss")
    assert finding.remedies[0].message == "run the forward pass again before each backward"
