"""Sorts PyTorch's functions by what they mean for data flow."""

from typing import Any

from gradsan.probe import private
from gradsan.torchfacts import operators
from gradsan.torchfacts.operators import COLLECTIVES, Op, Role

_ROLES = operators.ROLES | dict.fromkeys(private.IGNORED_CALLS, Role.IGNORE) | {private.SET_GRAD_MODE: Role.PROPERTY}


def classify(function: Any) -> Op:
    name = str(getattr(function, "__name__", "call"))
    if name in {"__get__", "__set__", "__delete__"}:
        return _classify_property(name.strip("_"), function.__self__)
    name = name.partition(".")[0]
    if is_collective(function):
        return Op(f"dist.{name}", Role.WRITE)
    return Op(name, _role(name, function), aliases=name in operators.ALIASES, flat=name in operators.FLAT)


def is_collective(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return module.startswith("torch.distributed") and getattr(function, "__name__", "") in COLLECTIVES


def _classify_property(access: str, descriptor: Any) -> Op:
    name = getattr(descriptor, "__name__", "")
    if f"{access}.{name}" in operators.AUTOGRAD_PROPERTIES:
        return Op(f"{access}.{name}", Role.PROPERTY)
    if access == "get" and name in operators.VIEW_PROPERTIES:
        return Op(name, aliases=True)
    return Op(name, Role.IGNORE)


def _role(name: str, function: Any) -> Role:
    if name in _ROLES:
        return _ROLES[name]
    if (name.endswith("_") and not name.endswith("__")) or private.mutated_arguments(function):
        return Role.WRITE
    return Role.CREATE if name.endswith("_like") else Role.COMPUTE


def written_arguments(op: Op, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call writes to: tensors, or lists of them."""
    if kwargs.get("out") is not None:
        return [kwargs["out"]]
    if op.role is not Role.WRITE:
        if kwargs.get("max_norm") is not None and op.name.startswith("embedding"):
            return list(args[1:2])
        return list(args[:1]) if kwargs.get("inplace") else []
    if op.name.startswith("dist."):
        slots = [COLLECTIVES[op.name.removeprefix("dist.")]]
    else:
        slots = private.mutated_arguments(function) or [(0, "tensor" if "tensor" in kwargs else "input")]
    return [args[position] if position < len(args) else kwargs.get(name) for position, name in slots]
