"""Makes a node of a compiled graph look like the call that a function mode sees in eager code."""

import inspect
import operator
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from gradsan.history.values import COMPILED_DATA
from gradsan.probe import private_compiler
from gradsan.probe.record.ops import classify
from gradsan.torchfacts.operators import VIEW_PROPERTIES, Op, Role

# The methods behind Python's operators, where they have another name.
_OPERATORS = {
    **{"getitem": "__getitem__", "setitem": "__setitem__", "truediv": "div", "floordiv": "__floordiv__"},
    **{"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "ipow": "pow_", "imod": "remainder_"},
    **{"ifloordiv": "floor_divide_", "iand": "__iand__", "ior": "__ior__", "ixor": "__ixor__", "mod": "remainder"},
    **{"and_": "__and__", "or_": "__or__", "not_": "logical_not", "is_": "eq", "imatmul": "matmul"},
}
# Those for a number on the left.
_REFLECTED = {"sub": "__rsub__", "truediv": "__rdiv__", "pow": "__rpow__", "add": "add", "mul": "mul"}


def as_call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Op, tuple[Any, ...], dict[str, Any]]:
    """`target` is a function, or the name of a method."""
    name = target if isinstance(target, str) else getattr(target, "__name__", "call")
    if target is getattr or name == private_compiler.GET_DATA:
        name = args[1] if target is getattr else COMPILED_DATA.name
        return COMPILED_DATA if name == COMPILED_DATA.name else Op(name, aliases=name in VIEW_PROPERTIES), args[:1], {}
    if getattr(target, "__module__", "") == operator.add.__module__:
        if name in _REFLECTED and not isinstance(args[0], torch.Tensor):
            return Op(_REFLECTED[name]), args[::-1], {}
        return _named(_OPERATORS.get(name, name)), args, kwargs
    if isinstance(target, str):
        return _named(name), args, kwargs
    if isinstance(target, FunctionType) and target.__module__ == torch.nn.functional.__name__:
        args, kwargs = _with_keywords(target, args, kwargs)
    op = classify(target)
    return (Op(op.name) if op.role is Role.ESCAPE else op), args, kwargs


def _named(name: str) -> Op:
    return classify(SimpleNamespace(__name__=name))


def _with_keywords(function: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """These functions hand a mode each argument that has a default by its name."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
        return args, kwargs
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    required = tuple(bound.arguments.pop(each.name) for each in parameters if each.default is each.empty)
    return required, dict(bound.arguments)
