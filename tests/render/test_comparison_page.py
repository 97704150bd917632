"""The page of `gradsan compare --html`, in real browsers."""

from dataclasses import replace

import pytest
from forked_compare import compared

from gradsan.compare.result import Row
from gradsan.render.comparison_page import comparison_page

pytestmark = pytest.mark.slow

PROGRAM = """
    model = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(), nn.Linear(8, 1))
    model.add_module("<img src=x>", nn.Identity())
    optimizer = torch.optim.Adam(model.parameters(), fused="fused" in given)
    for step in range(6):
        model[1].negative_slope = 0.2 if step >= 3 and "leaky" in given else 0.01
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()  # </pre><script>alert(1)</script>
        optimizer.step()
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return compared(tmp_path_factory.mktemp("pair"), PROGRAM, b="fused leaky")


def cells(tab, group, name):
    rows = tab.locator("tbody", has_text=group).locator("tr")
    return rows.filter(has=tab.get_by_role("rowheader", name=name, exact=True)).locator("td")


def test_the_first_difference_is_told_and_marked(visit, result):
    tab = visit(comparison_page(result))
    assert tab.locator("h1").inner_text().startswith("A and B part ways in step 3")
    assert "the output of model.1 differs by" in tab.locator("article h2").inner_text()
    assert tab.locator(".side mark").all_inner_texts() == ["model(torch.randn(8, 4))"] * 2
    row = cells(tab, "Outputs", "model.1")
    assert ["beyond" in cell.get_attribute("class") for cell in row.all()] == [False] * 3 + [True] * 3
    assert tab.locator("td.first").count() == 1 and "first" in row.nth(3).get_attribute("class")
    assert row.nth(3).get_attribute("title").startswith("step 3: ")
    colours = [row.nth(at).evaluate("cell => getComputedStyle(cell).backgroundColor") for at in (0, 3)]
    assert colours[0] != colours[1]


def test_the_programs_text_stays_text(visit, result):
    tab = visit(comparison_page(result))
    assert cells(tab, "Outputs", "model.<img src=x>").count() == 6
    assert "<script>alert(1)</script>" in tab.locator(".side").first.inner_text()
    assert tab.locator("img, script").count() == 0


def test_many_steps_share_columns_and_a_phone_scrolls_only_the_table(visit, result):
    rows = [Row("loss", "loss", [0.0] * 777 + [0.5] + [0.0] * 222, [777])]
    tab = visit(comparison_page(replace(result, steps=[*range(1000)], rows=rows)))
    tab.set_viewport_size({"width": 500, "height": 700})
    assert tab.locator("td.beyond").get_attribute("title") == "steps 760 to 779: 50%, beyond rounding"
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
