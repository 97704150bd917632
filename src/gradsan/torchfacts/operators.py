"""What PyTorch's functions mean for data flow, by name."""

from dataclasses import dataclass
from enum import Enum, auto


class Role(Enum):
    COMPUTE = auto()
    # Reads no values: `size`, `dtype`, printing.
    IGNORE = auto()
    # Takes only the shape of its tensor arguments: `zeros_like`.
    CREATE = auto()
    # Takes only the shape or type of all but its first argument: `view_as`, `to`.
    CONVERT = auto()
    # Hands the values to Python or NumPy.
    ESCAPE = auto()
    WRITE = auto()
    # Reads or sets how a tensor takes part in autograd: `.grad`, `requires_grad`, hooks, grad mode.
    PROPERTY = auto()


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """A kind of call."""

    name: str
    role: Role = Role.COMPUTE
    # Its result can share memory with its first argument.
    aliases: bool = False
    # Its derivative is zero everywhere.
    flat: bool = False


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Made a tensor that was first seen as an argument. The stack is that of its first use.
UNSEEN = Op("unseen")
AUTOGRAD_GRAD = Op("autograd.grad")

_IGNORED = name_set("""
    size dim ndimension numel nelement stride storage_offset element_size data_ptr untyped_storage storage get_device
    is_contiguous is_floating_point is_complex is_conj is_neg is_inference is_pinned is_shared is_signed is_same_size
    is_coalesced has_names sparse_dim dense_dim dim_order __len__ __hash__ __repr__ __format__ __dir__ __bool__
    __contains__ __reduce_ex__ __setstate__ __dlpack_device__ equal allclose register_post_accumulate_grad_hook
    share_memory_ record_stream rename_ backward grad result_type
""")
VIEW_PROPERTIES = name_set("data T mT H mH real imag")
ALIASES = VIEW_PROPERTIES | name_set("""
    detach view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to
    t transpose permute movedim moveaxis swapaxes swapdims adjoint select narrow diagonal unfold as_strided
    __getitem__ chunk split split_with_sizes tensor_split hsplit vsplit dsplit unbind view_as_real view_as_complex conj
""")
DETACHING = name_set("detach detach_ data set.data")
FLAT = name_set("round sign sgn floor ceil trunc fix round_ sign_ floor_ ceil_ trunc_ fix_ floor_divide __floordiv__")
ADDING = name_set("add add_ __iadd__ __radd__")
SUBTRACTING = name_set("sub sub_ __isub__ rsub __rsub__")
SCALING = name_set("mul mul_ __imul__ div div_ __itruediv__")
COMPARISONS = name_set("gt ge lt le eq ne __eq__ __ne__ isnan isfinite isinf")
# These can make a NaN or Inf from ordinary data, most likely first.
MAKING_NONFINITE = (
    *("std", "var", "std_mean", "var_mean", "div", "div_", "__itruediv__", "__rdiv__", "true_divide", "log", "log_"),
    *("log2", "log10", "log1p", "sqrt", "sqrt_", "rsqrt", "reciprocal", "acos", "asin", "atanh", "softmax"),
    *("log_softmax", "exp", "mean"),
)
# The writes by which an update is added to a weight.
STEPPING = name_set("add_ sub_ __iadd__ __isub__ addcdiv_ addcmul_")
CLAMPING = name_set("clamp clip clamp_min clamp_max")
CLAMPING_IN_PLACE = frozenset(f"{name}_" for name in CLAMPING)
# These keep the values, in a new tensor if the dtype, the device or the layout calls for one.
CONVERSIONS = name_set("to cuda cpu float double half bfloat16 type type_as contiguous")
CRITERIA = name_set("""
    cross_entropy nll_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits mse_loss l1_loss smooth_l1_loss
    huber_loss ctc_loss poisson_nll_loss gaussian_nll_loss triplet_margin_loss margin_ranking_loss cosine_embedding_loss
    multilabel_soft_margin_loss
""")
# What passes a loss on as a term of a weighted sum.
LINEAR = ADDING | SUBTRACTING | SCALING | CONVERSIONS | ALIASES | name_set("neg mean sum stack cat clone")
# Each element of their arguments is still one element of the result, perhaps scaled.
KEEPING_ELEMENTS = (LINEAR - {"mean", "sum"}) | name_set("""
    copy_ __setitem__ concat concatenate flatten_dense_tensors true_divide __truediv__ __rmul__
""")
HOOKING = name_set("register_hook retain_grad")
AUTOGRAD_PROPERTIES = name_set("get.grad set.grad delete.grad set.data set.requires_grad")
IN_PLACE_OPERATORS = name_set("""
    __setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__
    __ixor__ __ilshift__ __irshift__
""")
# For the calls whose role cannot be told from the form of their names.
ROLES = {
    **dict.fromkeys(_IGNORED, Role.IGNORE),
    **dict.fromkeys(HOOKING | name_set("requires_grad_ detach_"), Role.PROPERTY),
    **dict.fromkeys(name_set("item tolist numpy __array__ __float__ __int__ __index__ __complex__"), Role.ESCAPE),
    **dict.fromkeys(name_set("new new_zeros new_ones new_empty new_full new_empty_strided"), Role.CREATE),
    **dict.fromkeys(name_set("to type_as view_as reshape_as expand_as"), Role.CONVERT),
    **dict.fromkeys(IN_PLACE_OPERATORS, Role.WRITE),
}
# The keywords that can turn a call into a write.
WRITING_KEYWORDS = name_set("out inplace max_norm")
# The modules of `torch.nn` that write because of an option given when they were built.
WRITING_MODULES = name_set("""
    ReLU ReLU6 LeakyReLU RReLU ELU CELU SELU SiLU Mish Hardtanh Hardswish Hardsigmoid Threshold Dropout Dropout1d
    Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout Embedding EmbeddingBag
""")
# Each collective, and the position and name of the argument that it fills.
COLLECTIVES = {
    **dict.fromkeys(("all_reduce", "broadcast", "reduce", "scatter", "recv", "irecv"), (0, "tensor")),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "all_to_all_single"), (0, "output")),
    "all_reduce_coalesced": (0, "tensors"),
    "all_gather": (0, "tensor_list"),
    "all_gather_into_tensor": (0, "output_tensor"),
}
