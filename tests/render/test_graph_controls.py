"""Searching, moving and zooming a finding's graph, with real keys and pointer moves."""

import copy
import re
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from torch import nn
from viewing import drag, in_view, middle, press, search, titles

import gradsan
from gradsan.findings.report import Report
from gradsan.render.html import page

pytestmark = pytest.mark.slow

FAULT = ".box.broken"


def gate(x):
    h = torch.sigmoid(x)
    h += x
    return h


def encoder():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 4)
    layers.layers[1].activation = gate
    return nn.Sequential(nn.Embedding(5, 8), layers, nn.Linear(8, 1))


@pytest.fixture(scope="module")
def finding():
    with suppress(RuntimeError), gradsan.watch() as watch:
        model = encoder()
        model(torch.zeros(1, 3, dtype=torch.long)).sum().backward()
    return watch.findings[0]


def opened(visit, *findings):
    tab = visit(page(Report(findings=list(findings))))
    assert titles(tab, FAULT)[:1] == ["SigmoidBackward0"]
    return tab


@pytest.fixture
def tab(visit, finding):
    return opened(visit, finding)


def focused(tab):
    return tab.evaluate("document.activeElement.dataset.do ?? document.activeElement.className")


def current(tab):
    return tab.text_content(f"#{tab.get_attribute('.canvas', 'aria-activedescendant')}")


def size(tab):
    return tab.locator(FAULT).first.bounding_box()["width"]


def turn(tab, down):
    """Playwright does not wait for a turn of the wheel to arrive."""
    tab.evaluate("window.turned = false; addEventListener('wheel', () => (window.turned = true), {once: true})")
    tab.mouse.wheel(0, down)
    until(tab, "window.turned")


def until(tab, condition):
    """Unlike `wait_for_function`, this needs no `eval`, which the page forbids."""
    script = f"""async () => {{
        for (let frame = 0; frame < 600 && !({condition}); frame++) await new Promise(requestAnimationFrame);
        return {condition};
    }}"""
    assert tab.evaluate(script), condition


def test_the_search_field_takes_keys_and_lets_tab_go(tab):
    tab.click(".viewer input")
    tab.keyboard.type("1.linear1.f+-0")
    for _ in "f+-0":
        tab.keyboard.press("Backspace")
    assert (tab.input_value(".viewer input"), tab.inner_text(".viewer output")) == ("1.linear1.", "2 found")
    for key, count in (("Enter", "1 of 2"), ("Enter", "2 of 2"), ("Enter", "1 of 2"), ("Shift+Enter", "2 of 2")):
        tab.keyboard.press(key)
        assert tab.inner_text(".viewer output") == count
    tab.keyboard.press("Tab")
    assert focused(tab) == "fault"


def test_every_parameter_is_found(tab, finding):
    names = [name for name, _ in encoder().named_parameters()]
    assert len(names) == 51 and len(finding.graph.omitted_leaves) > 10
    for name in names:
        search(tab, f"Sequential.{name}")
        assert tab.inner_text(".details b >> nth=0") == f"Sequential.{name}"
        assert in_view(tab, ".box.selected")
    assert "nodes in between are not stored" in tab.inner_text(".details")
    assert tab.locator(".edge.gap").count() == 1
    press(tab, "fault")
    assert tab.locator(".edge.gap").count() == 0


def test_a_miss_says_what_is_not_stored(tab):
    search(tab, "EmbeddingBackward9")
    assert tab.inner_text(".viewer output") == "none stored"
    assert "Every parameter of the graph is stored" in tab.inner_text(".details")


def test_an_older_report_does_not_deny_the_parameters_it_lacks(visit, finding):
    older = copy.copy(finding)
    older.graph = replace(finding.graph, omitted_leaves=[], lacks_leaves=None)
    tab = opened(visit, older)
    search(tab, "layers.3.norm2.bias")
    assert tab.inner_text(".viewer output") == "none stored"
    assert "may be among their nodes or parameters" in tab.inner_text(".details")


def test_a_whole_graph_has_no_match_and_no_fault(visit):
    tab = visit(gradsan.graph(torch.ones(2, requires_grad=True).exp()))
    search(tab, "sin")
    assert tab.inner_text(".viewer output") == "no match"
    assert tab.locator("[data-do=fault]").count() == 0


def test_the_fault_is_drawn_inside_its_layer(tab):
    layer = tab.locator(".cluster", has_text=re.compile(r"layers\.1$")).locator("rect").bounding_box()
    x, y = middle(tab, FAULT)
    assert 0 < x - layer["x"] < layer["width"] and 0 < y - layer["y"] < layer["height"]
    assert "#2" not in tab.text_content(".canvas")


def test_the_fault_stays_in_view(tab):
    for button in [*["unfold"] * 3, *["in"] * 6, *["out"] * 12, "fit", "in", "in", "fold", *["unfold"] * 4]:
        press(tab, button)
        assert in_view(tab, FAULT), button


def test_one_control_returns_to_the_fault(tab):
    for leave in (lambda: search(tab, "layers.3.norm2.bias"), lambda: drag(tab, middle(tab, FAULT), 0, -300)):
        leave()
        assert not in_view(tab, FAULT) and tab.locator("[data-do=fault].away").count() == 1
        press(tab, "fault")
        assert in_view(tab, f"{FAULT}.selected") and tab.locator(".away").count() == 0
    press(tab, "fold")
    tab.focus(".canvas")
    tab.keyboard.press("f")
    assert titles(tab, f"{FAULT}.selected") == ["SigmoidBackward0"] and in_view(tab, FAULT)


