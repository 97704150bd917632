// Connects each graph of the page to its controls. Only what is unfolded is laid out.
"use strict";

class GraphViewer {
  static KEYS = { "+": "in", "=": "in", "-": "out", 0: "fit", f: "fault" };

  constructor(element, data) {
    const steps = [...(element.closest("article")?.querySelectorAll(".timeline li") ?? [])];
    const badges = data.events.map((node, at) => ({ node, number: at + 1, className: steps[at]?.className }));
    Object.assign(this, { element, unstored: data.unstored, selected: null, items: new Map() });
    this.canvas = element.querySelector(".canvas");
    this.stage = shape("g", {});
    this.canvas.replaceChildren(shape("svg", { role: "none" }, this.stage));
    this.model = new GraphModel(data);
    this.drawing = new GraphDrawing(this.model, element.dataset.graph, badges);
    this.camera = new GraphCamera(this.canvas, this.stage, () => this.pointAtFault());
    this.cursor = new GraphCursor(this.canvas, this.drawing);
    new GraphGestures(this.canvas, this.camera);
    this.connectControls();
    this.connectSearch();
    steps.forEach((step, at) => this.connectStep(step, data.events[at] ?? null));
    this.draw();
    this.camera.fit();
    if (this.model.fault !== null) this.reveal(this.model.fault);
    else {
      this.camera.goTo(this.cursor.item);
      this.say("Select a node for its line and saved tensors, or a module to unfold it.");
    }
    this.followSize();
  }

