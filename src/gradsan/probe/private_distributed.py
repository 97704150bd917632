"""The private APIs of `torch.distributed` that gradsan relies on."""

import sys
from typing import Any

from gradsan.probe import private

# Modules, and what is patched in them.
GROUPS, GROUP_CHANGE = "torch.distributed.distributed_c10d", "_update_default_pg"
SHARDED_PARAMETERS, SHARDING = "torch.distributed.fsdp._fully_shard._fsdp_param", "_init_sharded_param"
SHARDED_MODULES = "torch.distributed.fsdp._fully_shard._fully_shard"
# The methods of a process group that move a tensor's values. The first argument of each holds what it writes or sends.
EXCHANGES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "allgather", "_allgather_base", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "alltoall", "alltoall_base", "all_to_all_single", "send", "recv"),
)


def groups_module() -> Any:
    """None if this PyTorch was built without `torch.distributed`."""
    return sys.modules.get(GROUPS)


def has_peers() -> bool:
    """Whether this process is one of several ranks."""
    module = groups_module()
    return module is not None and module.is_initialized() and module.get_world_size() > 1


def meeting_point() -> str:
    """How the default group was told to find its ranks."""
    return str(getattr(groups_module(), "_default_pg_init_method", None) or "")


def members() -> dict[Any, Any]:
    """Each process group that this rank is in, and its global ranks."""
    return dict(private.require(groups_module(), "_world").pg_group_ranks)


def collectives_of(group: Any) -> int:
    """How many the group has started. 0 for a backend that does not count."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def layout_of(tensor: Any) -> tuple[Any, Any] | None:
    """The mesh and the placements of a DTensor."""
    spec = getattr(tensor, "_spec", None) if private.local_part(tensor) is not tensor else None
    return None if spec is None else (spec.mesh, spec.placements)


def gathered_parameter(sharding: Any) -> Any:
    """What stands in for one of FSDP's sharded parameters in forward and backward."""
    return getattr(sharding, "_unsharded_param", None)
