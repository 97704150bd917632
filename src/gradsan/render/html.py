"""A report or a graph as one page that needs no network."""

import shlex
from dataclasses import asdict

from markupsafe import Markup

from gradsan.findings.graph import GraphData
from gradsan.findings.model import Event, Finding, Place
from gradsan.findings.report import Report
from gradsan.render.captions import group_caption, node_caption, saved_words
from gradsan.render.excerpt import location, rows_of, underlined
from gradsan.render.folding import Group, fold, sound_edges
from gradsan.render.templates import asset, template
from gradsan.render.terminal import distinct, summary_lines, whereabouts
from gradsan.render.text import harmless, plain, short_path

_BOXES_AT_FIRST = 40
# In a larger graph, the innermost modules start folded.
_SMALL = 12


def page(report: Report) -> str:
    summary = [plain([line]).removeprefix("gradsan: ") for line in summary_lines(report)]
    steps = [finding.step for finding in report.findings if finding.step is not None]
    return _render(
        title="gradsan report",
        report=report,
        command=shlex.join(report.command),
        summary=[*summary, *report.problems],
        last_step=max([*steps, report.coverage.steps - 1, 0]),
        graphs={
            str(number): _view(finding.graph, _story(finding))
            for number, finding in enumerate(report.findings, 1)
            if finding.graph and finding.graph.nodes
        },
    )


def graph_page(graph: GraphData) -> str:
    return _render(title="gradsan graph", report=None, graphs={"0": _view(graph, [])})


def _render(**values: object) -> str:
    scripts = ("dagre.min.js", "graph.js") if values["graphs"] else ()
    return template("page.html").render(
        style=Markup(asset("page.css")),
        scripts=[Markup(asset(name)) for name in scripts],
        story=_story,
        excerpt=_excerpt,
        location=location,
        whereabouts=whereabouts,
        distinct=distinct,
        short_path=short_path,
        **values,
    )


def _story(finding: Finding) -> list[Event]:
    is_told = any(event.place == finding.cause for event in finding.events)
    return (
        finding.events if is_told or not finding.cause.source else [*finding.events, Event(finding.cause, "the cause")]
    )


def _excerpt(place: Place) -> list[tuple[int, str, str, str]]:
    """Each line's number, and its text before, in and after the place."""
    rows = [(place.line + row, *underlined(place, row)) for row in rows_of(place)]
    indent = min((min(len(text) - len(text.lstrip()), start) for _, text, start, _ in rows if text), default=0)
    return [(number, text[indent:start], text[start:end], text[end:]) for number, text, start, end in rows]


def _view(graph: GraphData, events: list[Event]) -> dict[str, object]:
    """What the page's script needs."""
    nodes = [
        {
            **{key: value for key, value in vars(node).items() if value or key == "line"},
            "caption": node_caption(graph, node),
            "saved": [[saved_words(saved), saved.state] for saved in node.saved],
        }
        for node in graph.nodes
    ]
    return {
        "nodes": nodes,
        "edges": [[edge.source, edge.target, int(edge.broken)] for edge in sound_edges(graph)],
        "lines": [{**asdict(line), "file": harmless(short_path(line.file))} for line in graph.lines],
        "root": _tree(graph, fold(graph, _BOXES_AT_FIRST, opens_layers=len(graph.nodes) <= _SMALL)),
        "events": [_node_at(graph, event.place) for event in events],
        "notes": [
            *graph.notes,
            *[f"{graph.omitted:,} nodes further from the fault are left out"] * bool(graph.omitted),
        ],
    }


def _tree(graph: GraphData, group: Group) -> dict[str, object]:
    members = [member if isinstance(member, int) else _tree(graph, member) for member in group.members]
    caption = group_caption(graph, group)
    return {"caption": caption, "start": group.start, "stop": group.stop, "open": group.is_open, "members": members}


def _node_at(graph: GraphData, place: Place) -> int | None:
    """Of the nodes made at a place, the one nearest to the fault."""
    fault = max((at for at, node in enumerate(graph.nodes) if node.fault), default=0)
    made = [
        at
        for at, node in enumerate(graph.nodes)
        if (line := graph.line_of(node))
        and node.kind != "leaf"
        and (line.file, line.line, line.column) == (place.file, place.line, place.column)
        and line.end_column in (None, place.end_column)
    ]
    return min(made, key=lambda at: (at < fault, abs(at - fault)), default=None)
