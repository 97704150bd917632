"""The words on a graph's boxes, the same in every format."""

import re

from gradsan.common.units import size_words
from gradsan.findings.graph import GraphData, GraphNode, Saved
from gradsan.render.folding import Group
from gradsan.render.text import harmless


def saved_words(saved: Saved) -> str:
    parts = [saved.description, size_words(saved.size) if saved.description else ""]
    return f"{saved.name}: " + ", ".join(filter(None, [*parts, "" if saved.state == "kept" else saved.state]))


def node_caption(graph: GraphData, node: GraphNode) -> list[str]:
    """The name, where it comes from, then what it saves."""
    line = graph.line_of(node)
    file = re.split(r"[/\\]", line.file)[-1] if line else ""
    where = f"{file}:{line.line}{'?' * line.inferred}" if line and node.kind != "leaf" else ""
    name = node.name.removeprefix(f"{node.module}.")
    size = sum(saved.size for saved in node.saved)
    facts = " · ".join(filter(None, [where, node.description, f"saves {size_words(size)}" if size else ""]))
    return [harmless(text) for text in (name, facts, node.fault.replace("`", "")) if text]


def group_caption(graph: GraphData, group: Group) -> list[str]:
    nodes = graph.nodes[group.start : group.stop]
    size = sum(saved.size for node in nodes for saved in node.saved)
    faults = sum(bool(node.fault) for node in nodes)
    facts = [f"{len(nodes):,} nodes", f"saves {size_words(size)}" * bool(size), f"{faults:,} broken" * bool(faults)]
    return [harmless(group.label), " · ".join(filter(None, facts))]


def details(graph: GraphData, node: GraphNode) -> list[str]:
    """For formats that cannot show them on selection."""
    line = graph.line_of(node)
    source = [line.text.strip()] if line and line.text and node.kind != "leaf" else []
    return [harmless(text) for text in (*source, *map(saved_words, node.saved))]
