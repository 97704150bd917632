"""Looking at what a graph saved changes nothing, also where PyTorch shows it only by unpacking (2.9)."""

import pytest
import torch

import gradsan


def count_unpacks(how):
    unpacked = []

    def unpack(tensor):
        unpacked.append(1)
        return tensor

    x = torch.zeros(2, requires_grad=True)
    if how == "block":
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack):
            y = x.sqrt()
    else:
        y = x.sqrt()
        y.grad_fn._raw_saved_result.register_hooks(torch.clone, unpack)
    y.data.mul_(2)
    y.sum().backward(retain_graph=True)
    h = y.exp()
    h += 1
    with pytest.raises(RuntimeError):
        h.sum().backward()
    return len(unpacked)


@pytest.mark.parametrize("how", ["block", "register"])
def test_the_programs_unpack_hook_is_not_called_for_us(how):
    with gradsan.watch():
        watched = count_unpacks(how)
    assert watched == count_unpacks(how)


def test_an_overwritten_tensor_is_refused_again_after_its_explanation():
    with gradsan.watch():
        h = torch.ones(2, requires_grad=True).exp()
        h += 1
        loss = h.sum()
        for _ in range(2):
            with pytest.raises(RuntimeError, match="is at version 1; expected version 0") as caught:
                loss.backward(retain_graph=True)
            assert "h = h + 1" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="is at version 1; expected version 0"):
        loss.backward()
