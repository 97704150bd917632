"""What the history holds of a call and of an optimizer's step."""

import torch

import gradsan
from gradsan.probe.state.tensors import Tensors
from gradsan.session.watcher import active_monitor


def value_of(tensor):
    return active_monitor().probe.part(Tensors).known(tensor)


def sources_of(tensor):
    return [id(source()) for source in value_of(tensor).inputs]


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


def test_a_value_has_its_device_dtype_and_autocast():
    with gradsan.watch():
        layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            tensors = [layer(x), x + 1, torch.ones(1, device="meta")]
        tensors.append(layer(x))
        assert [(s.device.type, s.dtype, s.autocast) for s in (value_of(tensor).setup for tensor in tensors)] == [
            ("cpu", torch.bfloat16, torch.bfloat16),
            ("cpu", torch.float32, torch.bfloat16),
            ("meta", torch.float32, None),
            ("cpu", torch.float32, None),
        ]


def test_a_value_has_the_mode_of_the_module_that_made_it():
    with gradsan.watch():
        norm, x = torch.nn.BatchNorm1d(2), torch.randn(4, 2)
        tensors = [norm(x), norm.eval()(x), torch.nn.Dropout()(x), torch.nn.Dropout(inplace=True)(x + 1), x + 1]
        assert [value_of(tensor).setup.training for tensor in tensors] == [True, False, True, True, None]


def test_an_update_has_the_groups_as_they_were():
    with gradsan.watch():
        layer = torch.nn.Linear(2, 2)
        groups = [{"params": [layer.weight]}, {"params": [layer.bias], "lr": torch.tensor(0.5), "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, lr=0.1)
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.2
        first, second = active_monitor().history.updates[-1].groups
    assert [leaf.description for group in (first, second) for leaf in group.leaves] == ["float32[2, 2]", "float32[2]"]
    assert (first.options["lr"], first.options["betas"], second.options["weight_decay"]) == (0.1, (0.9, 0.999), 0)
    assert "lr" not in second.options and "params" not in first.options
