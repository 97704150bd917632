"""Tells `source.cells` which cell each piece of code that IPython compiles comes from."""

import ast
import linecache
from collections.abc import Callable
from typing import Any

from gradsan.source import cells
from gradsan.source.cells import Cell

_CELL = "_gradsan_cell"


def follow_cells(shell: Any) -> Callable[[], None]:
    """Returns how to stop. File names stay as they are, because the notebook's debugger knows cells by them."""
    compiler = shell.compile
    plain: Any = type(compiler)
    for file, number in getattr(compiler, "_filename_map", {}).items():
        cells.add_file(file, Cell(f"In[{number}]", "".join(linecache.getlines(file))))

    def ast_parse(self: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        tree = plain.ast_parse(self, source, *args, **kwargs)
        # Not `execution_count`, which has moved on by the time that a magic such as `%%time` parses its body.
        cell = Cell(f"In[{len(shell.history_manager.input_hist_raw) - 1}]", source)
        # IPython compiles the statements one by one, and magics parse other text in between.
        for statement in _parts(tree):
            setattr(statement, _CELL, cell)
            if isinstance(statement, ast.Expr):
                setattr(statement.value, _CELL, cell)
        return tree

    def call(self: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        code = plain.__call__(self, source, *args, **kwargs)
        if cell := next((getattr(part, _CELL) for part in _parts(source) if hasattr(part, _CELL)), None):
            cells.add_code(code, cell)
        return code

    # Python looks `__call__` up on the class.
    compiler.__class__ = type(plain.__name__, (plain,), {"ast_parse": ast_parse, "__call__": call})
    return lambda: setattr(compiler, "__class__", plain)


def _parts(tree: object) -> list[ast.AST]:
    body = getattr(tree, "body", [])
    return body if isinstance(body, list) else [body]
