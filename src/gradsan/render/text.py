"""Styled lines, and text made safe for a terminal.

Standard library only: exception notes are rendered inside the user's process, where rich may be missing.
"""

import os
import unicodedata

# A piece of text and its role ("error", "gutter", ...), which `color` maps to a style.
Span = tuple[str, str]
Line = list[Span]

# Controls, direction overrides and other invisible formatting, lone surrogates, line separators.
_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_TAB = "    "


def harmless(text: str) -> str:
    """Spell out whatever a terminal would act on instead of showing."""
    return "".join(
        _TAB if char == "\t" else ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE else char for char in text
    )


def width(text: str) -> int:
    """The terminal cells that `harmless(text)` takes."""
    return sum(
        0 if unicodedata.category(char) in ("Mn", "Me") else 2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in harmless(text)
    )


def short_path(file: str) -> str:
    """Relative to the working folder if the file is below it."""
    try:
        return file.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # the working folder was deleted
        return file


def plain(lines: list[Line]) -> str:
    return "\n".join("".join(harmless(text) for text, _ in line).rstrip() for line in lines)
