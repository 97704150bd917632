import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradsan.recipes import FilterPenalty


@pytest.fixture
def conv():
    """Its filters' norms are 8, 2, 6 and 4."""
    torch.manual_seed(0)
    conv = nn.Conv2d(1, 4, 2)
    with torch.no_grad():
        conv.weight.copy_(torch.tensor([4.0, 1, 3, 2]).view(4, 1, 1, 1))
    return conv


def test_one_norm_over_all_layers_with_repeats_counted_once(conv):
    linear = nn.Linear(1, 2)
    nn.init.constant_(linear.weight, 7)
    assert FilterPenalty({conv: [0, 2, 2]})().item() == 10
    assert FilterPenalty({conv: torch.tensor([0, 2]), linear: range(1)})().item() == pytest.approx(149**0.5)


def test_training_shrinks_the_chosen_filters_alone(conv):
    penalty, others = FilterPenalty({conv: [0, 2]}), conv.weight[[1, 3]].detach()
    optimizer = torch.optim.SGD(conv.parameters(), lr=1)
    for step in range(10):
        optimizer.zero_grad()
        loss = penalty()
        assert loss.item() == pytest.approx(10 - step, abs=1e-4)
        loss.backward()
        optimizer.step()
    assert penalty() < 1e-4
    assert torch.equal(conv.weight[[1, 3]], others)


@pytest.mark.parametrize("indices", [[], [1]])
def test_gradient_at_zero_is_zero(conv, indices):
    nn.init.zeros_(conv.weight[1])
    value = FilterPenalty({conv: indices})()
    value.backward()
    assert value == 0
    assert not conv.weight.grad.any()


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("kind", "dims"), [(nn.Conv1d, 1), (nn.ConvTranspose1d, 1), (nn.ConvTranspose2d, 2), (nn.ConvTranspose3d, 3)]
)
def test_a_filter_is_the_weights_of_one_output_channel(kind, dims, groups):
    torch.manual_seed(0)
    layer = kind(4, 6, 2, groups=groups)
    for channel in range(6):
        (used,) = torch.autograd.grad(layer(torch.ones(1, 4, *[3] * dims))[:, channel].sum(), layer.weight)
        assert_close(FilterPenalty({layer: [channel]})(), layer.weight[used != 0].norm())


@pytest.mark.parametrize(("fraction", "expected"), [(0, []), (0.25, [1]), (0.5, [1, 3]), (1, [0, 1, 2, 3])])
def test_choose_weakest(conv, fraction, expected):
    penalty = FilterPenalty({conv: [0]})
    penalty.choose_weakest(fraction)
    assert penalty.chosen == {conv: expected}


def test_choosing_again_leaves_a_pending_backward_intact(conv):
    penalty = FilterPenalty({conv: [1]})
    pending = penalty()
    penalty.choose(lambda layer: layer.weight.flatten(1).norm(dim=1).topk(2).indices)
    pending.backward()
    assert conv.weight.grad[:, 0, 0, 0].tolist() == [0, 0.5, 0, 0]
    assert penalty().item() == 10


def test_a_refused_choice_changes_nothing(conv):
    linear = nn.Linear(1, 2)
    penalty = FilterPenalty({conv: [0], linear: [1]})
    with pytest.raises(ValueError, match="0 to 1"):
        penalty.choose(lambda layer: [3])
    assert penalty.chosen == {conv: [0], linear: [1]}


def test_as_part_of_a_model(conv):
    model = nn.ModuleDict({"conv": conv, "penalty": FilterPenalty({conv: [0, 2]})})
    assert list(model.state_dict()) == ["conv.weight", "conv.bias", "penalty.mask_0"]
    assert list(model.penalty.parameters()) == []
    pending, copied = model.penalty(), copy.deepcopy(model)
    pending.backward()
    nn.init.ones_(copied.conv.weight)
    copied.penalty.choose(lambda layer: [1])
    assert (model.penalty().item(), copied.penalty().item()) == (10, 2)
    copied.load_state_dict(model.state_dict())
    assert copied.penalty.chosen == {copied.conv: [0, 2]}
    assert copied.penalty().item() == 10


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_follows_the_layer(conv, dtype):
    penalty = FilterPenalty({conv: [0, 2]})
    conv.to(dtype)
    assert_close(penalty(), torch.tensor(10, dtype=dtype))
    conv.to("meta")
    assert penalty().is_meta


@pytest.mark.parametrize("indices", [[4], [-1], [0.5], 1, None, [True], torch.ones(4).bool(), torch.ones(1, 1).long()])
def test_bad_indices(conv, indices):
    with pytest.raises(ValueError, match="filter"):
        FilterPenalty({conv: indices})


@pytest.mark.parametrize(
    ("filters", "message"), [({}, "at least one"), ({nn.ReLU(): [0]}, "ReLU"), ({nn.LazyConv2d(2, 1): [0]}, "run it")]
)
def test_bad_layers(filters, message):
    with pytest.raises(ValueError, match=message):
        FilterPenalty(filters)


def test_bad_ways_to_choose(conv):
    with pytest.raises(ValueError, match="fraction"):
        FilterPenalty({conv: []}).choose_weakest(25)
    with pytest.raises(ValueError, match="function"):
        FilterPenalty({conv: []}).choose([1])
