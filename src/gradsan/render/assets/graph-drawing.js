// Turns a layout into SVG, and a node into its details.
"use strict";

class GraphDrawing {
  // `badges` are the timeline's events, as {node, number, className}.
  constructor(model, name, badges) {
    Object.assign(this, { model, name, badges });
  }

  // Ids are the page's, which may hold many graphs.
  idOf(key) {
    return `graph-${this.name}-${key}`;
  }

  picture({ boxes, frames, edges }) {
    const id = this.idOf("arrow");
    const arrow = { id, refX: 7, refY: 3.5, markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse", orient: "auto" };
    return [
      shape("marker", arrow, shape("path", { d: "M0 0L7 3.5L0 7z" })),
      ...edges.map(({ kind, path }) => shape("path", { class: `edge ${kind}`, d: path, "marker-end": `url(#${id})` })),
      ...frames.map((frame) => this.frame(frame)),
      ...boxes.map((box) => this.box(box)),
    ];
  }

  item(key, member) {
    const state = GraphModel.isGroup(member) ? { "aria-expanded": member.open } : {};
    return { id: this.idOf(key), role: "treeitem", "data-key": key, ...state };
  }

  frame({ key, member, x, y, width, height }) {
    const title = shape("text", { x: x + 6, y: y + 4, ...this.item(key, member) }, `− ${member.caption[0]}`);
    return shape("g", { class: "cluster" }, shape("rect", { x, y, width, height, rx: 8 }), title);
  }

  box({ key, member, rows, x, y, width, height }) {
    const isGroup = GraphModel.isGroup(member);
    const nodes = isGroup ? this.model.nodes.slice(member.start, member.stop) : [this.model.nodes[member]];
    const classes = ["box", isGroup ? "folded" : nodes[0].kind];
    if (nodes.some((node) => node.fault)) classes.push("broken");
    if (!isGroup && (nodes[0].omitted || nodes[0].listed)) classes.push("partial");
    const badges = this.badges.filter(({ node }) => node === member).map(({ number, className }, rank) => {
      const badge = { class: `badge ${className}`, transform: `translate(${width - 20 * rank} 0)` };
      return shape("g", badge, shape("circle", { r: 9 }), shape("text", { y: 4 }, number));
    });
    return shape(
      "g",
      { class: classes.join(" "), transform: `translate(${x} ${y})`, ...this.item(key, member) },
      shape("rect", { width, height, rx: 6 }),
      shape("rect", { class: "ring", x: -5, y: -5, width: width + 10, height: height + 10, rx: 10 }),
      ...rows.map(({ text, ...place }) => shape("text", place, text)),
      ...badges,
    );
  }

  details(at) {
    const node = this.model.nodes[at], line = this.model.lines[node.line];
    const where = line && `${line.file}:${line.line}${line.inferred ? " (inferred)" : ""}`;
    const omitted = node.omitted && `neighbours left out: ${node.omitted}`;
    const facts = [node.description, where, line?.function, node.module, omitted].filter(Boolean).join(" · ");
    const parts = [tag("p", {}, tag("b", {}, node.name ?? ""), " ", tag("span", { class: "place" }, facts))];
    if (line?.text) {
      // Columns count characters, not UTF-16 units.
      const text = [...line.text], start = (line.column ?? 1) - 1, end = (line.end_column ?? text.length + 1) - 1;
      const cut = (...range) => text.slice(...range).join("");
      const row = [tag("b", {}, line.line), cut(0, start).trimStart(), tag("mark", {}, cut(start, end)), cut(end)];
      parts.push(tag("pre", {}, tag("span", { class: "row" }, ...row)));
    }
    for (const [text, state] of node.saved) parts.push(tag("p", { class: state === "kept" ? "" : "bad" }, `saves ${text}`));
    if (node.fault && node.saved.every(([, state]) => state === "kept")) parts.push(tag("p", { class: "bad" }, node.fault));
    if (node.listed) parts.push(tag("p", {}, "It is in the graph, but far from the fault: the nodes in between are not stored."));
    return parts;
  }
}
