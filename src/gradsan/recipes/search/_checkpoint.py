"""The checkpoint file: written whole or not at all, and checked before anything is taken from it."""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FORMAT = 1
_KEYS = {"format", "search", "epoch", "network", "optimizers", "randomness"}


class CheckpointError(ValueError):
    """The checkpoint is damaged, comes from a newer release, or belongs to another search."""


def prepare(path: Path) -> None:
    """Fails now, and not after the first epoch, if the checkpoint cannot be written."""
    if path.is_dir():
        raise ValueError(f"checkpoint must name a file, but {path} is a directory")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write a checkpoint in {path.parent}")


def write(path: Path, state: dict[str, Any]) -> None:
    # In the same directory, since a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with partial.open("wb") as file:
            torch.save({"format": FORMAT, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        torch.serialization.set_crc32_options(checksums)
        partial.unlink(missing_ok=True)


def read(path: Path, search: dict[str, Any], network: dict[str, Any]) -> dict[str, Any]:
    """Loads `path` if it was written by the search that `search` and the state dict `network` describe."""
    with path.open("rb") as file:
        try:
            # torch.load does not verify the archive's checksums, and would return a corrupted tensor.
            with zipfile.ZipFile(file) as archive:
                if broken := archive.testzip():
                    raise zipfile.BadZipFile(f"bad checksum for {broken}")
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except Exception as error:  # Damage surfaces as nearly any type.
            raise CheckpointError(f"{path} is damaged, or is not a search checkpoint") from error

    version = state.get("format") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise CheckpointError(f"{path} has format {version}, and this release reads {FORMAT}: upgrade gradsan")
    if version != FORMAT or not state.keys() >= _KEYS:
        raise CheckpointError(f"{path} is not a search checkpoint")

    differences = _differences(state["search"], search) or _differences(_shapes(state["network"]), _shapes(network))
    if differences:
        raise CheckpointError(
            f"{path} belongs to another search: {'; '.join(differences[:3])}. Use another path to start afresh"
        )
    return dict(state)


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value.shape) for name, value in state.items() if isinstance(value, Tensor)}


def _differences(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    return [
        f"{key} is {saved.get(key)!r} there and {wanted.get(key)!r} here"
        for key in wanted | saved
        if saved.get(key) != wanted.get(key)
    ]
