"""The search's networks, gradients and results."""

import copy
import dataclasses
import io
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from gradsan.recipes.search import CANDIDATES, Genotype, Network, SearchNetwork, Settings, run_search
from gradsan.recipes.search._networks import split_parameters
from gradsan.recipes.search._settings import lr_at, tau_at
from gradsan.recipes.search._unrolled import unrolled_gradient

METHODS = ["gdas", "darts1", "darts2"]
FEW = {name: CANDIDATES[name] for name in ("none", "skip", "dil_conv_3x3")}
every_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tiny(method="gdas", candidates=FEW, **changes):
    settings = Settings(**{"method": method, "epochs": 1, "cells": 3, "channels": 2, "nodes": 2} | changes)
    return SearchNetwork(1, 3, settings, candidates=candidates)


def batch(dtype=torch.float32):
    return torch.randn(6, 1, 8, 8, dtype=dtype), torch.arange(6) % 3


def after_pool(module):
    """A candidate that runs `module()` at any stride."""
    return lambda channels, stride, affine: nn.Sequential(nn.AvgPool2d(1, stride), module())


@every_method
def test_loss_depends_on_the_image(method):
    network = tiny(method, CANDIDATES)
    images, labels = batch()

    def loss(x):
        torch.manual_seed(1)  # The same Gumbel draw, so that only the image differs.
        return cross_entropy(network(x), labels)

    assert loss(images) == loss(images) != loss(torch.randn_like(images))
    (gradient,) = torch.autograd.grad(loss(images.requires_grad_()), images)
    assert gradient.flatten(1).norm(dim=1).min() > 0


@every_method
def test_both_tables_get_gradients(method):
    # Without none, which cuts off what lies behind it, every entry must get one.
    network = tiny(method, {name: FEW[name] for name in ("skip", "dil_conv_3x3")}, alpha_decay=0)
    before = copy.deepcopy(network)
    run_search(network, [batch()], [batch()])
    for name in ("alpha_normal", "alpha_reduction"):
        table = getattr(network, name)
        assert table.grad.abs().min() > 0
        assert (table != getattr(before, name)).all()


def test_tables_learn_only_from_valid_and_weights_only_from_train():
    network = tiny("darts1", weight_decay=0, clip=1e9)
    reference = copy.deepcopy(network)
    train, valid = batch(), batch()
    run_search(network, [train], [valid])

    weights, tables = split_parameters(reference)
    expected = torch.autograd.grad(cross_entropy(reference(valid[0]), valid[1]), tables)
    torch.testing.assert_close((network.alpha_normal.grad, network.alpha_reduction.grad), expected)
    with torch.no_grad():
        reference.alpha_normal.copy_(network.alpha_normal)
        reference.alpha_reduction.copy_(network.alpha_reduction)
    cross_entropy(reference(train[0]), train[1]).backward()
    torch.testing.assert_close(split_parameters(network)[0], {k: w - 0.025 * w.grad for k, w in weights.items()})


@pytest.mark.parametrize(("method", "count"), [("gdas", 1), ("darts1", 8)])
def test_candidates_run_on_each_edge(method, count):
    network = tiny(method, CANDIDATES, nodes=4)
    assert network.alpha_normal.shape == network.alpha_reduction.shape == (14, 8)
    edges = [edge for cell in network.cells for edge in cell.edges]
    calls = []
    for place, edge in enumerate(edges):
        for index, module in enumerate(edge):
            module.register_forward_hook(lambda *_, call=(place, index): calls.append(call))
    draws = set()
    for _ in range(2):
        calls.clear()
        network(batch()[0])
        assert [place for place, _ in calls] == sorted(list(range(3 * 14)) * count)
        draws.add(tuple(calls))
    assert len(draws) == (2 if method == "gdas" else 1)


def test_gdas_is_deterministic_in_eval():
    network, images = tiny().eval(), batch()[0]
    assert torch.equal(network(images), network(images))


SMOOTH = {"tanh": after_pool(nn.Tanh), "dropout": after_pool(nn.Dropout)}


