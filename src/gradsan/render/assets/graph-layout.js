// Places boxes and edges with dagre. The page runs this, and so does `layout.py` for the SVG: it must not need a browser.
"use strict";

// Takes `boxes` as {key, parent, rows}, `frames` around them as {key, parent}, and `edges` as {from, to}.
// Gives them back with their other fields, each box and frame with its corner and size, and each edge with its path.
function layOutGraph({ boxes, frames, edges }) {
  const CHARACTER = 7.3, ROW = 15, PADDING = 9, LONGEST = 56;

  function measured(box) {
    const rows = box.rows.map((row) => [...row]).map((row, at) => ({
      text: row.length > LONGEST ? `${row.slice(0, LONGEST - 1).join("")}…` : row.join(""),
      x: PADDING,
      y: ROW * (at + 1) + 1,
    }));
    const width = Math.ceil(Math.max(1, ...rows.map((row) => row.text.length)) * CHARACTER + 2 * PADDING);
    return { ...box, rows, width, height: rows.length * ROW + PADDING };
  }

  function placed(item) {
    const { x, y, width, height } = graph.node(item.key);
    return { ...item, x: Math.round(x - width / 2), y: Math.round(y - height / 2), width, height };
  }

  function curve(points) {
    const at = ({ x, y }) => `${Math.round(x)} ${Math.round(y)}`;
    const middle = (a, b) => at({ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 });
    const bends = points.slice(1, -1).map((point, before) => `Q${at(point)} ${middle(point, points[before + 2])}`);
    return `M${at(points[0])}L${middle(points[0], points[1])}${bends.join("")}L${at(points.at(-1))}`;
  }

  const graph = new dagre.graphlib.Graph({ compound: true }), sized = boxes.map(measured);
  graph.setGraph({ nodesep: 18, edgesep: 12, ranksep: frames.length ? 26 : 32, marginx: 16, marginy: 20 });
  for (const { key } of frames) graph.setNode(key, {});
  for (const { key, width, height } of sized) graph.setNode(key, { width, height });
  for (const { key, parent } of [...frames, ...boxes]) if (parent) graph.setParent(key, parent);
  for (const { from, to } of edges) graph.setEdge(from, to, {});
  dagre.layout(graph);
  return {
    width: Math.ceil(graph.graph().width),
    height: Math.ceil(graph.graph().height),
    boxes: sized.map(placed),
    frames: frames.map(placed),
    edges: edges.map((edge) => ({ ...edge, path: curve(graph.edge(edge.from, edge.to).points) })),
  };
}
