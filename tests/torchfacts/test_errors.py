"""The table of error texts fits what this PyTorch says. The labelled programs cover those that need more set-up."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from gradsan.torchfacts.errors import ErrorKind, kinds_in

PROGRAMS = {
    "h.exp().add_(1).sum().backward()": "SAVED_TENSOR_MODIFIED SAVED_VERSIONS SAVED_SHAPE",
    "y = h.exp().sum(); y.backward(); y.backward()": "GRAPH_FREED",
    "x.add_(1)": "LEAF_WRITTEN",
    "x[0].add_(1)": "LEAF_WRITTEN VIEW_OF_LEAF_WRITTEN",
    "h.unbind()[0].add_(1)": "VIEW_RESTRICTED",
    "a, b = h.unbind(); h.add_(1); a * 2": "VIEW_RESTRICTED VIEW_BASE_WRITTEN",
    "with torch.no_grad(): v = h[0]\nv.add_(x[0])": "VIEW_RESTRICTED VIEW_FROM_NO_GRAD",
    "x.detach().sum().backward()": "NO_GRAPH",
    "torch.autograd.grad(h.sum(), x.detach())": "NO_GRAPH",
    "torch.autograd.grad(h.sum(), x[0])": "INPUT_UNUSED",
    "torch.optim.SGD([h])": "NON_LEAF_OPTIMIZED",
    "copy.deepcopy(h)": "NON_LEAF_COPIED",
    "h.requires_grad = False": "NON_LEAF_FLAGGED",
    "ForkingPickler.dumps(h, pickle.HIGHEST_PROTOCOL)": "NON_LEAF_SENT",
    "x.grad.sum()": "NONE_USED",
    "with torch.inference_mode(): t = torch.ones(2)\nt * x": "INFERENCE_TENSOR INFERENCE_SAVED",
    "with torch.inference_mode(): t = torch.ones(2)\nt.requires_grad_()": "INFERENCE_TENSOR INFERENCE_FLAGGED",
    "h.backward()": "NON_SCALAR_LOSS",
    "h.backward(torch.ones(3))": "UNFIT_START",
    "torch.nn.functional.huber_loss(h, x.detach().double()).backward()": "DTYPES_DIFFER",
    "h.numpy()": "NEEDS_DETACH",
    "(h // 2).sum().backward()": "NO_DERIVATIVE",
    "torch.ones(1).long().requires_grad_()": "DTYPE_WITHOUT_GRAD",
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_real_error_has_its_kinds(program):
    x = torch.ones(2, requires_grad=True)
    names = {"torch": torch, "copy": copy, "pickle": pickle, "ForkingPickler": ForkingPickler, "x": x, "h": x * 2}
    with pytest.raises((RuntimeError, ValueError, AttributeError)) as raised:
        exec(program, names)
    assert kinds_in(str(raised.value)).keys() >= {ErrorKind[name] for name in PROGRAMS[program].split()}


def test_another_error_has_none():
    with pytest.raises(RuntimeError) as raised:
        torch.ones(2) @ torch.ones(3)
    assert kinds_in(str(raised.value)) == {}
