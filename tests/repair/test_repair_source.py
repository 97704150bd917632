"""Edits leave every other byte of a file as it was."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsan.findings.model import Change, Place, Remedy
from gradsan.repair.changes import changes_for
from gradsan.repair.source import SourceError, SourceFile

FILLERS = ["", "\f", "# é  ", "a = 'é\f'", "\fb  =  ( 1 ,2 )\t# x += y", "c = '\x85'"]
ENCODINGS = [("utf-8", b"", "#"), ("utf-8", b"\xef\xbb\xbf", "#"), ("latin-1", b"", "# coding: latin-1")]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    encoding=st.sampled_from(ENCODINGS),
    above=st.lists(st.sampled_from(FILLERS), max_size=4),
    below=st.lists(st.sampled_from(FILLERS[2:]), max_size=3),
    ends=st.lists(st.sampled_from(["\n", "\r\n"]), min_size=12, max_size=12),
    indent=st.sampled_from(["\t", "  ", "    "]),
    final_newline=st.booleans(),
    edit=st.sampled_from(
        [("out-of-place", ["x = x + y  # é"]), ("clone-before-write", ["x = x.clone()", "x += y  # é"])]
    ),
)
def test_other_bytes_stay(encoding, above, below, ends, indent, final_newline, edit):
    (codec, bom, first), (kind, new) = encoding, edit
    head = [first, *above, "while g(x):"]

    def build(middle):
        lines = [*head, ends[len(head)].join(indent + line for line in middle), *below]
        text = "".join(line + end for line, end in zip(lines, ends, strict=False))
        return bom + (text if final_newline else text.rstrip("\r\n")).encode(codec)

    if not below and not final_newline:
        ends[len(head)] = ends[len(head) - 1]
    data, line = build(["x += y  # é"]), len(head) + 1
    source = SourceFile(data)
    place = Place("f.py", line, len(indent) + 1, line, len(indent) + 7, source=(f"{indent}x += y  # é",))
    assert source.apply([]) == data
    assert source.apply(changes_for(Remedy("", kind, (place,)), lambda path: source)) == build(new)


@pytest.mark.parametrize(
    ("data", "change", "expected"),
    [
        (b"a\rb\r", (2, (), ("c",)), b"a\rc\rb\r"),
        (b"a\r\nb", (3, (), ("c",)), b"a\r\nb\r\nc"),
        (b"a\nb", (2, ("b",), ()), b"a"),
        (b"", (1, (), ("c",)), b"c\n"),
    ],
)
def test_line_ends(data, change, expected):
    assert SourceFile(data).apply([Change("f.py", *change)]) == expected


@pytest.mark.parametrize("changes", [[(1, ("b",), ())], [(9, (), ("c",))], [(2, ("a",), ())] * 2, [(2, (), ("中",))]])
def test_changes_that_do_not_fit(changes):
    with pytest.raises(SourceError):
        SourceFile(b"# coding: latin-1\na\n").apply(Change("f.py", *change) for change in changes)


@pytest.mark.parametrize("data", [b"\n\n\xff", b"# coding: nothing\n"])
def test_undecodable(data):
    with pytest.raises(SourceError):
        SourceFile(data)
