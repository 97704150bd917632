"""A comparison as one page that needs no network and no script."""

import math
import shlex
from dataclasses import dataclass
from itertools import groupby

from markupsafe import Markup

from gradsan.common.units import counted
from gradsan.compare.describe import gap_words
from gradsan.compare.result import Comparison, Row
from gradsan.render.comparison import difference_notes, spot_words
from gradsan.render.excerpt import location
from gradsan.render.html import excerpt
from gradsan.render.templates import asset, template

_MOST_COLUMNS = 50
# The shades run from 1e-8 to 1.
_SHADES = 8
_TITLES = {
    "weights": "Initial weights",
    "batch": "Batch",
    "output": "Outputs, in the order of forward",
    "loss": "Loss",
    "gradient": "Gradients, in the order of backward",
    "update": "Updates",
}


@dataclass(frozen=True)
class _Cell:
    classes: str
    words: str


def comparison_page(result: Comparison) -> str:
    width = math.ceil(len(result.steps) / _MOST_COLUMNS) or 1
    spans = [range(at, min(at + width, len(result.steps))) for at in range(0, len(result.steps), width)]
    return template("comparison.html").render(
        style=Markup(asset("page.css") + asset("comparison.css")),
        result=result,
        tone={True: "clean", False: "error", None: "warning"}[result.same],
        difference=result.first or result.unrepeatable,
        columns=[result.steps[span[0]] for span in spans],
        width=width,
        groups=[
            (_TITLES[what], [(row.name, [_cell(result, row, span) for span in spans]) for row in rows])
            for what, rows in groupby(_folded(result.rows), lambda row: row.what)
        ],
        shades=range(_SHADES + 1),
        command_words=shlex.join,
        difference_notes=difference_notes,
        spot_words=spot_words,
        location=location,
        excerpt=excerpt,
    )


def _folded(rows: list[Row]) -> list[Row]:
    """The initial weights that agree share one row."""
    alike = [row for row in rows if row.what == "weights" and not row.beyond]
    columns = (
        [size for size in column if size is not None] for column in zip(*(row.sizes for row in alike), strict=True)
    )
    one = Row("weights", counted(len(alike), "parameter"), [max(column, default=None) for column in columns], [])
    return [one] * bool(alike) + [row for row in rows if row.what != "weights" or row.beyond]


def _cell(result: Comparison, row: Row, span: range) -> _Cell:
    """Several steps in one column show the largest difference."""
    sizes = [size for at in span if (size := row.sizes[at]) is not None]
    start, end = result.steps[span[0]], result.steps[span[-1]]
    steps = f"steps {start} to {end}" if end > start else f"step {start}"
    if not sizes:
        return _Cell("", f"{steps}: not compared")
    size, is_beyond, first = max(sizes), any(at in span for at in row.beyond), result.first
    if not size and not is_beyond:
        return _Cell("equal", f"{steps}: equal")
    shade = min(max(round(math.log10(size or 1e-99)) + _SHADES, 0), _SHADES)
    is_first = first is not None and (first.what, first.name) == (row.what, row.name) and start <= first.step <= end
    classes = f"s{shade} {'beyond' if is_beyond else 'within'}" + " first" * is_first
    return _Cell(classes, f"{steps}: {gap_words(size)}, {'beyond' if is_beyond else 'within'} rounding")
