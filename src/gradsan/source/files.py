"""The text that a piece of code was compiled from, or nothing: a quote is never a guess."""

import ast
import io
import linecache
import os
import time
import tokenize
from functools import cached_property, lru_cache
from types import CodeType

from gradsan.common.muting import muted_warnings
from gradsan.source.bytecode import nested_code
from gradsan.source.cells import cell_of

_STARTED = time.time()
# A file saved this shortly before gradsan was imported may have been read by Python earlier still.
_IMPORT_SECONDS = 600
# A notebook cell uses these without importing them itself.
_USUAL_NAMES = dict.fromkeys(("torch", "F", "nn", "init", "dist"), "torch") | {"np": "numpy", "numpy": "numpy"}


class SourceFile:
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        # Not `splitlines`, which also splits at form feeds and other characters that Python does not.
        self.lines = text.split("\n")
        with muted_warnings():
            self.tree = ast.parse(text, name)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @cached_property
    def packages(self) -> dict[str, str]:
        """The top-level package behind each imported name."""
        found = dict(_USUAL_NAMES)
        for node in ast.walk(self.tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                found[alias.asname or alias.name.partition(".")[0]] = package
        return found

    @cached_property
    def _compiled(self) -> set[object]:
        with muted_warnings():
            module = compile(self.text, self.name, "exec", dont_inherit=True)
        return {_signature(code) for code in nested_code(module)}

    def compiles_to(self, code: CodeType) -> bool:
        try:
            return _signature(code) in self._compiled
        except SyntaxError:
            return False

    def column(self, line: int, offset: int) -> int:
        """Python counts UTF-8 bytes from 0; people count characters from 1."""
        return len(self.lines[line - 1].encode()[:offset].decode(errors="ignore")) + 1


def source_of(code: CodeType) -> SourceFile | None:
    if cell := cell_of(code):
        return _parsed(cell.name, cell.text)
    try:
        status = os.stat(code.co_filename)
    except (OSError, ValueError):
        return _parsed(code.co_filename, "".join(linecache.getlines(code.co_filename)))
    file = _read(code.co_filename, status.st_mtime_ns, status.st_size)
    if file is None:
        return None
    changed = max(status.st_mtime, status.st_ctime)
    # pytest rewrites the modules that it imports, so their code never equals a fresh compilation.
    is_rewritten = any(name.startswith("@py") for name in code.co_names)
    is_settled = changed < _STARTED - (0 if is_rewritten else _IMPORT_SECONDS)
    return file if is_settled or _compiles_to(file, code) else None


@lru_cache(maxsize=512)
def _compiles_to(file: SourceFile, code: CodeType) -> bool:
    return file.compiles_to(code)


@lru_cache(maxsize=64)
def _read(path: str, _modified: int, _size: int) -> SourceFile | None:
    try:
        with open(path, "rb") as stream:
            data = stream.read()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        text = data.decode(encoding)
    except (OSError, SyntaxError, UnicodeError):
        return None
    return _parsed(path, text.replace("\r\n", "\n").replace("\r", "\n"))


@lru_cache(maxsize=64)
def _parsed(name: str, text: str) -> SourceFile | None:
    try:
        return SourceFile(name, text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def _signature(code: CodeType) -> object:
    literals = tuple(constant for constant in code.co_consts if isinstance(constant, int | float | str))
    return code.co_name, code.co_code, code.co_names, code.co_varnames, literals, tuple(code.co_positions())
