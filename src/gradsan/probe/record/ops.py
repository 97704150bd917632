"""Sorts PyTorch's functions by what they mean for data flow."""

from typing import Any

from gradsan.history.values import Op, Role
from gradsan.probe import private


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IGNORED = name_set("""
    size dim ndimension numel nelement stride storage_offset element_size data_ptr untyped_storage storage get_device
    is_contiguous is_floating_point is_complex is_conj is_neg is_inference is_pinned is_shared is_signed is_same_size
    is_coalesced has_names sparse_dim dense_dim dim_order _is_view _is_zerotensor _typed_storage __len__ __hash__
    __repr__ __format__ __dir__ __bool__ __contains__ __reduce_ex__ __setstate__ __dlpack_device__ equal allclose
    register_post_accumulate_grad_hook share_memory_ record_stream _coalesced_ rename_
    backward grad result_type _has_compatible_shallow_copy_type _record_function_enter_new _record_function_exit
""")
_CREATORS = name_set("new new_zeros new_ones new_empty new_full new_empty_strided")
_CONVERTERS = name_set("to type_as view_as reshape_as expand_as")
_ESCAPES = name_set("item tolist numpy __array__ __float__ __int__ __index__ __complex__")
_VIEW_PROPERTIES = name_set("data T mT H mH real imag")
_ALIASES = _VIEW_PROPERTIES | name_set("""
    detach view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to
    t transpose permute movedim moveaxis swapaxes swapdims adjoint select narrow diagonal unfold as_strided
    __getitem__ chunk split split_with_sizes tensor_split hsplit vsplit dsplit unbind view_as_real view_as_complex conj
""")
_FLAT = name_set("round sign sgn floor ceil trunc fix round_ sign_ floor_ ceil_ trunc_ fix_ floor_divide __floordiv__")
IN_PLACE_OPERATORS = name_set("""
    __setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__
    __ixor__ __ilshift__ __irshift__
""")
# Each collective, and the position and name of the argument that it fills.
COLLECTIVES = {
    "all_reduce": (0, "tensor"),
    "all_reduce_coalesced": (0, "tensors"),
    "broadcast": (0, "tensor"),
    "reduce": (0, "tensor"),
    "all_gather": (0, "tensor_list"),
    "all_gather_into_tensor": (0, "output_tensor"),
    "reduce_scatter": (0, "output"),
    "reduce_scatter_tensor": (0, "output"),
    "all_to_all_single": (0, "output"),
    "scatter": (0, "tensor"),
    "recv": (0, "tensor"),
    "irecv": (0, "tensor"),
}
HOOKING = name_set("register_hook retain_grad")
_SPECIAL = HOOKING | name_set("requires_grad_ detach_ _set_grad_enabled")
_SPECIAL_PROPERTIES = name_set("get.grad set.grad delete.grad set.data set.requires_grad")
# The keywords that can turn a call into a write.
WRITING_KEYWORDS = name_set("out inplace max_norm")


def classify(function: Any) -> Op:
    name = str(getattr(function, "__name__", "call"))
    if name in {"__get__", "__set__", "__delete__"}:
        return _classify_property(name.strip("_"), function.__self__)
    name = name.partition(".")[0]
    if is_collective(function):
        return Op(f"dist.{name}", Role.WRITE)
    return Op(name, _role(name, function), aliases=name in _ALIASES, flat=name in _FLAT)


def is_collective(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return module.startswith("torch.distributed") and getattr(function, "__name__", "") in COLLECTIVES


def _classify_property(access: str, descriptor: Any) -> Op:
    name = getattr(descriptor, "__name__", "")
    if f"{access}.{name}" in _SPECIAL_PROPERTIES:
        return Op(f"{access}.{name}", Role.SPECIAL)
    if access == "get" and name in _VIEW_PROPERTIES:
        return Op(name, aliases=True)
    return Op(name, Role.IGNORE)


def _role(name: str, function: Any) -> Role:
    for names, role in (
        (_IGNORED, Role.IGNORE),
        (_SPECIAL, Role.SPECIAL),
        (_ESCAPES, Role.ESCAPE),
        (_CREATORS, Role.CREATE),
        (_CONVERTERS, Role.CONVERT),
        (IN_PLACE_OPERATORS, Role.WRITE),
    ):
        if name in names:
            return role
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
