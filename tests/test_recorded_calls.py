"""What the history holds of a call with many inputs and results."""

import torch

import gradsan
from gradsan.probe.state.tensors import Tensors
from gradsan.session.watcher import active_monitor


def sources_of(tensor):
    return [id(source()) for source in active_monitor().probe.part(Tensors).known(tensor).inputs]


def test_each_foreach_result_is_tied_to_its_own_inputs():
    with gradsan.watch():
        firsts, seconds, scale = [torch.ones(2) for _ in range(3)], [torch.ones(2) for _ in range(3)], torch.ones(())
        sums, scaled = torch._foreach_add(firsts, seconds), torch._foreach_mul(firsts, scale)
        for index in range(3):
            assert sources_of(sums[index]) == [id(firsts[index]), id(seconds[index])]
            assert sources_of(scaled[index]) == [id(firsts[index]), id(scale)]


def test_foreach_results_that_share_a_node_keep_all_inputs():
    with gradsan.watch():
        weights = [torch.ones(2, requires_grad=True) for _ in range(3)]
        assert sources_of(torch._foreach_norm(weights)[0]) == list(map(id, weights))