def test_dragging_pans_and_does_not_click(tab):
    press(tab, "fold")
    before, (x, y) = titles(tab), middle(tab, FAULT)
    drag(tab, (x, y), 60, -40)
    assert middle(tab, FAULT) == pytest.approx((x + 60, y - 40), abs=1.5)
    assert titles(tab) == before
    # A hand that trembles still clicks.
    drag(tab, middle(tab, FAULT), 2, 1)
    assert titles(tab) != before


def test_the_wheel_zooms_about_the_pointer(tab):
    before, (x, y) = size(tab), middle(tab, FAULT)
    tab.mouse.move(x - 50, y - 100)
    turn(tab, -120)
    growth = size(tab) / before
    assert growth > 1.1
    assert middle(tab, FAULT) == pytest.approx((x - 50 + 50 * growth, y - 100 + 100 * growth), abs=3)
    turn(tab, 120)
    assert size(tab) == pytest.approx(before, abs=1)


def test_the_wheel_scrolls_on_over_a_graph_that_comes_under_the_pointer(visit, finding):
    tab = opened(visit, *[finding] * 4)
    before, canvas = size(tab), tab.locator(".canvas").first.bounding_box()
    tab.mouse.move(middle(tab, ".canvas")[0], canvas["y"] - 15)
    for _ in range(4):
        wanted = tab.evaluate("scrollY") + 99
        turn(tab, 100)
        until(tab, f"scrollY >= {wanted}")
    assert size(tab) == pytest.approx(before, abs=0.1)


def test_the_wheel_goes_to_the_page_when_zooming_ends(visit, finding):
    tab = opened(visit, *[finding] * 4)
    start = tab.evaluate("scrollY")
    tab.mouse.move(*middle(tab, ".canvas"))
    for _ in range(14):
        turn(tab, 120)
    until(tab, f"scrollY > {start}")


def test_fingers_pinch_the_graph_and_scroll_the_page(visit, finding):
    tab = opened(visit, *[finding] * 4)
    if tab.context.browser.browser_type.name != "chromium":
        pytest.skip("only Chromium takes simulated fingers")
    device, before, (x, y) = tab.context.new_cdp_session(tab), size(tab), middle(tab, ".canvas")
    device.send("Emulation.setTouchEmulationEnabled", {"enabled": True, "maxTouchPoints": 2})

    def swipe(*moments):
        for kind, points in zip(["touchStart", *["touchMove"] * len(moments[1:])], moments, strict=True):
            fingers = [{"x": x + right, "y": y + down} for right, down in points]
            device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        device.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    start = tab.evaluate("scrollY")
    swipe(*[[(0, -gap), (0, gap)] for gap in range(40, 81, 10)])
    assert (size(tab), tab.evaluate("scrollY")) == (pytest.approx(2 * before, rel=0.1), start)
    swipe(*[[(0, -up)] for up in range(0, 150, 25)])
    until(tab, f"scrollY > {start}")
    tab.focus(".canvas")
    assert tab.evaluate("getComputedStyle(document.activeElement).touchAction") == "none"


def test_the_graph_is_one_tab_stop_and_keys_reach_every_box(tab):
    tab.focus("[data-do=fit]")
    tab.keyboard.press("Tab")
    assert focused(tab) == "canvas" and current(tab).startswith("SigmoidBackward0")
    assert tab.locator(".current .ring").is_visible()
    tab.keyboard.press("ArrowDown")
    assert current(tab).startswith("AddBackward0")
    tab.keyboard.press("Enter")
    assert tab.inner_text(".details mark") == "h += x"
    tab.keyboard.press("ArrowUp")
    assert current(tab).startswith("SigmoidBackward0")
    tab.keyboard.press("Home")
    reached, count = set(), tab.locator(".canvas [data-key]").count()
    for _ in range(count):
        reached.add(tab.get_attribute(".current", "data-key"))
        assert in_view(tab, ".current")
        tab.keyboard.press("ArrowRight")
    assert len(reached) == count
    tab.keyboard.press("Tab")
    assert tab.locator(".canvas:focus-within").count() == 0


def test_focus_survives_folding(tab):
    press(tab, "fold")
    tab.focus("[data-do=fit]")
    tab.keyboard.press("Tab")
    for key, sign in (("Enter", "\N{MINUS SIGN}"), ("Space", "+"), ("Space", "\N{MINUS SIGN}")):
        tab.keyboard.press(key)
        assert focused(tab) == "canvas" and current(tab).startswith(f"{sign} Sequential") and in_view(tab, ".current")


def test_on_a_phone(tab):
    tab.set_viewport_size({"width": 390, "height": 800})
    search(tab, "nothing like it")
    assert tab.locator(".viewer input").bounding_box()["width"] > 200
    for control in tab.locator(".viewer button").all():
        area = control.bounding_box()
        assert area["x"] + area["width"] <= 390 and min(area["width"], area["height"]) >= 24
    press(tab, "fault")
    fault, canvas = (tab.locator(each).bounding_box() for each in (FAULT, ".canvas"))
    assert canvas["x"] <= fault["x"] and fault["x"] + fault["width"] <= canvas["x"] + canvas["width"] <= 390
    assert canvas["height"] > 300
