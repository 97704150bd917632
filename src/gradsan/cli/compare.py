"""`gradsan compare`."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from gradsan.cli import options
from gradsan.cli.files import check_targets
from gradsan.cli.output import Output
from gradsan.common.errors import InputError
from gradsan.findings.storage import write_text
from gradsan.render.terminal import remark

_FILE = click.Path(path_type=Path)


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--steps", metavar="N", type=click.IntRange(min=1), help="Compare the first N steps (default: 20).")
@click.option("--exact", is_flag=True, help="Ask for equal bits, instead of allowing for rounding.")
@click.option("--json", "json_file", metavar="FILE", type=_FILE, help="Also write the result as JSON.")
@click.option("--html", "html_file", metavar="FILE", type=_FILE, help="Also draw the difference by layer and step.")
@options.eager
@options.color
@options.include
def compare(
    a: str, b: str, steps: int | None, exact: bool, json_file: Path | None, html_file: Path | None, **flags: Any
) -> int:
    """Find where two runs that should agree part ways.

    A and B are each a command in quotes, or a file that `gradsan run --trace` wrote.
    Exits with 0 if they are the same, 1 if they differ, and 2 if they could not be compared.
    """
    # Imported late, since the other commands can do without them.
    from gradsan.compare import procedure
    from gradsan.compare.trace import STEPS
    from gradsan.launch.sides import Command, Stored, command_of
    from gradsan.render.comparison import comparison_lines

    targets = {name: path for name, path in (("json", json_file), ("html", html_file)) if path}
    check_targets(targets)
    commands = [command_of(source) for source in (a, b)]
    stored = {source: Stored(source) for source, command in zip((a, b), commands, strict=True) if command is None}
    for name, path in targets.items():
        if path.exists() and any(map(path.samefile, stored)):
            raise InputError(f"--{name} would overwrite the trace {path}")
    config = options.configure(**flags)
    settings = replace(config.settings(), trace_steps=steps or max([STEPS, *(each.steps for each in stored.values())]))
    for each in stored.values():
        each.shorten(settings.trace_steps)
    sides = [
        Command(s, command, settings) if command else stored[s] for s, command in zip((a, b), commands, strict=True)
    ]
    progress = Output(sys.stderr, config.color)
    warnings = ["what the runs do to files is thrown away; other side effects, such as uploads, are repeated"]
    for text in dict.fromkeys(warnings * any(commands) + [limit for side in sides for limit in side.limits]):
        progress.write([remark(text)])
    result = procedure.compare(sides, is_exact=exact, say=lambda text: progress.write([remark(text)]))
    Output(sys.stdout, config.color).write(comparison_lines(result))
    if json_file:
        write_text(json.dumps(asdict(result), indent=2) + "\n", json_file)
    if html_file:
        from gradsan.render.comparison_page import comparison_page

        write_text(comparison_page(result), html_file)
    return result.exit_status
