"""A comparison as terminal text."""

from collections.abc import Iterator

from gradsan.compare.describe import gap_words
from gradsan.compare.result import Comparison, Difference, Spot
from gradsan.findings.model import Finding
from gradsan.render.excerpt import location, story
from gradsan.render.terminal import remark
from gradsan.render.text import Line


def comparison_lines(result: Comparison) -> list[Line]:
    lines: list[Line] = []
    if result.first:
        lines += _difference_lines(result.first, f"differs[{result.first.what}]", "error")
    if result.unrepeatable:
        lines += _difference_lines(result.unrepeatable, f"unrepeatable[{result.unrepeatable.what}]", "warning")
    last = result.summary + f". Also different: {result.later}" * bool(result.later)
    return lines + [remark(text) for text in (*result.notes, last)]


def spot_words(spot: Spot) -> str:
    place = [location(event.place) for event in spot.lines[:1]]
    return ", ".join([*place, f"step {spot.step}", *[f"rank {spot.rank}"] * (spot.rank is not None)])


def difference_notes(difference: Difference) -> list[str]:
    notes = list(difference.notes)
    if difference.size and difference.tolerance:
        size = f"that is a difference of {gap_words(difference.size)}; " * bool(difference.pattern)
        notes.append(f"{size}rounding could explain up to {gap_words(difference.tolerance)} here")
    return notes + [f"just before, these agreed: {difference.agreed}"] * bool(difference.agreed)


def _difference_lines(difference: Difference, title: str, role: str) -> Iterator[Line]:
    yield [(title, role), (f": {difference.message}", "headline")]
    places = [event.place for spot in difference.sides for event in spot.lines]
    margin = max([2, *(len(str(place.line + len(place.source))) for place in places)])
    bar: Line = [(" " * margin + " |", "gutter")]
    for spot in difference.sides:
        yield [(" " * margin + "--> ", "gutter"), (f"{spot.label}: ", "headline"), (spot_words(spot), "")]
        if spot.lines:
            told = Finding("", "error" if role == "error" else "warning", "", spot.lines[0].place, spot.lines)
            yield from (bar, *story(told, margin, is_in_order=False), bar)
    for note in difference_notes(difference):
        yield [("note", "note"), (f": {note}", "")]
    yield []
