// A graph's data, which of its groups are unfolded, and what a search finds in it.
"use strict";

// A member of a group is a node's number, or another group.
// The leaves that a report only lists are numbered after the nodes. They belong to no group, and show one at a time.
class GraphModel {
  // Layout time grows quickly with the number of boxes.
  static MOST_BOXES = 300;

  constructor({ nodes, listed, edges, lines, root }) {
    Object.assign(this, { nodes: [...nodes, ...listed], edges, lines, root });
    const within = (group) => group.members.filter(GraphModel.isGroup).flatMap((inner) => [inner, ...within(inner)]);
    this.groups = within(root);
    // Backward meets the newest fault first.
    const fault = nodes.findLastIndex((node) => node.fault);
    this.fault = fault < 0 ? null : fault;
    this.guest = null;
  }

  static isGroup(member) {
    return typeof member !== "number";
  }

  static keyOf(member) {
    return GraphModel.isGroup(member) ? `g${member.start}-${member.stop}` : `n${member}`;
  }

  static holds(member, node) {
    return GraphModel.isGroup(member) ? member.start <= node && node < member.stop : member === node;
  }

  boxes(group = this.root) {
    return group.members.flatMap((member) => (member.open ? this.boxes(member) : [member]));
  }

  // The node itself, or the folded group that hides it.
  boxOf(node) {
    return this.boxes().find((box) => GraphModel.holds(box, node)) ?? node;
  }

  toggle(group) {
    group.open = !group.open;
    this.makeRoomFor(group.start);
  }

  foldAll() {
    for (const group of this.groups) group.open = false;
  }

  // If there is no room for all, the groups nearest to the node come first.
  unfoldLevel(node) {
    const boxes = this.boxes(), distance = (group) => Math.max(group.start - node, node + 1 - group.stop, 0);
    let count = boxes.length;
    for (const group of boxes.filter(GraphModel.isGroup).sort((a, b) => distance(a) - distance(b)))
      group.open = (count += group.members.length - 1) <= GraphModel.MOST_BOXES;
  }

  // Unfolds the way to a node, and tells whether that changes the picture.
  reveal(node) {
    const closed = this.groups.filter((group) => GraphModel.holds(group, node) && !group.open), before = this.guest;
    for (const group of closed) group.open = true;
    if (closed.length) this.makeRoomFor(node);
    this.guest = this.nodes[node].listed ? node : null;
    return closed.length > 0 || this.guest !== before;
  }

  makeRoomFor(node) {
    if (this.boxes().length > GraphModel.MOST_BOXES)
      for (const group of this.groups) group.open &&= GraphModel.holds(group, node);
  }

  matches(query) {
    const words = query.trim().toLowerCase();
    return [...this.nodes.keys()].filter((at) => {
      const node = this.nodes[at], line = this.lines[node.line];
      const texts = [node.name, node.module, line && `${line.file}:${line.line}`, line?.text];
      return words && texts.some((text) => text?.toLowerCase().includes(words));
    });
  }

  // What is unfolded, for `layOutGraph`.
  scene() {
    const { isGroup, keyOf } = GraphModel, boxes = [], frames = [], edges = new Map();
    const owners = new Array(this.root.stop);
    const add = (member, parent) => {
      const key = keyOf(member), [title, ...facts] = (isGroup(member) ? member : this.nodes[member]).caption;
      if (member.open) {
        frames.push({ key, parent, member });
        for (const inner of member.members) add(inner, key);
      } else {
        boxes.push({ key, parent, member, rows: [isGroup(member) ? `+ ${title}` : (title ?? ""), ...facts] });
        owners.fill(key, member.start ?? member, member.stop ?? member + 1);
      }
    };
    for (const member of this.root.members) add(member);
    for (const [source, target, broken] of this.edges) {
      const from = owners[source], to = owners[target], pair = `${from} ${to}`;
      if (from !== to && (broken || !edges.has(pair))) edges.set(pair, { from, to, kind: broken ? "broken" : "" });
    }
    if (this.guest !== null) {
      add(this.guest);
      const { near, later } = this.nodes[this.guest], ends = [keyOf(this.guest), owners[near]];
      const [from, to] = later ? ends.reverse() : ends;
      if (from && to) edges.set("guest", { from, to, kind: "gap" });
    }
    return { boxes, frames, edges: [...edges.values()] };
  }
}
