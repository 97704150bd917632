"""What a page needs to draw a run's health."""

from collections.abc import Sequence

from gradsan.findings.health import Health, ParameterHealth, rounded, spelled_out
from gradsan.findings.model import Finding
from gradsan.render.health.layers import Layer, layers_of
from gradsan.render.health.outliers import find_outliers, headline, is_mostly_skipped
from gradsan.render.health.totals import course_words, curves_of, remarks_on, sampling_words
from gradsan.render.text import harmless

SCRIPTS = ("dom.js", "uplot.min.js", "health-charts.js", "health-map.js", "health.js")
STYLES = ("uplot.min.css", "health.css")
_DRAWN = ("gradient_norm", "update", "zeros", "lost")


def health_view(health: Health, steps: int, findings: Sequence[tuple[str, Finding]] = ()) -> dict[str, object]:
    """`findings` come with their anchors on the page."""
    layers = layers_of(health)
    outliers = find_outliers(health, layers)
    marks = [(anchor, finding) for anchor, finding in findings if finding.step is not None]
    end = max(steps, health.steps[-1] + 1, *((finding.step or 0) + 1 for _, finding in marks))
    curves = curves_of(health)
    data = {
        "steps": health.steps,
        "end": end,
        "curves": curves,
        "rates": health.learning_rates,
        "layers": list(map(_layer, layers)),
        "marks": [[finding.step, finding.severity] for _, finding in marks],
    }
    return {
        "headline": headline(health, layers),
        "is_usual": bool(layers) and not outliers and not is_mostly_skipped(health),
        "outliers": [(layers.index(each.layers[0]), each) for each in outliers],
        "curves": [(curve, course_words(next(iter(curve.lines.values()), []))) for curve in curves],
        "layers": layers,
        "marks": marks,
        "sampled": sampling_words(health),
        "end": end,
        "remarks": remarks_on(health),
        "data": spelled_out(data),
    }


def _layer(layer: Layer) -> dict[str, object]:
    whole = {name: list(map(rounded, getattr(layer.whole, name))) for name in _DRAWN if layer.parameters[1:]}
    parameters = [_parameter(each, layer.name) for each in layer.parameters]
    facts = {"name": harmless(layer.name), "state": layer.state, "states": layer.whole.states, "oddity": layer.oddity}
    return {**facts, **whole, "parameters": parameters}


def _parameter(parameter: ParameterHealth, layer: str) -> dict[str, object]:
    name = harmless(parameter.name.removeprefix(layer)[1:] or parameter.name.rpartition(".")[2])
    series = {name: getattr(parameter, name) for name in _DRAWN}
    return {"name": name, "description": parameter.description, "group": parameter.group, **series}
