"""A Python file as lines of text, and back to the same bytes."""

import codecs
import tokenize
from collections.abc import Iterable

from gradsan.findings.model import Change, Place


class SourceError(ValueError):
    """The bytes are not Python text, or a change does not fit them."""


class SourceFile:
    """Keeps each line's own bytes, so that only changed lines are ever encoded again."""

    def __init__(self, data: bytes, encoding: str | None = None) -> None:
        self.data = data
        self._bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        # Unlike str.splitlines, this breaks where Python's tokenizer does: not at form feeds.
        self._raw = data.removeprefix(self._bom).splitlines(keepends=True)
        try:
            declared = encoding or tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)[0]
            self.encoding = declared.removesuffix("-sig")
            self.lines = tuple(raw.rstrip(b"\r\n").decode(self.encoding) for raw in self._raw)
        except (SyntaxError, UnicodeError, LookupError) as error:
            raise SourceError(f"cannot decode the source: {error}") from error

    @classmethod
    def from_text(cls, text: str) -> "SourceFile":
        """For text that is decoded already, whatever its coding line says."""
        return cls(text.encode(errors="surrogatepass"), "utf-8")

    def matches(self, place: Place) -> bool:
        """Whether the place still holds the lines that ran."""
        return bool(place.source) and self._holds(place.line, place.source)

    def apply(self, changes: Iterable[Change]) -> bytes:
        """The file's bytes after the changes, whose line numbers all refer to the file as it is now."""
        result: list[bytes] = []
        done = 0
        for change in sorted(changes, key=lambda change: (change.line, len(change.old))):
            start = change.line - 1
            if start < done or not self._holds(change.line, change.old):
                raise SourceError(f"the change at line {change.line} does not fit the source")
            result += self._raw[done:start]
            done = start + len(change.old)
            for offset, line in enumerate(change.new):
                replaced = start + min(offset, max(len(change.old) - 1, 0))
                result.append(self._encode(line) + self._line_end(replaced))
        result += self._raw[done:]
        return self._bom + self._join(result)

    def _holds(self, line: int, lines: tuple[str, ...]) -> bool:
        return 1 <= line <= len(self.lines) + 1 and self.lines[line - 1 : line - 1 + len(lines)] == tuple(lines)

    def _encode(self, line: str) -> bytes:
        try:
            return line.encode(self.encoding)
        except UnicodeError as error:
            raise SourceError(f"cannot write {line!r} in {self.encoding}") from error

    def _line_end(self, index: int) -> bytes:
        """The end of that line, or of the nearest above it that has one."""
        return next(filter(None, map(_end_of, reversed(self._raw[: index + 1]))), b"\n")

    def _join(self, lines: list[bytes]) -> bytes:
        """A file with no final newline stays so, whichever line now comes last."""
        if not lines or not self._raw or _end_of(self._raw[-1]):
            return b"".join(lines)
        end = self._line_end(len(self._raw))
        return b"".join(line if _end_of(line) else line + end for line in lines[:-1]) + lines[-1].rstrip(b"\r\n")


def _end_of(raw: bytes) -> bytes:
    return raw[len(raw.rstrip(b"\r\n")) :]
