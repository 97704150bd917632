"""Knows which ranks a process group or a DTensor spans."""

import os
import re
from typing import Any

from gradsan.findings.ranges import pack
from gradsan.history.ranks import Joined
from gradsan.probe import private, private_distributed


class Groups:
    """Holds no group, since that would delay its end."""

    def __init__(self) -> None:
        self._ranks: dict[int, str] = {}
        self._replicas: dict[object, str] = {}

    def forget(self) -> None:
        self._ranks, self._replicas = {}, {}

    @staticmethod
    def membership() -> Joined:
        """Machines may know the first one by different addresses, so only the port names the job."""
        module, point = private_distributed.groups_module(), private_distributed.meeting_point()
        point = re.split("[:/]", point.partition("?")[0])[-1] or os.environ.get("MASTER_PORT", "")
        return Joined(
            f"{os.environ.get('TORCHELASTIC_RUN_ID', '')}:{point}", module.get_rank(), module.get_world_size()
        )

    def ranks_of(self, group: Any) -> str:
        """Empty for a group that `torch.distributed` does not know."""
        ranks = private_distributed.members().get(group)
        return "" if ranks is None else self._packed(ranks)

    def _packed(self, ranks: Any) -> str:
        key = hash((id(ranks), len(ranks), next(iter(ranks), 0), next(reversed(ranks), 0)))
        return self._ranks.get(key) or self._ranks.setdefault(key, pack(ranks))

    def collectives(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for group, ranks in private_distributed.members().items():
            packed = self._packed(ranks)
            counts[packed] = counts.get(packed, 0) + private_distributed.collectives_of(group)
        return counts

    def replicas_of(self, tensor: Any) -> str | None:
        """The ranks that hold the same part of a DTensor. Empty if no other can, and None if its mesh does not tell."""
        layout = private_distributed.layout_of(tensor)
        if layout is None:
            return None
        mesh, placements = layout
        key = hash(mesh), placements
        if key not in self._replicas:
            with private.unobserved():
                place = zip(placements, mesh.get_coordinate() or (), strict=False)
                ranks = mesh.mesh[tuple(slice(None) if each.is_replicate() else at for each, at in place)]
                self._replicas[key] = pack(map(int, ranks.flatten())) if ranks.numel() > 1 else ""
        is_whole = mesh.size() == private_distributed.groups_module().get_world_size()
        return self._replicas[key] or ("" if is_whole else None)
