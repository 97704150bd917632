"""The text that a piece of code was compiled from, or nothing: a quote is never a guess."""

import ast
import io
import linecache
import os
import time
import tokenize
from collections import defaultdict
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from operator import attrgetter
from types import CodeType
from typing import Any, TypeVar

from gradsan.common.collector import collector_paused
from gradsan.common.muting import muted_warnings
from gradsan.source.bytecode import CodeKey, nested_code
from gradsan.source.cells import cell_of

Node = TypeVar("Node", bound=ast.AST)
_POSITION = attrgetter("lineno", "col_offset")
_STARTED = time.time()
# A file saved this shortly before gradsan was imported may have been read by Python earlier still.
_IMPORT_SECONDS = 600
# A notebook cell uses these without importing them itself.
_USUAL_NAMES = dict.fromkeys(("torch", "F", "nn", "init", "dist"), "torch") | {"np": "numpy", "numpy": "numpy"}


class SourceFile:
    """Parsed and walked once. Later questions go to its tables, since a walk of 10,000 lines takes 0.1 s."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        # Not `splitlines`, which also splits at form feeds and other characters that Python does not.
        self.lines = text.split("\n")
        with muted_warnings():
            self.tree = ast.parse(text, name)
        self.parents: dict[ast.AST, ast.AST] = {}
        self._by_kind: dict[type, list[Any]] = defaultdict(list)
        self._in_order: dict[type, list[Any]] = {}
        pending: list[ast.AST] = [self.tree]
        for node in pending:
            self._by_kind[type(node)].append(node)
            for field in _child_fields(node._fields):
                value = getattr(node, field)
                for child in value if type(value) is list else (value,):
                    if isinstance(child, ast.AST):
                        self.parents[child] = node
                        pending.append(child)

    def nodes(self, kind: type[Node]) -> list[Node]:
        """The nodes of exactly this kind, in source order."""
        if kind not in self._in_order:
            self._in_order[kind] = sorted(self._by_kind[kind], key=_POSITION)
        return self._in_order[kind]

    def spelled(self, word: str) -> list[ast.Name | ast.arg | ast.Attribute]:
        """The variables, parameters and attributes of that name, in source order."""
        return sorted(self._by_word.get(word, ()), key=_POSITION)

    @cached_property
    def _by_word(self) -> dict[str, list[Any]]:
        found = defaultdict(list)
        for kind, field in ((ast.Name, "id"), (ast.arg, "arg"), (ast.Attribute, "attr")):
            for node in self._by_kind[kind]:
                found[getattr(node, field)].append(node)
        return found

    @cached_property
    def packages(self) -> dict[str, str]:
        """The top-level package behind each imported name."""
        found = dict(_USUAL_NAMES)
        for alias in self.nodes(ast.alias):
            package = (getattr(self.parents[alias], "module", None) or alias.name).partition(".")[0]
            found[alias.asname or alias.name.partition(".")[0]] = package
        return found

    @cached_property
    def _compiled(self) -> dict[tuple[str, int], list[CodeType]]:
        found = defaultdict(list)
        # From the text, since Python refuses to compile a tree that is as deep as a text may be.
        with muted_warnings(), suppress(SyntaxError):
            for code in nested_code(compile(self.text, self.name, "exec", dont_inherit=True)):
                found[code.co_name, code.co_firstlineno].append(code)
        return found

    def compiles_to(self, code: CodeType) -> bool:
        return _signature(code) in map(_signature, self._compiled.get((code.co_name, code.co_firstlineno), ()))

    def column(self, line: int, offset: int) -> int:
        """Python counts UTF-8 bytes from 0; people count characters from 1."""
        return len(self.lines[line - 1].encode()[:offset].decode(errors="ignore")) + 1


@cache
def _child_fields(fields: tuple[str, ...]) -> list[str]:
    """Not those that hold only a word, or an operator that all nodes share."""
    return [field for field in fields if field not in {"id", "attr", "ctx", "op", "kind", "type_comment"}]


def source_of(code: CodeType) -> SourceFile | None:
    if cell := cell_of(code):
        return parsed(cell.name, cell.text)
    try:
        status = os.stat(code.co_filename)
    except (OSError, ValueError):
        return parsed(code.co_filename, "".join(linecache.getlines(code.co_filename)))
    file = _read(code.co_filename, status.st_mtime_ns, status.st_size)
    if file is None:
        return None
    return file if _is_source(file, CodeKey(code), max(status.st_mtime, status.st_ctime)) else None


@lru_cache(maxsize=512)
def _is_source(file: SourceFile, key: CodeKey, changed: float) -> bool:
    # pytest rewrites the modules that it imports, so their code never equals a fresh compilation.
    is_rewritten = any(name.startswith("@py") for name in key.code.co_names)
    return changed < _STARTED - (0 if is_rewritten else _IMPORT_SECONDS) or file.compiles_to(key.code)


@lru_cache(maxsize=64)
def _read(path: str, _modified: int, _size: int) -> SourceFile | None:
    try:
        with open(path, "rb") as stream:
            data = stream.read()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        text = data.decode(encoding)
    except (OSError, SyntaxError, UnicodeError):
        return None
    return parsed(path, text.replace("\r\n", "\n").replace("\r", "\n"))


@lru_cache(maxsize=64)
def parsed(name: str, text: str) -> SourceFile | None:
    """None if the text is empty, or is not Python."""
    try:
        with collector_paused():
            return SourceFile(name, text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def _signature(code: CodeType) -> object:
    literals = tuple(constant for constant in code.co_consts if isinstance(constant, int | float | str))
    return code.co_name, code.co_code, code.co_names, code.co_varnames, literals, code.co_linetable
