"""What the nodes of autograd's graph compute and read, by name: `Sqrt` stands for `SqrtBackward0`."""

import re
from functools import cache

from gradsan.torchfacts.operators import name_set

# The Functions behind a reentrant checkpoint, a module's full backward hook, and a region under `torch.compile`.
CHECKPOINT, MODULE_HOOK, COMPILED = "CheckpointFunction", "BackwardHookFunction", "CompiledFunction"
# For the summary of a run that has compiled code.
INSIDE_COMPILED = "the values inside compiled regions"

VIEWS = {MODULE_HOOK} | name_set("""
    View T Transpose Permute Select Slice Expand Squeeze Unsqueeze AsStrided Alias Unbind Split SplitWithSizes Diagonal
    Unfold ReshapeAlias ViewAsReal ViewAsComplex Conj NegView
""")
# These give a NaN or Inf only if they are handed one, or overflow.
STAYS_FINITE = VIEWS | name_set("""
    Add Sub Rsub Neg Mul Sum Mean Mm Bmm Addmm Mv Dot Linear Convolution Embedding Relu LeakyRelu Threshold Tanh
    Sigmoid Gelu Silu Softplus Elu Hardtanh Cat Stack Clone ToCopy UnsafeView UnsafeSplit CopySlices Copy Index
    IndexPut IndexSelect Gather Where MaskedFill Clamp ClampMin Abs Sin Cos Repeat NativeDropout NllLoss
    MaxPool2DWithIndices AvgPool2D AdaptiveAvgPool2D NativeBatchNorm CudnnBatchNorm NativeLayerNorm NativeGroupNorm
    ConstantPadNd MkldnnRnnLayer CudnnRnn
""")
# Their derivatives have a pole that ordinary data can hit.
SINGULAR = ("Sqrt", "Acos", "Asin", "Log", "Log2", "Log10", "Log1P", "Rsqrt", "Atan2", "Acosh", "Atanh", "Reciprocal")
# The makers of a NaN or Inf in a gradient, most likely first. The first few do it while their own value is finite.
LIKELY_NONFINITE = ("Sqrt", "Acos", "Asin", "Pow", "Std", *SINGULAR, "Div", "Exp", "Softmax", "LogSoftmax", "Logsumexp")

# For each saved tensor that only some gradients read: the edges that do.
_FIRST, _SECOND, _NONE = (0,), (1,), ()
_NORMS = ("NativeLayerNorm", "NativeGroupNorm", "NativeBatchNorm", "CudnnBatchNorm")
READ_BY: dict[str, dict[str, tuple[int, ...]]] = {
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
    **{name: {"weight": _FIRST, "bias": _NONE} for name in _NORMS},
}
# These save their input only for its shape.
SHAPE_ONLY = re.compile(
    r"(Adaptive|Fractional)?(Max|Avg)Pool\dD(WithIndices)?|NllLoss(2D)?|Re(flec|plica)tionPad\dD|Gather|Take"
    r"|MaskedSelect|MaxUnpool\dD|FftR2C|ToDense|ToSparse|Cummax|Cummin|TriangularSolve"
)


@cache
def bare_name(name: str) -> str:
    return re.sub(r"Backwards?\d*$", "", name.rpartition("::")[2])
