import copy

import pytest
import torch
from torch import nn

from gradsan.recipes import RunningBatchNorm, dcgan_init


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d])
def test_convolutions(kind):
    torch.manual_seed(0)
    layer = kind(64, 64, 2).double()
    weight, bias = layer.weight, layer.bias.clone()
    nn.Sequential(layer).apply(dcgan_init)
    assert layer.weight is weight and weight.is_leaf and weight.requires_grad
    assert (weight.mean().item(), weight.std().item()) == pytest.approx((0, 0.02), abs=1e-3)
    assert torch.equal(layer.bias, bias)


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, RunningBatchNorm])
def test_batch_norms(kind):
    torch.manual_seed(0)
    layer = kind(8192)
    nn.init.ones_(layer.bias)
    layer.apply(dcgan_init)
    assert (layer.weight.mean().item(), layer.weight.std().item()) == pytest.approx((1, 0.02), abs=1e-3)
    assert not layer.bias.any()


def test_other_layers_are_left_alone():
    class ConvBlock(nn.Sequential):
        """Trips an initialiser that matches class names."""

    model = ConvBlock(nn.Linear(2, 2), nn.LayerNorm(2), nn.BatchNorm2d(2, affine=False))
    before = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(model.apply(dcgan_init).state_dict(), before)


def test_autograd_sees_the_write():
    layer = nn.Conv1d(1, 1, 1)
    pending = layer(torch.ones(1, 1, 2, requires_grad=True)).sum()
    layer.apply(dcgan_init)
    with pytest.raises(RuntimeError, match="inplace"):
        pending.backward()


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_computed_weights_are_refused(wrap):
    with pytest.raises(ValueError, match="before spectral_norm"):
        wrap(nn.Conv2d(2, 2, 1)).apply(dcgan_init)


@pytest.mark.parametrize(
    ("value", "message"),
    [(nn.LazyConv2d(2, 1), "no weights yet"), (nn.LazyBatchNorm2d(), "no weights yet"), (torch.ones(1), "a module")],
)
def test_bad_input(value, message):
    with pytest.raises(ValueError, match=message):
        dcgan_init(value)
