"""Facts about PyTorch's derivative formulas, by the name of their node."""

import re
from functools import cache
from itertools import islice
from typing import Any

from gradsan.probe import private
from gradsan.probe.graph.walk import Walk
from gradsan.probe.record.ops import name_set

_VIEWS = name_set("""
    View T Transpose Permute Select Slice Expand Squeeze Unsqueeze AsStrided Alias Unbind Split SplitWithSizes Diagonal
    Unfold ReshapeAlias ViewAsReal ViewAsComplex Conj NegView BackwardHookFunction
""")
# These give a NaN or Inf only if they are handed one, or overflow.
_TAME = _VIEWS | name_set("""
    Add Sub Rsub Neg Mul Sum Mean Mm Bmm Addmm Mv Dot Linear Convolution Embedding Relu LeakyRelu Threshold Tanh
    Sigmoid Gelu Silu Softplus Elu Hardtanh Cat Stack Clone ToCopy UnsafeView UnsafeSplit CopySlices Copy Index
    IndexPut IndexSelect Gather Where MaskedFill Clamp ClampMin Abs Sin Cos Repeat NativeDropout NllLoss
    MaxPool2DWithIndices AvgPool2D AdaptiveAvgPool2D NativeBatchNorm CudnnBatchNorm NativeLayerNorm NativeGroupNorm
    ConstantPadNd MkldnnRnnLayer CudnnRnn
""")
# The likeliest makers of a NaN or Inf, most likely first.
SINGULAR = ("Sqrt", "Acos", "Asin", "Log", "Log2", "Log10", "Log1P", "Rsqrt", "Atan2", "Acosh", "Atanh", "Reciprocal")
SINGULAR_TOO = ("Pow", "Div", "Std", "Exp", "Softmax", "LogSoftmax", "Logsumexp")

# For each saved tensor that only some gradients read: the edges that do.
_FIRST, _SECOND, _NONE = (0,), (1,), ()
_NORMS = {"weight": _FIRST, "bias": _NONE}
_READ_BY: dict[str, dict[str, tuple[int, ...]]] = {
    "Mul": {"self": _SECOND, "other": _FIRST},
    "Div": {"self": _SECOND},
    "Mm": {"self": _SECOND, "mat2": _FIRST},
    "Bmm": {"self": _SECOND, "mat2": _FIRST},
    "Mv": {"self": _SECOND, "vec": _FIRST},
    "Dot": {"self": _SECOND, "tensor": _FIRST},
    "Addmm": {"mat1": (2,), "mat2": _SECOND},
    "Convolution": {"input": _SECOND, "weight": _FIRST},
    "Complex": {"real": _NONE, "imag": _NONE},
    **{name: {"source": _NONE} for name in ("IndexAdd", "IndexCopy", "Put")},
    "NativeLayerNorm": _NORMS,
    "NativeGroupNorm": _NORMS,
    "NativeBatchNorm": _NORMS,
    "CudnnBatchNorm": _NORMS,
}
# These save their input only for its shape.
_SHAPE_ONLY = re.compile(
    r"(Adaptive|Fractional)?(Max|Avg)Pool\dD(WithIndices)?|NllLoss(2D)?|Re(flec|plica)tionPad\dD|Gather|Take"
    r"|MaskedSelect|MaxUnpool\dD|FftR2C|ToDense|ToSparse|Cummax|Cummin|TriangularSolve"
)


@cache
def _bare(name: str) -> str:
    return re.sub(r"Backwards?\d*$", "", name.rpartition("::")[2])


def name_of(node: Any) -> str:
    """`Sqrt` for `SqrtBackward0`."""
    return _bare(type(node).__name__ if type(node).__name__ != "CppFunction" else node.name())


def is_view(node: Any) -> bool:
    return name_of(node) in _VIEWS


def is_tame(node: Any) -> bool:
    name = _bare(type(node).__name__)
    if name == "Pow":
        exponent = private.saved_option(node, "exponent") if type(node).__name__ == "PowBackward0" else None
        return exponent in (1, 2, 3, 4)
    return name in _TAME


def is_singular(node: Any) -> bool:
    """Whether a node's derivative has a pole that ordinary data can hit."""
    name = name_of(node)
    if name == "Div":
        return bool(node.next_functions[1:] and node.next_functions[1][0])
    return name in SINGULAR or name == "Std" or (name == "Pow" and not is_tame(node))


def edges_reading(node: Any, saved: str, outgoing: Any) -> list[int]:
    """Which of the gradients that a node has just computed depend on one of its saved tensors."""
    name = name_of(node)
    is_training = private.saved_option(node, "training") is not False
    if (saved.startswith("running_") and is_training) or saved in {"reserve", "workspace"}:
        return []
    if saved == "self" and _SHAPE_ONLY.fullmatch(name):
        return []
    edges = _READ_BY.get(name, {}).get(saved, range(len(outgoing)))
    return [edge for edge in edges if edge < len(outgoing) and outgoing[edge] is not None]


def risky_nodes(walk: Walk) -> list[Any]:
    """For a finite loss. That vouches for the criterion at the root, whose inputs all count towards it."""
    kinds = {kind for kind in set(walk.kinds) if _bare(kind.__name__) not in _TAME}
    nodes = [node for node in walk.nodes if type(node) in kinds and not is_tame(node)] if kinds else []
    root, *below = list(islice(walk.nodes, 2)) or [None]
    vouched = [root, *below] if root is not None and name_of(root) == "NllLoss" else [root]
    return [node for node in nodes if node not in vouched or name_of(node) not in {"LogSoftmax", "MseLoss"}]
