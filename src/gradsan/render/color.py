"""Colour for styled lines."""

from rich.color import ColorSystem
from rich.style import Style

from gradsan.render.text import Line, harmless

_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "help": "bold green",
    "headline": "bold",
    "gutter": "bold blue",
    "secondary": "blue",
    "removed": "red",
    "added": "green",
}


def colored(lines: list[Line]) -> str:
    return "\n".join("".join(_paint(text, role) for text, role in line).rstrip() for line in lines)


def _paint(text: str, role: str) -> str:
    return Style.parse(_STYLES.get(role, "none")).render(harmless(text), color_system=ColorSystem.STANDARD)
