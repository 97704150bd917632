"""Says at which values an operation, or its derivative, is not finite. Expects `private.unobserved`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from gradsan.history.evidence import BadValues
from gradsan.probe import private
from gradsan.probe.graph.nodes import name_of
from gradsan.probe.read.summaries import fetch, nonfinite_among
from gradsan.probe.state.tensors import is_readable

# For operations that save an input but not their result: the input, and where the result is not finite.
_UNDEFINED: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    **dict.fromkeys(("Log", "Log2", "Log10"), ("self", lambda x: x <= 0)),
    **dict.fromkeys(("Acos", "Asin"), ("self", lambda x: x.abs() > 1)),
    "Log1P": ("self", lambda x: x <= -1),
    "Atanh": ("self", lambda x: x.abs() >= 1),
    "Acosh": ("self", lambda x: x < 1),
    "Div": ("other", lambda x: x == 0),
}
# For those that save their result: the input behind a result of 0, NaN and Inf.
_INPUT_BEHIND = {
    "Sqrt": ("0", "a negative number", "Inf"),
    "Rsqrt": ("Inf", "a negative number", "0"),
    "Reciprocal": ("Inf", "NaN", "0"),
    "Exp": ("", "NaN", "a number so large that it overflows"),
    "Softmax": ("", "a row that is all -Inf, or holds NaN or Inf", ""),
    "LogSoftmax": ("", "a row that is all -Inf, or holds NaN or Inf", "-Inf"),
    "Logsumexp": ("", "NaN", "a row that is all -Inf"),
    "Std": ("values that are all equal", "a single value", ""),
}


def _saved(node: Any) -> dict[str, Tensor]:
    usable = ((name, t) for name, t in private.saved_tensors(node) if is_readable(t) and t.is_floating_point())
    return {name: tensor.detach() for name, tensor in usable if tensor.numel()}


def _number(value: float) -> str:
    return f"{value + 0.0:.4g}".replace("nan", "NaN").replace("inf", "Inf")


def _at(tensor: Tensor, mask: Tensor) -> BadValues | None:
    count, first = fetch([mask.sum(), tensor.take(mask.byte().argmax())])
    return BadValues(_number(first), count, mask.numel()) if count else None


def _from_result(name: str, values: BadValues | None) -> BadValues | None:
    inputs = dict(zip(("0", "NaN", "Inf"), _INPUT_BEHIND.get(name, ()), strict=False))
    words = inputs.get(values.value.removeprefix("-")) if values else None
    return replace(values, value=words) if values and words else None


def undefined_in_forward(node: Any) -> tuple[bool, BadValues | None]:
    """Whether the node's forward turned finite inputs into NaN or Inf, as far as its saved tensors show."""
    name, saved = name_of(node), _saved(node)
    if name == "Var" and (tensor := saved.get("self")) is not None:
        dims = private.saved_option(node, "dim") or range(tensor.dim())
        # A negative dimension is saved as an unsigned number.
        count = math.prod(tensor.shape[dim if dim < tensor.dim() else dim - 2**64] for dim in dims)
        is_single = count == 1 and private.saved_option(node, "correction") != 0
        return is_single, BadValues("a single value", tensor.numel(), tensor.numel()) if is_single else None
    if name in _UNDEFINED and (tensor := saved.get(_UNDEFINED[name][0])) is not None:
        values = _at(tensor, _UNDEFINED[name][1](tensor))
        return values is not None, values
    exponent = private.saved_option(node, "exponent") if node.name() == "PowBackward0" else None
    if isinstance(exponent, int | float) and (base := saved.get("self")) is not None:
        values = _at(base, base.isfinite() & ~base.pow(exponent).isfinite())
        return values is not None, values
    result = saved.pop("result", None)
    if result is None or name not in _INPUT_BEHIND or nonfinite_among(saved.values()):
        return False, None
    # A masked class has a log-probability of -Inf by design.
    values = _at(result, result.isnan() if name == "LogSoftmax" else ~result.isfinite())
    return values is not None, _from_result(name, values)


def nan_inputs(node: Any) -> BadValues | None:
    """The NaN among the inputs that a node has saved."""
    inputs = (tensor for slot, tensor in _saved(node).items() if not slot.startswith("result"))
    return next(filter(None, (_at(tensor, tensor.isnan()) for tensor in inputs)), None)


def has_nan(gradient: Tensor) -> bool:
    return any(fetch([gradient.isnan().any()]))


def singular_inputs(node: Any, gradient: Tensor) -> BadValues | None:
    """The saved values at the elements where the node's gradient is not finite."""
    name, saved, bad = name_of(node), _saved(node), ~gradient.isfinite()
    for slot, tensor in saved.items():
        if not slot.startswith("result") and (values := _at(tensor, ~tensor.isfinite())):
            return values
    if name == "Div" and "other" in saved:
        return _at(saved["other"], saved["other"] == 0)
    for slot in ("self", "result"):
        if slot in saved and saved[slot].shape == bad.shape and name not in {"Mul", "Std"}:
            values = _at(saved[slot], bad)
            return values if slot == "self" else _from_result(name, values)
    if "result" in saved:
        return _from_result(name, _at(saved["result"], (saved["result"] == 0) | ~saved["result"].isfinite()))
    return None
