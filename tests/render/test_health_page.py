"""The health on a page, with real keys and pointer moves."""

import math

import pytest
import torch
from made_up_health import layers, lora, made_up, transformer, vanishing

import gradsan
from gradsan.findings.model import Coverage, Finding, Place
from gradsan.findings.report import Process, Report
from gradsan.render.html import page

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=alert(1)><!--"
PIXEL = """(canvas, [x, y]) => [...canvas.getContext("2d")
    .getImageData(x * canvas.width, y * (canvas.height - 20 * devicePixelRatio), 1, 1).data.slice(0, 3)]"""


def report_of(health, steps=100, findings=()):
    coverage = Coverage(steps, steps, 48)
    return Report(findings=list(findings), coverage=coverage, processes=[Process(1, None, coverage)], health=health)


def show(visit, parameters, steps=100, findings=()):
    return visit(page(report_of(made_up(parameters, steps), steps, findings)))


def point(tab, x, y):
    """At these shares of the heat map's width and of its rows' height."""
    box = tab.locator(".sheet canvas").bounding_box()
    tab.mouse.move(box["x"] + x * box["width"], box["y"] + y * (box["height"] - 20), steps=3)


def colour(tab, x, y):
    return tab.locator(".sheet canvas").evaluate(PIXEL, [x, y])


def picked(tab):
    return tab.inner_text(".layer .facts p")


def test_a_healthy_run_is_on_the_first_screen(visit):
    tab = show(visit, transformer(2))
    assert tab.inner_text("#health h2") == "health all 18 layers train; none stands out"
    assert tab.locator("header.clean").count() == 1
    assert tab.locator(".sheet canvas").bounding_box()["y"] < tab.viewport_size["height"] - 200
    assert tab.locator(".curves figcaption").all_inner_texts()[0] == "loss 1 → 0.0103"
    assert tab.locator(".curves .uplot").count() == 3


def test_vanishing_gradients_are_dark_and_the_top_is_not_green(visit):
    tab = show(visit, vanishing())
    assert tab.locator("header.clean").count() == 0
    assert tab.inner_text("header .to-health") == "Health: 16 of 21 layers stand out, 5 train."
    assert (colour(tab, 0.8, 0.12), colour(tab, 0.8, 0.98)) == ([68, 1, 84], [253, 231, 37])
    assert picked(tab) == "net.0: trained"


def test_the_pointer_reads_a_cell_and_picks_its_layer(visit):
    tab = show(visit, layers("net.{}", 3) | {"net.last.weight": {"gradient_norm": lambda step: step}})
    point(tab, 0.99, 0.9)
    assert tab.inner_text(".pointed") == "net.last, step 96: 96"
    tab.mouse.down()
    tab.mouse.up()
    assert (picked(tab), tab.input_value("select")) == ("net.last: trained", "net.last")
    plot = tab.locator(".charts .u-over").first.bounding_box()
    tab.mouse.move(plot["x"] + plot["width"] * 48 / 99, plot["y"] + 10, steps=3)
    tab.locator(".charts .reading", has_text="step 48: 48").wait_for()


def test_keys_choose_the_measure_and_the_layer(visit):
    tab = show(visit, layers("net.{}", 3, zeros=0.25) | layers("net.odd", 1, state="cut off"))
    before = colour(tab, 0.8, 0.1)
    tab.focus(".outliers button")
    for key in ("Tab", "ArrowRight", "ArrowRight", "Tab", "Home", "ArrowDown"):
        tab.keyboard.press(key)
    assert picked(tab) == "net.1: trained" and colour(tab, 0.8, 0.1) != before
    assert tab.locator(".charts figcaption b").all_inner_texts() == [
        "gradient norm",
        "update / weight",
        "zero gradients",
    ]
    assert "weight, float32[100]; last sampled: rate 0.1, 25% zeros, 0% lost" in tab.inner_text(".layer .facts")
    tab.keyboard.press("Tab")
    tab.keyboard.press("ArrowDown")
    assert picked(tab) == "net.2: trained"
    tab.focus(".outliers button")
    tab.keyboard.press("Enter")
    assert (picked(tab), tab.locator(".charts figure").count()) == ("net.odd: cut off", 0)


def test_frozen_neighbours_share_a_row(visit):
    tab = show(visit, lora(2))
    assert "4 of 22 layers train" in tab.inner_text("#health h2") and "frozen" in tab.inner_text(".key")
    assert picked(tab) == "net.blocks.0.attn.q.lora_A: trained"
    point(tab, 0.8, 0.05)
    assert tab.inner_text(".pointed").startswith("3 frozen layers, step ")


def test_a_finding_is_marked_at_its_step_and_leads_to_its_card(visit):
    nan = layers("net.{}", 2, gradient_norm=lambda step: math.nan if step >= 75 else 1)
    tab = show(visit, nan, findings=[Finding("nonfinite-gradient", "error", "NaN", Place("a.py", 3), step=75)])
    tab.click("header .to-health a")
    assert "NaN or Inf" in tab.inner_text(".key") and colour(tab, 0.95, 0.75) == [198, 40, 40]
    mark, strip = tab.locator(".marks a").bounding_box(), tab.locator(".marks").bounding_box()
    middle = mark["x"] + mark["width"] / 2
    assert (middle - strip["x"]) / strip["width"] == pytest.approx(0.755, abs=0.005)
    tab.mouse.click(middle, mark["y"] + 4)
    assert tab.inner_text("article:target h2") == "error[nonfinite-gradient] NaN"


def test_a_thousand_parameters_and_a_million_steps_on_a_phone(visit):
    tab = show(visit, transformer(63), 1_000_000)
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.focus(".sheet canvas")
    tab.keyboard.press("End")
    assert picked(tab) == "net.head: trained"
    tab.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    assert len(tab.content()) < 6e6


def test_names_stay_text(visit):
    health = made_up({f"{MARKUP}.weight": {"lost": 1}, f"{MARKUP}.bias": {"lost": 1}})
    health.losses, health.notes = {MARKUP: health.losses["SGD"], "other": health.losses["SGD"]}, [MARKUP]
    tab = visit(page(report_of(health)))
    assert (picked(tab), tab.inner_text(".outliers button")) == (f"{MARKUP}: trained", MARKUP)
    assert tab.locator("img").count() == 0 and MARKUP in tab.inner_text(".curves .lines")


def test_a_watcher_draws_its_health_in_a_notebook(visit):
    with gradsan.watch() as watcher:
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    frame = visit(watcher.health._repr_html_()).frame_locator("iframe")
    assert frame.locator("h2").inner_text() == "health the only layer trains"
    frame.locator(".charts .uplot").first.wait_for()
