"""Loads the files in `assets/`."""

from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from gradsan.render.text import harmless


def asset(name: str) -> str:
    return (files("gradsan.render") / "assets" / name).read_text("utf-8")


def _printable(value: object) -> object:
    """Escaping leaves controls and lone surrogates, which no UTF-8 or XML file can hold."""
    is_raw = isinstance(value, str) and not isinstance(value, Markup)
    return "\n".join(map(harmless, str(value).split("\n"))) if is_raw else value


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(asset),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(f"{name}.jinja")
