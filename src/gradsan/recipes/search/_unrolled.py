"""Second-order DARTS: the gradient of the validation loss one weight step ahead."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import _randomness
from ._networks import SearchNetwork, split_parameters

Batch = tuple[Tensor, Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]


def unrolled_gradient(
    network: SearchNetwork, optimizer: torch.optim.SGD, loss: Loss, train: Batch, valid: Batch, radius: float = 0.01
) -> tuple[Tensor, list[Tensor]]:
    """L_valid(w') and its gradient for the two tables, where w' is the optimizer's next step, unclipped.

    The mixed second derivative is a central difference at distance `radius` from w. Every pass runs on copies: moving
    the real weights there and back would round them, and would count each batch in the running statistics.
    """
    weights, tables = split_parameters(network)
    group = optimizer.param_groups[0]
    rate = group["lr"]
    device = tables[0].device
    buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}

    def evaluate(at: dict[str, Tensor], batch: Batch, inputs: list[Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        value = loss(torch.func.functional_call(network, (at, buffers), (batch[0],)), batch[1])
        return value.detach(), torch.autograd.grad(value, inputs, materialize_grads=True)

    before_train = _randomness.capture(device)
    _, gradients = evaluate(weights, train, list(weights.values()))
    ahead = {}
    with torch.no_grad():
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            step = gradient + group["weight_decay"] * weight
            velocity = optimizer.state.get(weight, {}).get("momentum_buffer")
            if velocity is not None:
                step += group["momentum"] * velocity
            ahead[name] = (weight - rate * step).requires_grad_()

    value, gradients = evaluate(ahead, valid, [*tables, *ahead.values()])
    direct, direction = gradients[: len(tables)], gradients[len(tables) :]
    length = torch.nn.utils.get_total_norm(direction).item()
    if length == 0:
        return value, list(direct)

    eps = radius / length
    after_valid = _randomness.capture(device)
    sides = []
    for shift in (eps, -eps):
        with torch.no_grad():
            moved = {name: w + shift * v for (name, w), v in zip(weights.items(), direction, strict=True)}
        # With fresh dropout masks on each side, the difference would be noise divided by eps.
        _randomness.restore(before_train, device)
        sides.append(evaluate(moved, train, tables)[1])
    _randomness.restore(after_valid, device)
    return value, [g - rate * (plus - minus) / (2 * eps) for g, plus, minus in zip(direct, *sides, strict=True)]
