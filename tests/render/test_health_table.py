"""The health table, and what it says stands out."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_health import layers, lora, made_up, transformer, vanishing

from gradsan.render.health.layers import layers_of
from gradsan.render.health.table import Screen, health_lines, trend
from gradsan.render.health.tree import rows_of
from gradsan.render.text import plain, width


def table(health, **screen):
    return plain(health_lines(health, Screen(**screen)))


ODD_BLOCK = transformer(12) | layers("net.blocks.7.mlp.down", 1, state="cut off")


@pytest.mark.parametrize(
    "parameters", [transformer(48), vanishing(), lora(), ODD_BLOCK], ids=["healthy", "vanishing", "lora", "odd block"]
)
def test_tables(parameters, snapshot):
    assert table(made_up(parameters)) == snapshot


@pytest.mark.parametrize(
    ("measures", "fact"),
    [
        ({"gradient_norm": lambda step: math.nan if step > 90 else 1}, "the gradient is NaN or Inf"),
        ({"state": "cut off"}, "cut off: feeds the loss, but gets no gradient"),
        ({"state": "in no optimizer"}, "not frozen, but in no optimizer"),
        ({"gradient_norm": 1e-6}, "the gradient vanishes, down to 1.41e-06 against 1.41 elsewhere"),
        ({"gradient_norm": lambda step: 1 if step < 50 else 5000}, "the gradient has grown up to 5,000 times"),
        ({"lost": 0.975}, "97% of the updates leave the weight as it was"),
        ({"update": 2e-7}, "no step changes the weights by a millionth"),
        ({"update": 0.405}, "each step changes the weights by 40%"),
        ({"zeros": 0.955}, "95% of the gradient is 0"),
        ({"state": "idle"}, "idle: no gradient is applied, or only zeros"),
    ],
)
def test_what_stands_out_comes_first(measures, fact):
    lines = table(made_up(layers("net.{}", 3) | layers("net.odd", 1, **measures))).splitlines()
    assert lines[:3] == ["gradsan: health: 1 of 4 layers stands out, 3 train", f"! net.odd: {fact}", ""]


@pytest.mark.parametrize(
    "parameters",
    [
        {"net.attn.k.weight": {}, "net.attn.k.bias": {"gradient_norm": 1e-10, "lost": 1}},
        {"net.decayed.weight": {"update": lambda step: 1e-3 if step < 50 else 1e-7}},
        {"net.lora_B.weight": {"update": lambda step: 1 / (1 + step)}},
        {"net.lora_A.weight": {"gradient_norm": lambda step: 1e-9 if step < 2 else 1}},
        {"net.converged.weight": {"lost": lambda step: step > 70}},
        {"net.other_task.weight": {"gradient_norm": lambda step: step != 80}},
        {"net.embed.weight": {"zeros": 0.999}},
        {"critic.weight": {"gradient_norm": 1e-6}},
    ],
    ids=lambda parameters: next(iter(parameters)),
)
def test_what_is_usual_does_not(parameters):
    health = made_up(layers("net.{}", 3) | parameters)
    for bias in (each for each in health.parameters if each.name.endswith("bias")):
        bias.size = 10
    assert table(health).splitlines()[0] == "gradsan: health: all 4 layers train; none stands out"


def test_a_teacher_is_no_outlier():
    health = made_up(layers("net.{}", 1) | layers("teacher.{}", 3, state="in no optimizer"))
    assert table(health).startswith(
        "gradsan: health: 1 of 4 layers trains (25% of the weights); the rest are fixed\n\n"
    )


def test_a_scaler_that_skips_most_steps_is_the_headline():
    health = made_up(layers("net.{}", 2), 2)
    health.skipped = [3, 200]
    assert table(health).startswith("gradsan: health: the scaler skipped 203 steps, more than it let through")


PARTS = st.sampled_from(["0", "1", "2", "10", "attn", "a_long_name_for_a_module", "层", "\x1b[2J", ""])
NAMES = st.lists(PARTS, min_size=1, max_size=6).map(".".join)
STATES = st.sampled_from(["trained", "trained", "frozen", "idle"]).map(lambda state: {"state": state})


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(NAMES, STATES, min_size=1, max_size=80), st.sampled_from([80, 100, 200]))
def test_any_model_fits_the_screen_and_each_layer_is_in_one_row(parameters, columns):
    health = made_up(parameters, 3)
    lines = table(health, columns=columns).splitlines()
    assert len(lines) <= 22 and max(map(width, lines)) <= columns and "\x1b" not in "".join(lines)
    found = layers_of(health)
    shown = [layer for _, branch in rows_of(found, 12) if not branch.children for layer in branch.layers]
    assert sorted(map(id, shown)) == sorted(map(id, found))


def test_trends():
    steps = list(range(8))
    assert trend([10.0**-step for step in steps], steps, 8) == "█▇▆▅▄▃▂▁"
    assert set(trend([1, 1.1, 0.9, 1, 1.05, 1, 0.95, 1], steps, 8)) <= set("▄▅")
    assert trend([None, 1, None, 100, 100, math.inf, None, None], steps, 8) == " ▁▁██!  "


def test_a_terminal_without_unicode():
    assert table(made_up(vanishing()), is_unicode=False).isascii()
