// Draws the page's graphs. Only what is unfolded is laid out. Text enters the page through text nodes alone.
"use strict";

const MOST_BOXES = 300;
const CHARACTER = 7.3, ROW = 15, PADDING = 9, LONGEST = 56;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const tag = (name, attributes, ...children) => fill(document.createElement(name), attributes, children);
const shape = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

function onActivate(element, action) {
  element.setAttribute("tabindex", 0);
  element.addEventListener("click", action);
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    action();
  });
  return element;
}

// A member of a group is a node's number, or another group.
const isGroup = (member) => typeof member !== "number";
const keyOf = (member) => (isGroup(member) ? `g${member.start}-${member.stop}` : `n${member}`);
const holds = (group, node) => group.start <= node && node < group.stop;
const groupsIn = (group) => group.members.filter(isGroup).flatMap((inner) => [inner, ...groupsIn(inner)]);
const boxesIn = (group) => group.members.flatMap((member) => (member.open ? boxesIn(member) : [member]));

function curve(points) {
  const middle = (a, b) => `${(a.x + b.x) / 2} ${(a.y + b.y) / 2}`;
  const bends = points.slice(1, -1).map((point, at) => `Q${point.x} ${point.y} ${middle(point, points[at + 2])}`);
  return `M${points[0].x} ${points[0].y}L${middle(points[0], points[1])}${bends.join("")}L${points.at(-1).x} ${points.at(-1).y}`;
}

class Viewer {
  constructor(element, data) {
    Object.assign(this, data);
    this.element = element;
    this.canvas = element.querySelector(".canvas");
    this.groups = groupsIn(this.root);
    this.steps = [...(element.closest("article")?.querySelectorAll(".timeline li") ?? [])];
    this.scale = 1;
    this.connect();
    this.draw();
    this.zoom(Math.max(this.fittingScale(), 0.85));
    const fault = this.nodes.findLastIndex((node) => node.fault);
    if (fault >= 0) this.reveal(fault);
    else {
      this.centre(boxesIn(this.root)[0]);
      this.show(tag("p", { class: "place" }, "Select a node for its line and saved tensors, or a module to unfold it."));
    }
  }

  connect() {
    const actions = {
      fold: () => this.refold(this.groups, false),
      unfold: () => this.unfoldLevel(),
      in: () => this.zoom(this.scale * 1.25),
      out: () => this.zoom(this.scale / 1.25),
      fit: () => this.zoom(this.fittingScale()),
    };
    for (const button of this.element.querySelectorAll("button")) button.onclick = actions[button.dataset.do];
    this.element.querySelector("input").onkeydown = (event) => event.key === "Enter" && this.find(event.target.value);
    this.canvas.onpointermove = (event) => {
      if (event.buttons === 1 && event.pointerType === "mouse" && event.target !== this.canvas)
        this.canvas.scrollBy(-event.movementX, -event.movementY);
    };
    this.events.forEach((node, at) => node === null || onActivate(this.steps[at], () => this.reveal(node)));
  }

  layOut(boxes) {
    const layout = new dagre.graphlib.Graph({ compound: true });
    layout.setGraph({ nodesep: 18, edgesep: 12, ranksep: this.groups.some((g) => g.open) ? 26 : 32, marginx: 16, marginy: 20 });
    const add = (group) => {
      for (const member of group.members) {
        layout.setNode(keyOf(member), member.open ? { member } : this.measure(member));
        if (group !== this.root) layout.setParent(keyOf(member), keyOf(group));
        if (member.open) add(member);
      }
    };
    add(this.root);
    const owners = new Array(this.nodes.length);
    for (const box of boxes) owners.fill(keyOf(box), box.start ?? box, box.stop ?? box + 1);
    for (const [source, target, broken] of this.edges) {
      const [from, to] = [owners[source], owners[target]];
      if (from !== to) layout.setEdge(from, to, { broken: broken || layout.edge(from, to)?.broken });
    }
    dagre.layout(layout);
    return layout;
  }

  measure(member) {
    const caption = (isGroup(member) ? member : this.nodes[member]).caption;
    const rows = caption.map((row) => (row.length > LONGEST ? `${row.slice(0, LONGEST - 1)}…` : row));
    if (isGroup(member)) rows[0] = `+ ${rows[0]}`;
    const width = Math.max(1, ...rows.map((row) => row.length)) * CHARACTER + 2 * PADDING;
    return { member, rows, width, height: rows.length * ROW + PADDING };
  }

