"""A report or a graph as one page that needs no network."""

import shlex

from markupsafe import Markup

from gradsan.findings.graph import GraphData
from gradsan.findings.model import Event, Finding, Place
from gradsan.findings.report import Report
from gradsan.render.anchors import anchors
from gradsan.render.excerpt import location, rows_of, underlined
from gradsan.render.graph_view import SCRIPTS, graph_view
from gradsan.render.no_graph import why_no_graph
from gradsan.render.scope import facts
from gradsan.render.templates import asset, template
from gradsan.render.terminal import distinct, whereabouts
from gradsan.render.text import short_path
from gradsan.render.verdict import command_words, program_name, verdict


def page(report: Report) -> str:
    outcome = verdict(report)
    steps = [finding.step for finding in report.findings if finding.step is not None]
    return _render(
        title=" \N{MIDDLE DOT} ".join(filter(None, [program_name(report.command), outcome.headline, "gradsan"])),
        report=report,
        command=command_words(report.command),
        full_command=shlex.join(report.command),
        verdict=outcome,
        facts=facts(report),
        anchors=anchors(report.findings),
        why_no_graph=why_no_graph,
        last_step=max([*steps, report.coverage.steps - 1, 0]),
        graphs={
            str(number): graph_view(finding.graph, _story(finding))
            for number, finding in enumerate(report.findings, 1)
            if finding.graph and finding.graph.nodes
        },
    )


def graph_page(graph: GraphData) -> str:
    return _render(title="gradsan graph", report=None, graphs={"0": graph_view(graph, [])})


def _render(**values: object) -> str:
    scripts = SCRIPTS if values["graphs"] else ()
    return template("page.html").render(
        style=Markup(asset("page.css") + asset("graph.css")),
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
