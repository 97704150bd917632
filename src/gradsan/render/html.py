"""A report, a graph or a run's health as one page that needs no network."""

import html
import shlex

from markupsafe import Markup

from gradsan.findings.graph import GraphData
from gradsan.findings.health import Health
from gradsan.findings.model import Event, Finding, Place
from gradsan.findings.report import Report
from gradsan.render.anchors import anchors
from gradsan.render.excerpt import location, rows_of, underlined
from gradsan.render.graph_view import SCRIPTS, graph_view
from gradsan.render.health import view
from gradsan.render.no_graph import why_no_graph
from gradsan.render.scope import facts
from gradsan.render.templates import asset, template
from gradsan.render.terminal import distinct, whereabouts
from gradsan.render.text import short_path
from gradsan.render.verdict import command_words, program_name, verdict


def page(report: Report) -> str:
    outcome = verdict(report)
    steps = [finding.step for finding in report.findings if finding.step is not None]
    links = anchors(report.findings)
    marked = list(zip(links, report.findings, strict=True))
    return _render(
        title=" \N{MIDDLE DOT} ".join(filter(None, [program_name(report.command), outcome.headline, "gradsan"])),
        report=report,
        command=command_words(report.command),
        full_command=shlex.join(report.command),
        verdict=outcome,
        facts=facts(report),
        anchors=links,
        health=report.health and view.health_view(report.health, report.coverage.steps, marked),
        has_alarms=any(finding.severity != "note" and finding.is_new is not False for finding in report.findings),
        why_no_graph=why_no_graph,
        last_step=max([*steps, report.coverage.steps - 1, 0]),
        graphs={
            str(number): graph_view(finding.graph, _story(finding))
            for number, finding in enumerate(report.findings, 1)
            if finding.graph and finding.graph.nodes
        },
    )


def graph_page(graph: GraphData) -> str:
    return _render(title="gradsan graph", report=None, graphs={"0": graph_view(graph, [])}, health=None)


def health_page(health: Health) -> str:
    return _render(title="gradsan health", report=None, graphs={}, health=view.health_view(health, 0))


def in_frame(page: str, title: str, height: int) -> str:
    """For a notebook, which the page's scripts and styles must not touch."""
    style = f"width:100%;height:{height}px;border:0"
    return f'<iframe title="{title}" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _render(**values: object) -> str:
    scripts = dict.fromkeys(SCRIPTS * bool(values["graphs"]) + view.SCRIPTS * bool(values["health"]))
    styles = ("page.css", "graph.css", *view.STYLES * bool(values["health"]))
    return template("page.html").render(
        style=Markup("".join(map(asset, styles))),
        scripts=[Markup(asset(name)) for name in scripts],
        story=_story,
        excerpt=excerpt,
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


def excerpt(place: Place) -> list[tuple[int, str, str, str]]:
    """Each line's number, and its text before, in and after the place."""
    rows = [(place.line + row, *underlined(place, row)) for row in rows_of(place)]
    indent = min((min(len(text) - len(text.lstrip()), start) for _, text, start, _ in rows if text), default=0)
    return [(number, text[indent:start], text[start:end], text[end:]) for number, text, start, end in rows]