  draw() {
    const layout = (this.layout = this.layOut(boxesIn(this.root)));
    const placed = layout.nodes().map((key) => layout.node(key));
    const id = `arrow-${this.element.dataset.graph}`;
    const arrow = { id, refX: 7, refY: 3.5, markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse", orient: "auto" };
    const edges = layout.edges().map((key) => layout.edge(key));
    this.picture = shape(
      "svg",
      { viewBox: `0 0 ${layout.graph().width} ${layout.graph().height}` },
      shape("marker", arrow, shape("path", { d: "M0 0L7 3.5L0 7z" })),
      ...edges.map(({ broken, points }) =>
        shape("path", { class: broken ? "edge broken" : "edge", d: curve(points), "marker-end": `url(#${id})` }),
      ),
      ...placed.filter(({ member }) => member.open).map((cluster) => this.drawCluster(cluster)),
      ...placed.filter(({ member }) => !member.open).map((box) => this.drawBox(box)),
    );
    this.canvas.replaceChildren(this.picture);
    this.resize();
    this.markSelected();
  }

  drawCluster({ member, x, y, width, height }) {
    const place = { x: x - width / 2, y: y - height / 2 };
    const title = { x: place.x + 6, y: place.y + 4, role: "button", "aria-expanded": true, "data-key": keyOf(member) };
    const label = onActivate(shape("text", title, `− ${member.caption[0]}`), () => this.toggle(member));
    return shape("g", { class: "cluster" }, shape("rect", { ...place, width, height, rx: 8 }), label);
  }

  drawBox({ member, rows, x, y, width, height }) {
    const nodes = isGroup(member) ? this.nodes.slice(member.start, member.stop) : [this.nodes[member]];
    const classes = ["box", isGroup(member) ? "folded" : nodes[0].kind];
    if (nodes.some((node) => node.fault)) classes.push("broken");
    if (!isGroup(member) && nodes[0].omitted) classes.push("partial");
    const transform = `translate(${x - width / 2} ${y - height / 2})`;
    const box = shape(
      "g",
      { class: classes.join(" "), transform, role: "button", "data-key": keyOf(member) },
      shape("rect", { width, height, rx: 6 }),
      ...rows.map((row, at) => shape("text", { x: PADDING, y: ROW * (at + 1) + 1 }, row)),
    );
    const events = [...this.events.keys()].filter((at) => this.events[at] === member);
    events.forEach((at, rank) => {
      const badge = { class: `badge ${this.steps[at].className}`, transform: `translate(${width - 20 * rank} 0)` };
      box.append(shape("g", badge, shape("circle", { r: 9 }), shape("text", { y: 4 }, at + 1)));
    });
    return onActivate(box, () => (isGroup(member) ? this.toggle(member) : this.select(member)));
  }

  toggle(group) {
    group.open = !group.open;
    this.makeRoomFor(group.start);
    this.draw();
    this.centre(group);
    this.picture.querySelector(`[data-key="${keyOf(group)}"]`).focus({ preventScroll: true });
  }

  // Layout time grows quickly with the number of boxes.
  makeRoomFor(node) {
    if (boxesIn(this.root).length > MOST_BOXES) for (const group of this.groups) group.open &&= holds(group, node);
  }

  refold(groups, open) {
    for (const group of groups) group.open = open;
    this.draw();
    this.centre(boxesIn(this.root)[0]);
  }

  unfoldLevel() {
    const boxes = boxesIn(this.root);
    let count = boxes.length;
    this.refold(boxes.filter((box) => isGroup(box) && (count += box.members.length - 1) <= MOST_BOXES), true);
  }

  find(query) {
    const words = query.trim().toLowerCase();
    const matches = [...this.nodes.keys()].filter((at) => {
      const node = this.nodes[at], line = this.lines[node.line];
      const texts = [node.name, node.module, line && `${line.file}:${line.line}`, line?.text];
      return words && texts.some((text) => text?.toLowerCase().includes(words));
    });
    const next = Math.max(matches.findIndex((at) => at > (this.selected ?? -1)), 0);
    this.element.querySelector("output").value = matches.length ? `${next + 1} of ${matches.length}` : "no match";
    if (matches.length) this.reveal(matches[next]);
  }

  reveal(node) {
    const closed = this.groups.filter((group) => holds(group, node) && !group.open);
    for (const group of closed) group.open = true;
    if (closed.length) {
      this.makeRoomFor(node);
      this.draw();
    }
    this.select(node);
    this.centre(node);
  }

  select(at) {
    const node = this.nodes[at], line = this.lines[node.line];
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
    this.selected = at;
    this.markSelected();
    this.show(...parts);
  }

  markSelected() {
    for (const box of this.picture.querySelectorAll(".box"))
      box.classList.toggle("selected", box.dataset.key === `n${this.selected}`);
  }

  show(...parts) {
    this.element.querySelector(".details").replaceChildren(...parts);
  }

  // A tall group is shown from its top.
  centre(member) {
    const { x, y, height } = this.layout.node(keyOf(member)), canvas = this.canvas;
    const top = Math.min(y * this.scale - canvas.clientHeight / 2, (y - height / 2) * this.scale - 30);
    canvas.scrollTo(x * this.scale - canvas.clientWidth / 2, top);
  }

  fittingScale() {
    const { width, height } = this.layout.graph();
    return Math.min(1, (this.canvas.clientWidth - 2) / width, (this.canvas.clientHeight - 2) / height);
  }

  zoom(scale) {
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.canvas, before = this.scale;
    this.scale = Math.min(Math.max(scale, 0.02), 3);
    this.resize();
    const moved = (offset, size) => ((offset + size / 2) * this.scale) / before - size / 2;
    this.canvas.scrollTo(moved(scrollLeft, clientWidth), moved(scrollTop, clientHeight));
  }

  resize() {
    const { width, height } = this.layout.graph();
    fill(this.picture, { width: width * this.scale, height: height * this.scale }, []);
  }
}

// A report may hold hundreds of graphs, so each waits until it scrolls into view.
const graphs = JSON.parse(document.getElementById("graphs").textContent);
const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    observer.unobserve(target);
    new Viewer(target, graphs[target.dataset.graph]);
  }
});
for (const element of document.querySelectorAll(".viewer")) observer.observe(element);
