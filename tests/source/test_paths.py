"""Which statement may read a value next, on any path through a function."""

import ast
from textwrap import indent

import pytest

from gradsan.source.files import parsed
from gradsan.source.paths import paths_in


@pytest.mark.parametrize(
    ("body", "is_read"),
    [
        ("here()\nif c:\n    x = 1\ng(x)", True),
        ("here()\nif c:\n    x = 1\nelse:\n    x = 2\ng(x)", False),
        ("if c:\n    here()\nelse:\n    g(x)", False),
        ("if c:\n    here()\n    return\ng(x)", False),
        ("while c:\n    g(x)\n    here()", True),
        ("while c:\n    g(x)\n    here()\n    break", False),
        ("for i in c:\n    g(x)\n    if i:\n        here()\n        continue\n    x = 1", True),
        ("for x in c:\n    g(x)\n    here()", False),
        ("for x in c:\n    here()\ng(x)", True),
        ("for i in x:\n    here()", False),
        ("try:\n    here()\n    return 1\nfinally:\n    g(x)", True),
        ("here()\nmatch c:\n    case 1:\n        x = 1\n    case 2:\n        g(x.shape)", True),
        ("here()\nx += 1", True),
        ("here()\nx: int\ng(x)", True),
        ("here()\nwith c as x:\n    g(x)", False),
        ("here()\ng([x for x in c], lambda x: x, c.x, x=1)", False),
        ("def inner():\n    return x\nhere()", True),
        ("here()\ndef inner(x):\n    return x", False),
        ("here()\nreturn " + "c + " * 900 + "x", True),
    ],
    ids=lambda value: str(value)[:60],
)
def test_next_read(body, is_read):
    file = parsed("train.py", f"def f(c, x):\n{indent(body, '    ')}\n")
    [here] = [node for node in file.nodes(ast.Expr) if ast.unparse(node) == "here()"]
    assert (paths_in(file, file.tree.body[0]).next_read("x", here) is not None) == is_read