@pytest.mark.parametrize("candidates", [CANDIDATES, SMOOTH], ids=["published", "dropout"])
def test_finite_difference_matches_the_exact_unrolled_gradient(candidates):
    network = tiny("darts2", candidates, nodes=1).double()
    weights, tables = split_parameters(network)
    train, valid = batch(torch.float64), batch(torch.float64)
    rate, momentum, decay = 0.1, 0.9, 0.01
    sgd = torch.optim.SGD(weights.values(), rate, momentum, weight_decay=decay)
    cross_entropy(network(train[0]), train[1]).backward()
    sgd.step()  # So that there is momentum to unroll.
    before = copy.deepcopy(network.state_dict())

    torch.manual_seed(1)
    # A short step, since the exact derivative does not see ReLU's kinks and a difference across one does.
    _, estimate = unrolled_gradient(network, sgd, cross_entropy, train, valid, radius=1e-7)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)

    torch.manual_seed(1)
    inner = torch.autograd.grad(cross_entropy(network(train[0]), train[1]), list(weights.values()), create_graph=True)
    ahead = {
        name: w - rate * (momentum * sgd.state[w]["momentum_buffer"] + g + decay * w)
        for (name, w), g in zip(weights.items(), inner, strict=True)
    }
    state = torch.get_rng_state()

    def outer(at):
        torch.set_rng_state(state)
        return torch.autograd.grad(cross_entropy(torch.func.functional_call(network, at, valid[0]), valid[1]), tables)

    exact, direct = outer(ahead), outer({name: w.detach() for name, w in ahead.items()})
    for ours, whole, part in zip(estimate, exact, direct, strict=True):
        second_order = (whole - part).norm()
        assert second_order > 0.01 * whole.norm()
        assert (ours - whole).norm() < 1e-5 * second_order


def test_second_order_survives_a_zero_validation_gradient():
    network = tiny("darts2")
    run_search(network, [batch()], [batch()], loss=lambda logits, labels: 0 * logits.sum())
    assert network.alpha_normal.isfinite().all()


class Noise(nn.Module):
    def forward(self, x):
        return torch.randn_like(x)


class OtherImage(nn.Module):
    """Real features of the wrong image, so that only the label tells it from a working edge."""

    def forward(self, x):
        return x[torch.randperm(len(x))]


def stripes(count):
    labels = torch.randint(2, (count,))
    rows = torch.tensor([1.0, -1.0]).repeat(4).expand(8, 8)
    images = torch.stack([rows, rows.T])[labels, None] + 0.5 * torch.randn(count, 1, 8, 8)
    return DataLoader(TensorDataset(images, labels), 32, shuffle=True)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "epochs"), [("gdas", 40), ("darts1", 8), ("darts2", 8)])
def test_finds_the_only_candidate_that_can_work(method, epochs):
    candidates = {
        "none": CANDIDATES["none"],
        "noise": after_pool(Noise),
        "works": after_pool(nn.Identity),
        "other image": after_pool(OtherImage),
    }
    # With four cells, every path from the image to the classifier crosses a normal cell.
    settings = Settings(method=method, epochs=epochs, cells=4, channels=4, nodes=1, lr=0.05, alpha_lr=0.03)
    found = run_search(SearchNetwork(1, 2, settings, candidates=candidates), stripes(256), stripes(256))
    assert found.normal == found.reduction == ((("works", 0), ("works", 1)),)


def test_schedules_and_published_settings():
    settings = Settings.published("gdas")
    assert (settings.cells, settings.channels, settings.nodes, settings.epochs) == (8, 16, 4, 250)
    assert [tau_at(settings, epoch) for epoch in (0, 249)] == [10, 0.1]
    assert [lr_at(settings, epoch) for epoch in (0, 125, 250)] == pytest.approx([0.025, 0.013, 0.001])
    assert Settings.published("darts2") == dataclasses.replace(settings, method="darts2", epochs=50)
    network, seen = tiny(epochs=3), []
    run_search(network, [batch()], [batch()], on_epoch=lambda epoch: seen.extend([epoch.number, network.tau.item()]))
    assert seen == pytest.approx([1, 10, 2, 5.05, 3, 0.1])


def test_genotype_keeps_the_two_strongest_edges_and_never_none():
    network = tiny()
    with torch.no_grad():
        # The third row has the largest logit for a real candidate, but the least weight.
        network.alpha_normal.copy_(torch.tensor([[9, 1, 0], [0, 0, 1], [20, 10, 0], [0, 1, 0], [0, 0, 2]]))
    assert network.genotype().normal == ((("skip", 0), ("dil_conv_3x3", 1)), (("skip", 1), ("dil_conv_3x3", 2)))


def test_genotype_json():
    genotype = Genotype.random(0)
    assert Genotype.from_json(genotype.to_json()) == genotype == Genotype.random(0) != Genotype.random(1)


def test_genotype_of_format_1_still_opens():
    genotype = Genotype.from_json((Path(__file__).parent / "data" / "search-genotype-1.json").read_text())
    assert genotype.normal[0] == (("sep_conv_3x3", 0), ("sep_conv_3x3", 1))
    # This is the cell of the DARTS paper (Liu et al. 2019), which gives its size as 3.3 million weights.
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Network(genotype, 3, 10).parameters()) // 100_000 == 33


@pytest.mark.parametrize("size", [(8, 8), (7, 5), (1, 1)])
def test_any_image_size(size):
    images = torch.randn(2, 1, *size)
    assert tiny("darts1", CANDIDATES, channels=1, nodes=1)(images).shape == (2, 3)
    assert Network(Genotype.random(0), 1, 3, cells=3, channels=1)(images).shape == (2, 3)


