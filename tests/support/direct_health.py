"""Computes a run's health directly, from whole tensors, and compares gradsan's samples with it."""

import pytest
import torch


def _whole(tensor):
    tensor = tensor.detach()
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.to_dense().double().clone()


class Direct(list):
    """For each step, the measures of each parameter by its name."""

    def before(self, model, scale=1.0):
        fed = {name: p for name, p in model.named_parameters() if p.grad is not None}
        self._held = {name: (p, _whole(p), _whole(p.grad) / scale) for name, p in fed.items()}

    def after(self):
        self.append({name: _measures(_whole(p), old, grad) for name, (p, old, grad) in self._held.items()})


def _measures(new, old, grad):
    weight, fed = old.norm() or new.norm(), grad != 0
    return {
        "gradient_norm": float(grad.norm()),
        "weight_norm": float(weight),
        "update": float((new - old).norm() / weight) if weight else 0.0,
        "zeros": float(1 - fed.double().mean()),
        "lost": float(((new == old) & fed).sum() / fed.sum()) if fed.any() else None,
    }


def assert_agrees(health, direct, *, sampling_error=0.0):
    """Only the gradient's norm is exact for a large tensor."""
    assert {each.name.partition(".")[2] for each in health.parameters} >= direct[-1].keys() != set()
    for parameter in health.parameters:
        for at, step in enumerate(health.steps):
            for name, wanted in direct[step].get(parameter.name.partition(".")[2], {}).items():
                error = 2e-3 + sampling_error * (name != "gradient_norm")
                close = pytest.approx(
                    wanted, **({"abs": error} if name in ("zeros", "lost") else {"rel": error, "abs": 0})
                )
                series = getattr(parameter, name)
                assert (series[at] if series else None) == close, (parameter.name, name, step)
    totals = [
        torch.tensor([row["gradient_norm"] for row in direct[step].values()], dtype=torch.double).norm()
        for step in health.steps
    ]
    assert health.gradient_norm == pytest.approx(list(map(float, totals)), rel=2e-3, abs=0)
