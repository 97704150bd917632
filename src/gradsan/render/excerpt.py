"""A finding's story: source lines, each underlined with what happened there."""

from collections.abc import Iterator

from gradsan.findings.model import Event, Finding, Place
from gradsan.render.text import Line, short_path, width

_MOST_LINES = 4
_MOST_CHARACTERS = 160
_LEAD = 40


def location(place: Place) -> str:
    column = "" if place.column is None else f":{place.column}"
    return f"{short_path(place.file)}:{place.line}{column}"


def story(finding: Finding, margin: int, *, is_in_order: bool = True) -> Iterator[Line]:
    """The events in time order, which need not be source order. `margin` is the width of a line number."""
    events = list(finding.events)
    numbered = is_in_order and len(events) > 1
    with_steps = len({event.step for event in events} - {None}) > 1
    labels = [_label(event, number if numbered else None, with_steps) for number, event in enumerate(events, 1)]
    if finding.cause.source and all(event.place != finding.cause for event in events):
        events.insert(0, Event(finding.cause, ""))
        labels.insert(0, "")

    bar = (" " * margin + " | ", "gutter")
    gap: Line = [(" " * margin + "...", "gutter")]
    file = finding.cause.file
    last: tuple[int, str] | None = None  # the source line just shown
    for event, label in zip(events, labels, strict=True):
        place = event.place
        mark, role = ("^", finding.severity) if place == finding.cause else ("-", "secondary")
        if not place.source:
            yield [bar, (f"{location(place)} (source not available): ", ""), (label, role)]
            last = None
            continue
        if place.file != file:
            function = f", in {place.function}" if place.function else ""
            yield [(" " * margin + "::: ", "gutter"), (location(place) + function, "")]
            file, last = place.file, None
        rows = rows_of(place)
        for row in rows:
            number, (text, start, end) = place.line + row, underlined(place, row)
            if last != (number, text):
                if last is not None and number != last[0] + 1:
                    yield gap
                yield [(f"{number:>{margin}} | ", "gutter"), (text, "")]
                last = number, text
            if end > start or row == rows[-1]:
                underline = mark * max(width(text[start:end]), 1)
                tail = f" {label}" if row == rows[-1] and label else ""
                yield [bar, (" " * width(text[:start]), ""), (underline + tail, role)]


def _label(event: Event, number: int | None, with_step: bool) -> str:
    parts = [
        "" if number is None else f"{number}.",
        f"(step {event.step})" if with_step and event.step is not None else "",
        event.label,
        "(place inferred)" if event.place.inferred else "",
    ]
    return " ".join(filter(None, parts))


def rows_of(place: Place) -> list[int]:
    """Which lines of the place to show: of a long span, the first few and the last."""
    rows = list(range(len(place.source)))
    return rows if len(rows) <= _MOST_LINES else [*rows[: _MOST_LINES - 2], rows[-1]]


def underlined(place: Place, row: int) -> tuple[str, int, int]:
    """One line of the place, cropped if it is very long, and the range of it to underline."""
    text = place.source[row].rstrip()
    start, end = len(text) - len(text.lstrip()), len(text)
    if row == 0 and place.column is not None:
        start = min(max(place.column - 1, 0), end)
    if row == len(place.source) - 1 and place.end_column is not None:
        end = min(max(place.end_column - 1, start), end)
    if len(text) > _MOST_CHARACTERS:
        left = max(start - _LEAD, 0)
        right = left + _MOST_CHARACTERS
        before, after = "..." if left else "", "..." if right < len(text) else ""
        shift = len(before) - left
        text, start, end = before + text[left:right] + after, start + shift, min(end, right) + shift
    return text, start, end
