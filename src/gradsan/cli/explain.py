"""`gradsan explain`."""

import sys

import click

from gradsan.cli import options
from gradsan.cli.output import Output
from gradsan.config import Color, check_rules


@click.command()
@click.argument("rule", required=False)
@options.color
def explain(rule: str | None, color: Color | None) -> int:
    """Explain a rule, or list them all."""
    from gradsan.rules.catalog import RULES

    output = Output(sys.stdout, options.configure(color=color).color)
    if rule is None:
        column = max(map(len, RULES)) + 2
        output.write([[(name.ljust(column), "headline"), (doc.summary, "")] for name, doc in RULES.items()])
        return 0
    check_rules([rule])
    doc = RULES[rule]
    markdown = f"# {doc.name}\n\n{doc.summary}\n\n{doc.text.strip()}\n"
    output.write_text(_styled(markdown) if output.colored else markdown)
    return 0


def _styled(markdown: str) -> str:
    from rich.console import Console
    from rich.markdown import Markdown

    console = Console(force_terminal=True, no_color=False, color_system="standard")
    with console.capture() as capture:
        console.print(Markdown(markdown, code_theme="ansi_dark"), width=min(console.width, 100))
    return capture.get()
