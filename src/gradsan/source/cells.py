"""The notebook cells that code was compiled from. Each run of a cell is a cell of its own."""

import linecache
import weakref
from dataclasses import dataclass
from types import CodeType

from gradsan.history.values import Stack
from gradsan.source.bytecode import nested_code


@dataclass(frozen=True)
class Cell:
    # As the notebook shows it: `In[3]`.
    name: str
    text: str


# By id: code objects compare equal across runs, and a kernel gives the same text the same file name.
_by_code: dict[int, Cell] = {}
# For the cells that ran before gradsan was loaded.
_by_file: dict[str, Cell] = {}
_names: set[str] = set()


def add_code(code: CodeType, cell: Cell) -> None:
    _publish(cell)
    for each in nested_code(code):
        _by_code[id(each)] = cell
        weakref.finalize(each, _by_code.pop, id(each), None)


def add_file(file: str, cell: Cell) -> None:
    _publish(cell)
    _by_file[file] = cell


def _publish(cell: Cell) -> None:
    """Suggested edits read the text by name."""
    _names.add(cell.name)
    linecache.cache[cell.name] = len(cell.text), None, cell.text.splitlines(keepends=True), cell.name


def is_cell(name: str) -> bool:
    return name in _names


def cell_of(code: CodeType) -> Cell | None:
    return _by_code.get(id(code)) or _by_file.get(code.co_filename)


def running_cell(stack: Stack) -> Cell | None:
    """The cell whose run led to this call."""
    return cell_of(stack[-1].code) if stack else None
