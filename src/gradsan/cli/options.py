"""Options that several commands share."""

from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

from gradsan.config import Color, Config, check_rules, load_config
from gradsan.findings.report import FailOn


def _names(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...] | None:
    """Take both `--ignore a,b` and `--ignore a --ignore b`. None if the option was not given."""
    return tuple(name for value in values for name in value.replace(",", " ").split()) if values else None


select = click.option("--select", metavar="RULES", multiple=True, callback=_names, help="Report only these rules.")
ignore = click.option("--ignore", metavar="RULES", multiple=True, callback=_names, help="Leave out these rules.")
include = click.option(
    "--include", metavar="PACKAGE", multiple=True, callback=_names, help="Count an installed package as your code."
)
steps = click.option("--steps", metavar="N", type=click.IntRange(min=1), help="Stop the program after N steps.")
check_functions = click.option(
    "--check-functions/--no-check-functions",
    default=None,
    help="Also test custom autograd Functions numerically, by calling them again on copies.",
)
every_step = click.option(
    "--every-step/--no-every-step", default=None, help="Watch every step closely, instead of a sample."
)
eager = click.option(
    "--eager/--no-eager", default=None, help="Run compiled code eagerly, for a diagnosis. This changes its numbers."
)


def _span(_context: click.Context, _option: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    first, _, last = value.partition(":")
    if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last)):
        raise click.BadParameter(f"{value!r} is not a range of steps such as 1200:1210")
    return int(first), int(last)


watch_steps = click.option(
    "--watch-steps", metavar="A:B", callback=_span, help="Watch steps A to B closely, instead of a sample."
)
health = click.option("--health", is_flag=True, help="Also print a table of how each layer trained.")
fail_on = click.option("--fail-on", type=click.Choice(get_args(FailOn)), help="The least severity that exits with 1.")
color = click.option("--color", type=click.Choice(get_args(Color)), help="When to use colour (default: auto).")


def configure(**flags: Any) -> Config:
    """The project's settings, each replaced by its flag where one was given."""
    config = replace(load_config(Path.cwd()), **{name: value for name, value in flags.items() if value is not None})
    check_rules(config.select + config.ignore)
    return config
