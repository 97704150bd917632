"""Write to a stream that may be a terminal, a file, or a pipe whose reader has left."""

import os
from collections.abc import Container
from dataclasses import replace
from typing import TextIO

from gradsan.config import Color
from gradsan.findings.report import Report
from gradsan.render.terminal import report_lines
from gradsan.render.text import Line, plain


class Output:
    def __init__(self, stream: TextIO | None, color: Color) -> None:
        self._stream = stream
        self.colored = color == "always" or (color == "auto" and _wants_color(stream))

    def write(self, lines: list[Line]) -> None:
        if self.colored:
            from gradsan.render.color import colored

            self.write_text(colored(lines) + "\n")
        else:
            self.write_text(plain(lines) + "\n")

    def write_report(self, report: Report, shown: Container[tuple[str, str, int]] = (), *, with_health: bool) -> None:
        """The health comes after the findings, so that it is on the screen at the end."""
        table = []
        if with_health and self._stream is not None:
            from gradsan.render.health.table import Screen, health_lines

            screen = Screen(is_unicode=self._stream.encoding.lower().startswith("utf"))
            if self._stream.isatty() and all(size := os.get_terminal_size(self._stream.fileno())):
                screen = replace(screen, columns=size.columns, lines=size.lines)
            table = health_lines(report.health, screen)
        self.write(report_lines(report, shown, table))

    def write_text(self, text: str) -> None:
        if self._stream is not None:
            self.write_bytes(text.encode(self._stream.encoding, "backslashreplace"))

    def write_bytes(self, data: bytes) -> None:
        """Unbuffered, so that Python has nothing left to flush into a closed pipe at exit."""
        if self._stream is None:
            return
        try:
            while data:
                data = data[os.write(self._stream.fileno(), data) :]
        except OSError:
            self._stream = None


def _wants_color(stream: TextIO | None) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
