"""What PyTorch's error messages say. Their wording changes between releases, so it is known here and nowhere else."""

import re
from enum import Enum, unique


@unique
class ErrorKind(Enum):
    """One thing that a message can say, as a regular expression. Its groups are the details that PyTorch gives."""

    SAVED_TENSOR_MODIFIED = r"modified by an inplace operation"
    SAVED_VERSIONS = r"is at version (\d+); expected version (\d+)"
    SAVED_SHAPE = r"\[\w+\.\w+(?:\.\w+)? (\[[\d, ]*\])\]"
    GRAPH_FREED = r"through the graph a second time"

    LEAF_WRITTEN = r"leaf Variable that requires grad|leaf variable has been moved"
    VIEW_OF_LEAF_WRITTEN = r"view of a leaf"
    VIEW_RESTRICTED = r"is a view and|A view was created in"
    VIEW_BASE_WRITTEN = r"has been modified inplace"
    VIEW_FROM_HOOK = r"BackwardHookFunction"
    VIEW_FROM_FUNCTION = r"custom Function"
    VIEW_FROM_NO_GRAD = r"no_grad"
    VIEW_FROM_INFERENCE_MODE = r"inference mode"

    NO_GRAPH = r"does not require grad|doesn't require gradient|requires_grad=False"
    INPUT_WITHOUT_GRAD = r"differentiated Tensors"
    INPUT_UNUSED = r"not have been used in the graph"

    NON_LEAF_OPTIMIZED = r"optimize a non-leaf"
    NON_LEAF_COPIED = r"support the deepcopy protocol"
    NON_LEAF_FLAGGED = r"flags of leaf variables"
    NON_LEAF_SENT = r"serialize non-leaf"
    # PyTorch only warns. The program fails later, on the None.
    NON_LEAF_GRAD_READ = r"\.grad attribute of a Tensor that is not a leaf"
    NONE_USED = r"NoneType"

    INFERENCE_TENSOR = r"[Ii]nference tensor"
    INFERENCE_SAVED = r"cannot be saved for backward"
    INFERENCE_FLAGGED = r"requires_grad=True on inference"

    FUNCTION_RETURNED = r"[Ff]unction (\w+)Backward returned"
    FUNCTION_RETURNED_NO_TENSOR = r"^expected (?:Variable|Tensor)"
    GRADIENT_COUNT = r"expected (\d+), got (\d+)"
    GRADIENT_SHAPE = r"at index (\d+) - got (\[.*?\]) but expected shape compatible with (\[.*?\])"
    FUNCTION_SAVED_WRONGLY = r"save_for_backward"
    ARGUMENT_POSITION = r"(?:position|argument) (\d+)"
    FUNCTION_MARKED_DIRTY = r"mark_dirty|marked (?:as )?dirty"
    REFUSED_IN_PLACE = r"in-place operation"
    FUNCTION_WITHOUT_FORWARD = r"non-static forward|implement the forward"
    FUNCTION_WITHOUT_BACKWARD = r"implement either the backward"
    DIFFERENTIATED_TWICE = r"once_differentiable"

    CHECKPOINT = r"torch\.utils\.checkpoint|[Cc]heckpoint(?:ing)?\(?\)? is (?:not|incompatible)"
    CHECKPOINT_WITHOUT_OUTPUT = r"none of output has requires_grad"
    TWO_SHAPES = r"(?s)torch\.Size\((\[.*?\])\).*?torch\.Size\((\[.*?\])\)"

    DONATED_BUFFERS = r"non-empty donated buffers"
    COMPILED_TWICE = r"does not currently support double backward"

    DDP_UNFINISHED = r"Expected to have finished reduction"
    DDP_UNUSED_INDICES = r"did not receive grad for rank \d+: ([\d ]+)"
    DDP_READY_TWICE = r"mark a variable ready only once"
    DDP_PARAMETER_INDEX = r"Parameter at index (\d+)"

    NON_SCALAR_LOSS = r"grad can be implicitly created only for scalar"
    UNFIT_START = r"grad can be implicitly created only for real|Mismatch in shape: grad_output"
    DTYPES_DIFFER = (
        r"Found dtype (\w+) but expected (\w+)|expected scalar type (\w+) but found (\w+)"
        r"|have the same dtype, but got:? (?:c10::)?(\w+) (?:and|!=) (?:c10::)?(\w+)"
    )
    NEEDS_DETACH = r"on Tensor that requires grad"
    NO_DERIVATIVE = r"derivative for .* is not|support automatic differentiation|not differentiable"
    DTYPE_WITHOUT_GRAD = r"dtype can require grad"

    SCALER_CALLED_TWICE = r"has already been called (?:on this optimizer )?since the last update|called after step\(\)"
    SCALER_GIVEN_HALF = r"Attempting to unscale FP16 gradients"
    SCALER_WITHOUT_GRADIENTS = r"No inf checks were recorded for this optimizer"
    SCALER_WITHOUT_STEP = r"No inf checks were recorded prior to update"
    SCALER_WITHOUT_SCALE = r"Attempted \w+ but _scale is None"
    SCALER_GIVEN_CLOSURE = r"Closure use is not currently supported if GradScaler"
    RECURRENT_IN_EVAL = r"RNN backward can only be called in training mode"
    NO_PARAMETERS = r"optimizer got an empty parameter list"

    # Failures of memory, a device or another rank surface in backward. Matched on the type's name, then the message.
    OUTSIDE_AUTOGRAD = r"^OutOfMemoryError|^Dist\w*Error|^AcceleratorError|gloo/|NCCL|by peer"
    # A checkpoint raises this to end its recomputation early, and catches it.
    SIGNAL = r"^_StopRecomputationError"
    # Such an error was explained in the process where it happened.
    FROM_OTHER_PROCESS = r"Traceback \(most recent call last\)"

    def search(self, message: str) -> re.Match[str] | None:
        return re.search(self.value, message)


# Raised in forward, these have nothing to do with autograd.
ONLY_IN_BACKWARD = frozenset({ErrorKind.DTYPES_DIFFER})
# What the messages call the dtypes.
DTYPE_NAMES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"float": "float32", "double": "float64", "long": "int64", "ComplexFloat": "complex64"},
}


def kinds_in(message: str) -> dict[ErrorKind, tuple[str, ...]]:
    """Everything that a message says, each with its details."""
    return {kind: match.groups() for kind in ErrorKind if (match := kind.search(message))}