  connectControls() {
    const { model, camera, canvas, cursor } = this;
    const actions = {
      fault: () => model.fault === null || this.reveal(model.fault),
      fold: () => this.refold(() => model.foldAll()),
      unfold: () => this.refold((node) => model.unfoldLevel(node)),
      in: () => this.zoom(1.25),
      out: () => this.zoom(1 / 1.25),
      fit: () => camera.fit(),
    };
    for (const button of this.element.querySelectorAll("button")) button.addEventListener("click", actions[button.dataset.do]);
    canvas.addEventListener("click", ({ target }) => {
      const item = this.items.get(target.closest("[data-key]")?.dataset.key);
      if (item) this.activate(item);
    });
    canvas.addEventListener("focus", () => canvas.matches(":focus-visible") && camera.include(cursor.item));
    canvas.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const target = cursor.target(event.key), action = actions[GraphViewer.KEYS[event.key]];
      if (target) {
        cursor.moveTo(target);
        camera.include(target);
      } else if (action) action();
      else if (event.key === "Enter" || event.key === " ") this.activate(cursor.item);
      else return;
      event.preventDefault();
    });
  }

  connectSearch() {
    const input = this.element.querySelector("input"), output = this.element.querySelector("output");
    const count = () => {
      const matches = this.model.matches(input.value), isMissed = !matches.length && input.value.trim() !== "";
      const found = matches.length ? `${matches.length} found` : "";
      output.value = isMissed ? (this.unstored ? "none stored" : "no match") : found;
      if (isMissed && this.unstored) this.say(this.unstored);
      else this.describe();
      return matches;
    };
    input.addEventListener("input", count);
    input.addEventListener("keydown", (event) => {
      const matches = event.key === "Enter" && !event.isComposing ? count() : [];
      if (!matches.length) return;
      const at = matches.indexOf(this.selected), from = at < 0 && event.shiftKey ? 0 : at;
      const next = (from + (event.shiftKey ? -1 : 1) + matches.length) % matches.length;
      output.value = `${next + 1} of ${matches.length}`;
      this.reveal(matches[next]);
    });
  }

  connectStep(step, node) {
    if (node === null) return;
    step.tabIndex = 0;
    step.addEventListener("click", () => this.reveal(node));
    step.addEventListener("keydown", (event) => {
      if (event.target !== step || (event.key !== "Enter" && event.key !== " ")) return;
      event.preventDefault();
      this.reveal(node);
    });
  }

  // What is in the middle stays there when the window or the phone turns.
  followSize() {
    let before = this.camera.middle;
    new ResizeObserver(() => {
      const now = this.camera.middle;
      this.camera.panBy(now.x - before.x, now.y - before.y);
      before = now;
    }).observe(this.canvas);
  }

  draw() {
    const layout = layOutGraph(this.model.scene());
    // Of a frame, only the title can be acted on.
    const titles = layout.frames.map((frame) => {
      const width = Math.min(frame.width, 8 * frame.member.caption[0].length + 24);
      return { ...frame, frame, y: frame.y - 8, width, height: 16 };
    });
    this.items = new Map([...titles, ...layout.boxes].map((item) => [item.key, item]));
    this.faultBox = layout.boxes.find(({ member }) => GraphModel.holds(member, this.model.fault ?? -1));
    this.stage.replaceChildren(...this.drawing.picture(layout));
    this.camera.picture = layout;
    this.cursor.follow([...this.items.values()]);
    this.markSelected();
  }

  itemOf(member) {
    return this.items.get(GraphModel.keyOf(member));
  }

  // The node that must not move: the fault, unless the reader has left it for the selection or for another place.
  anchor() {
    const { model, camera } = this;
    const seen = [model.fault, this.selected].find((node) => {
      const item = node !== null && this.itemOf(model.boxOf(node));
      return item && camera.sees(item);
    });
    if (seen !== undefined) return seen;
    const distance = (box) => {
      const { x, y } = camera.pointOf(this.itemOf(box));
      return Math.hypot(x - camera.middle.x, y - camera.middle.y);
    };
    const [nearest] = model.boxes().sort((a, b) => distance(a) - distance(b));
    return nearest.start ?? nearest;
  }

  zoom(factor) {
    const item = this.itemOf(this.model.boxOf(this.anchor()));
    this.camera.zoomBy(factor, this.camera.pointOf(item));
    this.camera.settle();
    this.camera.include(item);
  }

  refold(change) {
    const node = this.anchor(), box = () => this.itemOf(this.model.boxOf(node));
    const point = this.camera.pointOf(box());
    change(node);
    this.draw();
    this.camera.put(box(), point);
    this.camera.settle();
    this.camera.include(box());
  }

  activate(item) {
    this.cursor.moveTo(item);
    if (GraphModel.isGroup(item.member)) this.toggle(item);
    else this.select(item.member);
  }

  // The group stays where it was clicked, and gives way only as far as that keeps the fault in view too.
  toggle(item) {
    const { camera } = this, point = camera.pointOf(item), sawFault = this.faultBox && camera.sees(this.faultBox);
    this.model.toggle(item.member);
    this.draw();
    const now = this.itemOf(item.member);
    camera.put(now, point);
    camera.include(now.frame ?? now);
    if (sawFault) camera.include(this.faultBox);
    camera.include(now);
  }

  reveal(node) {
    if (this.model.reveal(node)) this.draw();
    this.select(node);
    this.cursor.moveTo(this.itemOf(node));
    this.camera.goTo(this.itemOf(node));
  }

  select(node) {
    this.selected = node;
    this.markSelected();
    this.describe();
  }

  markSelected() {
    for (const box of this.stage.querySelectorAll(".box")) {
      const isSelected = box.dataset.key === `n${this.selected}`;
      box.classList.toggle("selected", isSelected);
      box.setAttribute("aria-selected", isSelected);
    }
  }

  describe() {
    const parts = this.selected === null ? [] : this.drawing.details(this.selected);
    this.element.querySelector(".details").replaceChildren(...parts);
  }

  say(text) {
    this.element.querySelector(".details").replaceChildren(tag("p", { class: "place" }, text));
  }

  // While the fault is out of view, its button shows the way.
  pointAtFault() {
    const button = this.element.querySelector("[data-do=fault]"), { camera, faultBox } = this;
    if (!button || !faultBox) return;
    const { x, y } = camera.pointOf(faultBox);
    button.classList.toggle("away", !camera.sees(faultBox));
    button.style.setProperty("--way", `${Math.atan2(y - camera.middle.y, x - camera.middle.x)}rad`);
  }
}

// A report may hold hundreds of graphs, so each waits until it scrolls into view or gets the focus.
{
  const graphs = JSON.parse(document.getElementById("graphs").textContent);
  const waiting = new Set(document.querySelectorAll(".viewer"));
  const start = (element) => waiting.delete(element) && new GraphViewer(element, graphs[element.dataset.graph]);
  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) if (isIntersecting) start(target);
  });
  for (const element of waiting) {
    observer.observe(element);
    (element.closest("article") ?? element).addEventListener("focusin", () => start(element));
  }
}
