"""Explaining an error keeps nothing of the program's alive."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradsan
from gradsan.session.schedule import FIRST_STEPS


class Miscounted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


class SavesNumber(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, 2)
        return x * 2


def backward_twice(hidden):
    hidden.sum().backward()
    hidden.sum().backward()


FAULTS = {
    "saved tensor overwritten": lambda hidden: hidden.add_(1).sum().backward(),
    "second backward": backward_twice,
    "autograd.grad": lambda hidden: torch.autograd.grad(hidden.sum(), torch.ones(1, requires_grad=True)),
    "no graph": lambda hidden: hidden.detach().sum().backward(),
    "a call": lambda hidden: hidden.numpy(),
    "a write": lambda hidden: hidden.unbind()[0].add_(1),
    "a Function's forward": SavesNumber.apply,
    "a Function's backward": lambda hidden: Miscounted.apply(hidden).sum().backward(),
    "an optimizer": lambda hidden: torch.optim.SGD([hidden]),
}


def survives(fault):
    """Whether the graph is still there once the error has been handled."""
    hidden = torch.ones(2, requires_grad=True).exp()
    storage = weakref.ref(hidden.untyped_storage())
    try:
        fault(hidden)
    except (RuntimeError, ValueError, TypeError):
        del hidden
    return storage() is not None


@pytest.mark.parametrize("steps", [0, FIRST_STEPS + 10], ids=["close", "light"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_handled_error_frees_its_graph_without_the_garbage_collector(name, steps):
    # The first optimizer imports the compiler, which keeps its callers' frames.
    torch.optim.SGD([torch.ones(1)])
    gc.disable()
    try:
        with gradsan.watch():
            for _ in range(steps):
                torch.ones(1, requires_grad=True).backward()
            assert not survives(FAULTS[name])
    finally:
        gc.enable()


def test_a_function_keeps_its_variables_and_what_locals_gave_it():
    with gradsan.watch():
        hidden = torch.ones(2, requires_grad=True).exp()
        options = locals()
        with pytest.raises(RuntimeError):
            backward_twice(hidden)
        assert options["hidden"] is hidden


def test_the_signal_that_ends_a_recomputation_is_no_error():
    def forces(x):
        return torch.autograd.grad(x.sin().exp().sum(), x, create_graph=True)[0]

    with gradsan.watch() as watcher:
        checkpoint(forces, torch.ones(3, requires_grad=True) * 2, use_reentrant=False).sum().backward()
    assert watcher.findings == []
