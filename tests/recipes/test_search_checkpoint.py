"""Stopping and resuming a search."""

import random
import shutil
from pathlib import Path

import numpy
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from gradsan.recipes.search import CANDIDATES, CheckpointError, SearchNetwork, Settings, run_search

# Written after the first of two epochs by `search(path, stop=1)`. Never write it again: it stands for users' files.
SAMPLE = Path(__file__).parent / "data" / "search-checkpoint-1.pt"


class Stop(Exception):
    pass


class Augmented(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + torch.rand(()) + random.random() + numpy.random.rand(), label


def loader(shuffle, size):
    images = torch.randn(size, 1, 4, 4, generator=torch.Generator().manual_seed(size))
    data = Augmented(images, torch.arange(size) % 2)
    own = torch.Generator().manual_seed(torch.initial_seed())
    if shuffle == "batch sampler":
        return DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data, generator=own), 4, drop_last=False))
    options = {"global": {}, "generator": {"generator": own}, "workers": {"num_workers": 1}}[shuffle]
    return DataLoader(data, 4, shuffle=True, **options)


def search(path, *, stop=None, seed=0, shuffle="global", size=12, names=("none", "skip"), make=None, **changes):
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    settings = Settings(**{"epochs": 2, "cells": 3, "channels": 1, "nodes": 1} | changes)
    network = SearchNetwork(1, 2, settings, candidates={name: make or CANDIDATES[name] for name in names})
    epochs = []

    def on_epoch(epoch):
        epochs.append(epoch)
        torch.rand(1)  # As an evaluation through a DataLoader would.
        if epoch.number == stop:
            raise Stop

    try:
        run_search(network, loader(shuffle, size), loader(shuffle, 8), checkpoint=path, on_epoch=on_epoch)
    except Stop:
        assert stop
    return network, epochs


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(SAMPLE, tmp_path / "search.pt"))


@pytest.mark.parametrize(
    ("method", "shuffle"),
    [
        ("gdas", "global"),
        ("darts1", "generator"),
        ("darts2", "global"),
        ("gdas", "batch sampler"),
        pytest.param("gdas", "workers", marks=pytest.mark.slow),
    ],
)
def test_resumes_to_the_same_bits(tmp_path, method, shuffle):
    options = {"method": method, "shuffle": shuffle, "epochs": 3, "names": ("none", "skip", "dil_conv_3x3")}
    whole, epochs = search(None, **options)
    next_draw = torch.rand(1)
    path = tmp_path / "new" / "search.pt"
    _, first = search(path, stop=1, **options)
    # Under another seed, anything that the checkpoint forgot would differ.
    resumed, rest = search(path, seed=1, **options)
    assert first + rest == epochs
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    finished, none = search(path, seed=2, **options)
    assert none == []
    assert torch.rand(1) == next_draw
    torch.testing.assert_close(finished.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert torch.load(path, weights_only=True)["format"] == 1
    assert list(path.parent.iterdir()) == [path]


def test_checkpoint_of_format_1_still_resumes(path):
    assert torch.load(path, weights_only=True)["format"] == 1
    network, epochs = search(path, seed=1)
    assert [epoch.number for epoch in epochs] == [2]
    assert network.stem[1].num_batches_tracked == 12


def test_a_failed_write_leaves_the_old_checkpoint(path, monkeypatch):
    def fail(state, file):
        file.write(b"half of it")
        raise OSError("disk full")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(OSError, match="disk full"):
        search(path)
    assert path.read_bytes() == SAMPLE.read_bytes()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("damage", ["empty", "truncated", "one bit"])
def test_damaged_checkpoint(path, damage):
    data = bytearray(path.read_bytes())
    if damage == "one bit":
        data[data.index(torch.load(path)["network"]["alpha_normal"].numpy().tobytes())] ^= 1
    else:
        del data[0 if damage == "empty" else len(data) // 2 :]
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=r"search\.pt is damaged"):
        search(path)
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format": 2}, r"format 2.*upgrade gradsan"),
        ({"format": 1}, "not a search checkpoint"),
        (torch.zeros(1), "not a search checkpoint"),
        (Path("an object that weights_only refuses"), "not a search checkpoint"),
    ],
)
def test_other_files(path, content, message):
    torch.save(content, path)
    with pytest.raises(CheckpointError, match=message):
        search(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "darts1"}, "method is 'gdas' there and 'darts1' here"),
        ({"epochs": 5}, "epochs is 2 there and 5 here"),
        ({"names": ("skip", "none")}, "candidates is"),
        ({"make": CANDIDATES["sep_conv_3x3"]}, "trainable tensors is"),
        ({"size": 16}, "train batches is 3 there and 4 here"),
        ({"shuffle": "generator"}, "loader generators is 0 there"),
    ],
)
def test_checkpoint_of_another_search(path, change, message):
    with pytest.raises(CheckpointError, match=message):
        search(path, **change)


def test_candidates_of_the_same_name_and_another_shape(tmp_path):
    search(tmp_path / "search.pt", stop=1, make=CANDIDATES["dil_conv_3x3"])
    with pytest.raises(CheckpointError, match=r"\(1, 1, 3, 3\) there and \(1, 1, 5, 5\) here"):
        search(tmp_path / "search.pt", make=CANDIDATES["dil_conv_5x5"])


def test_a_directory_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is a directory"):
        search(tmp_path)


def test_persistent_workers_get_a_warning(tmp_path):
    class Persistent(list):
        persistent_workers = True

    network = SearchNetwork(1, 2, Settings(epochs=1, cells=3, channels=1, nodes=1))
    batches = list(loader("global", 4))
    with pytest.warns(UserWarning, match="train has persistent workers"):
        run_search(network, Persistent(batches), batches, checkpoint=tmp_path / "search.pt")
