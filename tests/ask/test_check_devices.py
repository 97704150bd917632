"""Finite differences for a device that has no float64, and whose tensors do not mix with the CPU's."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gradsan.numerics.compare import compare
from gradsan.numerics.strict import Standard, judge
from gradsan.numerics.subject import Subject

MPS = torch.device("mps")


class OnMps(torch.Tensor):
    """Lies on the CPU, but has the manners of a tensor on Apple's GPUs."""

    device, is_mps = MPS, True

    def cpu(self):
        return self.as_subclass(torch.Tensor)


class Manners(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and isinstance(args[1], torch.device):
            result = args[0].as_subclass(OnMps if args[1] == MPS else torch.Tensor)
        else:
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.dim()]
            if func is not torch.autograd.grad:
                assert len({isinstance(each, OnMps) for each in tensors}) < 2, f"{func} mixes devices"
            result = func(*args, **(kwargs or {}))
        assert not (isinstance(result, OnMps) and result.dtype is torch.float64), f"{func} needs float64"
        return result


def cube(factor):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert isinstance(x, OnMps), "its kernel runs only on the device"
            ctx.save_for_backward(x)
            return x**3 + 2 * x

        @staticmethod
        def backward(ctx, grad):
            return factor * (3 * ctx.saved_tensors[0] ** 2 + 2) * grad

    return Cube.apply


@pytest.mark.parametrize("scale", [1, 0], ids=["random", "zeros"])
@pytest.mark.parametrize(("factor", "mistakes"), [(1, []), (-1, ["sign"])])
def test_the_directions_stay_off_the_device(scale, factor, mistakes):
    x = scale * torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    subject = Subject(cube(factor), [x.as_subclass(OnMps)], [0])
    with Manners():
        standard = Standard([torch.ones(4, 4, dtype=torch.float64)], None, subject.resolution())
        assert [mistake.kind for mistake in judge(subject, standard).mistakes] == mistakes
        assert [mistake.kind for mistake in compare(subject).mistakes] == mistakes