@pytest.mark.parametrize("kind", ["gdas", "darts1", "discrete"])
def test_deepcopy_and_state_dict(kind):
    def make():
        return Network(Genotype.random(0), 1, 3, cells=3, channels=2) if kind == "discrete" else tiny(kind, epochs=2)

    network, loaded = make(), make()
    images, labels = batch()
    if kind != "discrete":
        run_search(network, [batch()], [batch()])
    cross_entropy(network(images), labels).backward()
    file = io.BytesIO()
    torch.save(network.state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    outputs = []
    for model in (copy.deepcopy(network), loaded, network):
        torch.manual_seed(1)
        outputs.append(model(images))
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@every_method
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_follows_dtype(method, dtype):
    network = tiny(method, nodes=1).to(dtype)
    run_search(network, [batch()], [batch()])
    assert network(batch(dtype)[0]).dtype == network.alpha_normal.grad.dtype == dtype


def test_follows_device():
    for network in (tiny("darts1", CANDIDATES, nodes=1), Network(Genotype.random(0, nodes=1), 1, 3, cells=3)):
        assert network.to("meta")(batch()[0].to("meta")).device.type == "meta"


def test_streams_short_valid_frozen_weights_and_own_loss():
    class Stream(IterableDataset):
        def __iter__(self):
            return ((torch.randn(1, 8, 8), torch.randn(3, dtype=torch.float64)) for _ in range(6))

    calls = []

    def loss(outputs, targets):
        calls.append(len(targets))
        return nn.functional.mse_loss(outputs, targets)

    network = tiny("darts1")
    stem = network.stem.requires_grad_(False)[0].weight.clone()
    run_search(network, DataLoader(Stream(), 2), DataLoader(Stream(), 6), loss=loss)
    assert calls == [6, 2] * 3
    assert torch.equal(network.stem[0].weight, stem)


def test_nan_stops_the_search_before_a_step():
    network = tiny("darts1")
    images, labels = batch()
    with pytest.raises(FloatingPointError, match="validation loss is nan in epoch 1"):
        run_search(network, [batch()], [(images * torch.nan, labels)])
    assert all(parameter.isfinite().all() for parameter in network.parameters())


NODE = [["skip", 0], ["skip", 1]]
BAD = {
    "method must be one of": lambda: Settings(method="darts"),
    "cells must be an int of at least 3": lambda: Settings(cells=2),
    "epochs must be an int": lambda: Settings(epochs=1.5),
    "lr must be a finite number above 0": lambda: Settings(lr=0),
    "tau must be a finite": lambda: Settings(tau=float("nan")),
    "momentum must be below 1": lambda: Settings(momentum=1),
    "settings must be a Settings": lambda: SearchNetwork(1, 3, "gdas"),
    "classes must be an int": lambda: SearchNetwork(1, 0, Settings()),
    "must map names": lambda: tiny(candidates=["skip"]),
    "something other than 'none'": lambda: tiny(candidates={"none": CANDIDATES["none"]}),
    "'a' must be a function": lambda: tiny(candidates={"a": nn.ReLU()}),
    "'a' must return an nn.Module": lambda: tiny(candidates={"a": lambda *_: torch.relu}),
    "'a' at stride 2 must turn": lambda: tiny(candidates={"a": nn.Identity})(batch()[0]),
    "expected images of shape": lambda: tiny()(torch.zeros(2, 3, 8, 8)),
    "must be a SearchNetwork": lambda: run_search(nn.ReLU(), [], []),
    "train yielded no batches": lambda: run_search(tiny(), [], [batch()]),
    "valid yielded no batches": lambda: run_search(tiny(), [batch()], []),
    "pass a DataLoader or a list": lambda: run_search(tiny(), iter([batch()]), [batch()]),
    "pairs of tensors": lambda: run_search(tiny(), [{"x": 1}], [batch()]),
    "floating-point images": lambda: run_search(tiny(), [(batch()[0].byte(), batch()[1])], [batch()]),
    "underflows in float16": lambda: run_search(tiny().half(), [batch()], [batch()]),
    "not valid JSON": lambda: Genotype.from_json("{"),
    "a genotype is a JSON object": lambda: Genotype.from_json("[]"),
    "format 2.*upgrade": lambda: Genotype.from_json('{"format": 2}'),
    "non-empty list of nodes": lambda: Genotype([], [NODE]),
    "must be two": lambda: Genotype([NODE[:1]], [NODE]),
    "can read sources 0 to 1": lambda: Genotype([NODE], [[["skip", 0], ["skip", 2]]]),
    "other than 'none', got": lambda: Genotype([[["none", 0], ["skip", 1]]], [NODE]),
    "must be a Genotype": lambda: Network("{}", 1, 3),
    "pass the candidates": lambda: Network(Genotype([NODE], [NODE]), 1, 3, candidates=SMOOTH),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
