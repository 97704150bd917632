"""The private APIs of `torch.distributed` that gradsan relies on."""

import os
import re
import sys
from typing import Any

from gradsan.findings.ranges import pack
from gradsan.history.ranks import Joined
from gradsan.probe import private

# Modules, and what is patched in them.
GROUPS, GROUP_CHANGE = "torch.distributed.distributed_c10d", "_update_default_pg"
SHARDED_PARAMETERS, SHARDING = "torch.distributed.fsdp._fully_shard._fsdp_param", "_init_sharded_param"
SHARDING_PACKAGE = "torch.distributed.fsdp._fully_shard"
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


def is_replicated(tensor: Any) -> bool:
    """Whether this rank has all of it."""
    layout = layout_of(tensor)
    return layout is None or all(placement.is_replicate() for placement in layout[1])


def shard_of(tensor: Any) -> tuple[int, int]:
    """Which part of a tensor this rank has, and how many there are."""
    shard, count = 0, 1
    if (layout := layout_of(tensor)) is not None:
        mesh, placements = layout
        for axis, (placement, at) in enumerate(zip(placements, mesh.get_coordinate() or (), strict=False)):
            if not placement.is_replicate():
                shard, count = shard * mesh.size(axis) + at, count * mesh.size(axis)
    return shard, count


def offsets_of(tensor: Any) -> dict[int, int] | None:
    """Where this rank's part begins, in each dimension that is sharded. None if the part is not one plain block."""
    offsets: dict[int, int] = {}
    if (layout := layout_of(tensor)) is not None:
        (mesh, placements), sizes = layout, list(tensor.shape)
        for axis, (placement, at) in enumerate(zip(placements, mesh.get_coordinate() or (), strict=False)):
            if type(placement).__name__ == "Shard":
                dim, chunk = placement.dim, -(-sizes[placement.dim] // mesh.size(axis))
                start = min(at * chunk, sizes[dim])
                offsets[dim], sizes[dim] = offsets.get(dim, 0) + start, min(chunk, sizes[dim] - start)
            elif not placement.is_replicate():
                return None
    return offsets


def gathered_parameter(sharding: Any) -> Any:
    """What stands in for one of FSDP's sharded parameters in forward and backward."""
    return getattr(sharding, "_unsharded_param", None)


class Groups:
    """Knows which ranks a process group or a DTensor spans. Holds no group, since that would delay its end."""

    def __init__(self) -> None:
        self._ranks: dict[int, str] = {}
        self._replicas: dict[object, str] = {}

    def forget(self) -> None:
        self._ranks, self._replicas = {}, {}

    @staticmethod
    def membership() -> Joined:
        """Machines may know the first one by different addresses, so only the port names the job."""
        module, point = groups_module(), meeting_point()
        point = re.split("[:/]", point.partition("?")[0])[-1] or os.environ.get("MASTER_PORT", "")
        return Joined(
            f"{os.environ.get('TORCHELASTIC_RUN_ID', '')}:{point}", module.get_rank(), module.get_world_size()
        )

    def ranks_of(self, group: Any) -> str:
        """Empty for a group that `torch.distributed` does not know."""
        ranks = members().get(group)
        return "" if ranks is None else self._packed(ranks)

    def _packed(self, ranks: Any) -> str:
        key = hash((id(ranks), len(ranks), next(iter(ranks), 0), next(reversed(ranks), 0)))
        return self._ranks.get(key) or self._ranks.setdefault(key, pack(ranks))

    def collectives(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for group, ranks in members().items():
            packed = self._packed(ranks)
            counts[packed] = counts.get(packed, 0) + collectives_of(group)
        return counts

    def mesh_of(self, tensor: Any) -> str:
        """Empty for a plain tensor."""
        layout = layout_of(tensor)
        if layout is not None and hash(layout[0]) not in self._replicas:
            with private.unobserved():
                self._replicas[hash(layout[0])] = pack(map(int, layout[0].mesh.flatten()))
        return "" if layout is None else self._replicas[hash(layout[0])]

    def replicas_of(self, tensor: Any) -> str | None:
        """The ranks that hold the same part of a DTensor. Empty if no other can, and None if its mesh does not tell."""
        layout = layout_of(tensor)
        if layout is None:
            return None
        mesh, placements = layout
        key = hash(mesh), placements
        if key not in self._replicas:
            with private.unobserved():
                place = zip(placements, mesh.get_coordinate() or (), strict=False)
                ranks = mesh.mesh[tuple(slice(None) if each.is_replicate() else at for each, at in place)]
                self._replicas[key] = pack(map(int, ranks.flatten())) if ranks.numel() > 1 else ""
        is_whole = mesh.size() == groups_module().get_world_size()
        return self._replicas[key] or ("" if is_whole else None)
