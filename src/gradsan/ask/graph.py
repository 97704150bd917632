"""`gradsan.graph`: a picture of the graph behind a tensor."""

import os
from pathlib import Path

from gradsan.findings.graph import GraphData

_FRAME_HEIGHT = 640


class Graph:
    """A snapshot of a graph. It holds no tensor. Get one from `gradsan.graph()`."""

    def __init__(self, data: GraphData) -> None:
        self._data = data

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an interactive page (`.html`), a picture (`.svg`) or Graphviz source (`.dot`)."""
        from gradsan.render.dot import dot
        from gradsan.render.html import graph_page
        from gradsan.render.svg import svg

        render = {".html": graph_page, ".svg": svg, ".dot": dot}.get(Path(path).suffix.lower())
        if render is None:
            raise ValueError(f"cannot save a graph as {os.fspath(path)!r}: the name must end in .html, .svg or .dot")
        Path(path).write_text(render(self._data), "utf-8")

    def _repr_html_(self) -> str:
        from gradsan.render.html import graph_page, in_frame

        return in_frame(graph_page(self._data), "autograd graph", _FRAME_HEIGHT)

    def __repr__(self) -> str:
        nodes = self._data.nodes
        faults = sum(bool(node.fault) for node in nodes)
        size = f"{len(nodes):,} node{'s' * (len(nodes) != 1)}" + (f", {faults:,} broken" if faults else "")
        return f"<gradsan graph: {'; '.join([size, *self._data.notes])}>"


def graph(tensor: object) -> Graph:
    import torch

    from gradsan.ask.graph_capture import capture

    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"graph() takes a tensor, not {type(tensor).__name__}")
    return Graph(capture(tensor))
