"""`gradsan fix`."""

import sys
from typing import Any

import click

from gradsan.cli import options
from gradsan.cli.output import Output
from gradsan.cli.program import ProgramCommand
from gradsan.render.terminal import remark, report_lines

_MOST_STEPS = 2000


@click.command(cls=ProgramCommand)
@click.option("--write", is_flag=True, help="Write the checked repairs to the files, too.")
@click.option(
    "--steps", metavar="N", type=click.IntRange(min=1), help=f"End each run after N steps (default: {_MOST_STEPS})."
)
@options.eager
@options.check_functions
@options.select
@options.ignore
@options.color
@options.include
def fix(command: list[str], write: bool, **flags: Any) -> int:
    """Print checked repairs as a patch.

    The program is run several times, with each candidate edit, in a private view of the files.
    """
    # Imported late, since they bring in libcst.
    from gradsan.cli.fix_display import FixDisplay
    from gradsan.repair.compiled import search_compiled
    from gradsan.repair.reruns import Reruns
    from gradsan.repair.search import search
    from gradsan.repair.workspace import Refused, Workspace

    config = options.configure(**flags)
    output, steps = Output(sys.stderr, config.color), config.steps or _MOST_STEPS
    display = FixDisplay(output)
    reruns = Reruns(command, config.settings())
    display.say(
        f"running the program several times, for up to {steps:,} steps each. What it does to files is thrown away; "
        "other side effects, such as uploads, are repeated"
    )
    for limit in reruns.limits:
        display.say(limit)
    first = reruns.survey(Workspace(), steps)
    if not first.report.processes:
        output.write([*([remark(f"the program says: {first.complaint}")] * first.failed), *report_lines(first.report)])
        return 2
    may_go_eager = flags["eager"] is None and not config.eager
    outcome = (search_compiled if may_go_eager else search)(reruns, first, steps, display)
    result = outcome.checked if write else outcome.rerun.workspace
    Output(sys.stdout, "never").write_bytes(result.patch())
    is_written = False
    if write and result.edited:
        try:
            result.write()
            is_written = True
        except Refused as refusal:
            display.say(f"error: {refusal}. No file was changed")
    display.finish(outcome, write=write, is_written=is_written)
    is_pending = bool(outcome.repairs) and not (is_written and result.edited == outcome.rerun.workspace.edited)
    return int(is_pending or bool(outcome.rerun.alarms) or outcome.rerun.failed)
