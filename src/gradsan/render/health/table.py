"""A run's health as a table that fits one screen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from gradsan.common.units import count_words, number_words
from gradsan.findings.health import Health, Series, joined
from gradsan.render.health.layers import Layer, late, late_measure, layers_of
from gradsan.render.health.outliers import find_outliers, headline
from gradsan.render.health.totals import course_words, curves_of, distinct_rates, remarks_on, sampling_words
from gradsan.render.health.tree import Branch, rows_of
from gradsan.render.terminal import remark
from gradsan.render.text import Line, harmless, width

_BARS = "▁▂▃▄▅▆▇█"
_TO_ASCII = str.maketrans(_BARS + "…→", "_.-:=+*#~>")
_TREND, _LONG_TREND = 8, 16
_MOST_OUTLIERS, _MOST_LINES_A_CURVE, _FEWEST_ROWS = 5, 2, 5
# Below this, the table does without its sizes and rates.
_WIDE = 96


@dataclass(frozen=True)
class Screen:
    columns: int = 100
    lines: int = 24
    is_unicode: bool = True


def health_lines(health: Health | None, screen: Screen) -> list[Line]:
    if health is None or not health.steps:
        return [remark("health: no update was recorded")]
    layers = layers_of(health)
    outliers = find_outliers(health, layers)
    lines = [remark(f"health: {headline(health, layers)}")]
    for each in outliers[:_MOST_OUTLIERS]:
        names = _fitted(each.names, max(screen.columns - len(each.fact) - 4, 16), keeps_end=True).rstrip()
        lines.append([("! ", "warning"), (names, "headline"), (f": {each.fact}", "")])
    lines += [[], *_curve_lines(health, _LONG_TREND if screen.columns >= _WIDE else _TREND)]
    footer: list[Line] = [[(text, "secondary")] for text in remarks_on(health)]
    if layers:
        footer.append([(f"{sampling_words(health)}; a layer's numbers are medians of the last quarter", "secondary")])
        # A blank line, the heading, and two for the summary and the prompt.
        room = max(screen.lines - len(lines) - len(footer) - 4, _FEWEST_ROWS)
        lines += [[], *_table(health, layers, room, screen.columns)]
    lines += footer
    return lines if screen.is_unicode else [[(t.translate(_TO_ASCII), role) for t, role in line] for line in lines]


def _curve_lines(health: Health, length: int) -> Iterator[Line]:
    for curve in curves_of(health):
        shown = list(curve.lines.items())[: 1 if curve.is_logarithmic else _MOST_LINES_A_CURVE] or [("", [])]
        for at, (name, series) in enumerate(shown):
            more = len(curve.lines) - len(shown) if at else 0
            words = [name * (len(shown) > 1), f"and {more} more" * bool(more), curve.remark * (not at)]
            bars = trend(series, health.steps, length, is_logarithmic=curve.is_logarithmic)
            title, course = f"  {curve.title * (not at):<15}", f"  {course_words(series):<18} "
            yield [(title, "headline"), (bars, "secondary"), (course + "; ".join(filter(None, words)), "")]


def _table(health: Health, layers: Sequence[Layer], room: int, columns: int) -> Iterator[Line]:
    rows, is_wide = rows_of(layers, room), columns >= _WIDE
    has_rates = is_wide and len(distinct_rates(health)) > 1
    heading = f"{'weights':>9}" * is_wide + f"  {'gradient norm':<17}  {'update/weight':<17} zeros  lost"
    heading += f"{'rate':>10}" * has_rates
    longest = max(width("layer"), *(2 * depth + width(branch.label) for depth, branch in rows))
    room_for_names = min(longest, max(columns - len(heading) - 3, 12))
    yield [("  " + _fitted("layer", room_for_names) + heading, "headline")]
    for depth, branch in rows:
        # An open branch leaves the mark to its children.
        is_odd = not branch.children and any(layer.oddity for layer in branch.layers)
        indent = min(2 * depth, max(room_for_names - width(branch.label), room_for_names // 3))
        label = " " * indent + _fitted(branch.label, room_for_names - indent, keeps_end=", " not in branch.label)
        size = sum(each.size for layer in branch.layers for each in layer.parameters)
        start: Line = [("! " if is_odd else "  ", "warning"), (label, ""), (f"{count_words(size):>9}" * is_wide, "")]
        yield start if branch.children else start + _numbers(health, branch, has_rates)


def _numbers(health: Health, branch: Branch, has_rates: bool) -> Line:
    steps, trained = health.steps, [layer.whole for layer in branch.layers if layer.state == "trained"]
    others = ", ".join(dict.fromkeys(layer.state for layer in branch.layers if layer.state != "trained"))
    if not trained:
        return [(f"  {others}", "warning" if any(layer.oddity for layer in branch.layers) else "secondary")]
    whole, line = joined(branch.label, trained), []
    for name in ("gradient_norm", "update"):
        number, bars = _number(late_measure(whole, name, steps)), trend(getattr(whole, name), steps, _TREND)
        line += [(f"  {number:>8} ", ""), (bars, "secondary")]
    line += [(f"{_share(late_measure(whole, name, steps)):>6}", "") for name in ("zeros", "lost")]
    if has_rates:
        groups = {each.group for layer in branch.layers if layer.state == "trained" for each in layer.parameters}
        rates = {_number(late(health.learning_rates.get(group, []), steps)) for group in groups}
        line.append((f"{rates.pop() if len(rates) == 1 else 'several':>10}", ""))
    return line


def trend(series: Series, steps: Sequence[int], length: int, *, is_logarithmic: bool = True) -> str:
    """A bar for each part of the run. On a log scale the full height is a factor of 10 or more, so noise looks flat."""
    parts: list[list[float]] = [[] for _ in range(min(length, len(steps)))]
    for step, number in zip(steps, series, strict=False):
        if number is not None and (not is_logarithmic or number):
            at = (step - steps[0]) * len(parts) // (steps[-1] - steps[0] + 1)
            parts[at].append(math.log10(abs(number)) if is_logarithmic else number)
    levels = [(fmean(part) if all(map(math.isfinite, part)) else math.nan) if part else None for part in parts]
    finite = [level for level in levels if level is not None and math.isfinite(level)]
    low, high = min(finite, default=0), max(finite, default=0)
    span = max(high - low, 1 if is_logarithmic else 0.25 * max(abs(low), abs(high))) or 1
    # A flat line lies in the middle of a bar, not between two.
    bottom, bars = min(low, max(high - span, (low + high) / 2 - span * 7 / 16)), ""
    for at, level in enumerate(levels):
        if level is None:
            bars += bars[-1:] if bars and any(parts[at:]) else " "
        else:
            bars += _BARS[min(int((level - bottom) / span * len(_BARS)), len(_BARS) - 1)] if level == level else "!"
    return bars.ljust(length)


def _number(number: float | None) -> str:
    return "-" if number is None else f"{number:.1e}" if 0 < number < 0.01 or number >= 1e6 else number_words(number)


def _share(share: float | None) -> str:
    return "-" if share is None or share != share else f"{int(100 * share)}%"


def _fitted(text: str, room: int, *, keeps_end: bool = False) -> str:
    text = harmless(text)
    if width(text) > room:
        while width(text) >= room:
            text = text[1:] if keeps_end else text[:-1]
        text = f"…{text}" if keeps_end else f"{text}…"
    return text + " " * (room - width(text))
