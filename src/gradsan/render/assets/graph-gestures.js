// Dragging, pinching and the wheel. None of them may keep a reader from scrolling a long report.
"use strict";

class GraphGestures {
  // A hand that moves less than this many pixels means to keep still.
  static SLACK = 5;
  static WHEEL_SLACK = 12;
  // Where the pointer was last moved to, and how far the page was scrolled then.
  static aim = null;

  static {
    addEventListener("pointermove", ({ screenX: x, screenY: y }) => {
      if (!this.aim || Math.hypot(x - this.aim.x, y - this.aim.y) > this.WHEEL_SLACK) this.aim = { x, y, scrollY };
    });
    addEventListener("pointerdown", ({ screenX: x, screenY: y }) => (this.aim = { x, y, scrollY }));
    // A notebook's frame cannot see the page around it scroll.
    document.documentElement.addEventListener("pointerleave", () => (this.aim = null));
  }

  constructor(canvas, camera) {
    Object.assign(this, { canvas, camera, pointers: new Map(), isDragging: false });
    canvas.addEventListener("pointerdown", (event) => this.press(event));
    canvas.addEventListener("pointermove", (event) => this.move(event));
    for (const name of ["pointerup", "pointercancel", "pointerleave"])
      canvas.addEventListener(name, (event) => this.pointers.delete(event.pointerId));
    canvas.addEventListener("click", (event) => this.isDragging && event.stopImmediatePropagation(), { capture: true });
    canvas.addEventListener("wheel", (event) => this.turn(event), { passive: false });
    // One finger may scroll the page, by `touch-action`. Two are always the graph's.
    canvas.addEventListener("touchmove", (event) => {
      if (event.targetTouches.length > 1 && event.cancelable) event.preventDefault();
    }, { passive: false });
  }

  pointOf({ clientX, clientY }) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return { x: clientX - left - this.canvas.clientLeft, y: clientY - top - this.canvas.clientTop };
  }

  press(event) {
    if (event.button > 1) return;
    this.pointers.set(event.pointerId, this.pointOf(event));
    this.isDragging = this.pointers.size > 1;
  }

  move(event) {
    const from = this.pointers.get(event.pointerId), to = this.pointOf(event);
    const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
    if (!from || (!this.isDragging && distance(from, to) < GraphGestures.SLACK)) return;
    // Not before: capturing would take a plain click away from its box.
    this.canvas.setPointerCapture(event.pointerId);
    this.isDragging = true;
    const other = [...this.pointers.values()].find((point) => point !== from), share = this.pointers.size;
    this.pointers.set(event.pointerId, to);
    this.camera.panBy((to.x - from.x) / share, (to.y - from.y) / share);
    if (other && distance(from, other))
      this.camera.zoomBy(distance(to, other) / distance(from, other), { x: (to.x + other.x) / 2, y: (to.y + other.y) / 2 });
  }

  // The page keeps the wheel if the graph has only scrolled under the pointer, or can zoom no further.
  turn(event) {
    // A pinch on a touchpad comes as small turns with Ctrl.
    const isAsked = event.ctrlKey || event.metaKey;
    if (!isAsked && GraphGestures.aim?.scrollY !== scrollY) return;
    const unit = [1, 33, 400][event.deltaMode], isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    const turn = Math.min(Math.max(event.deltaY * unit * (isAsked ? 4 : 1), -150), 150);
    if (isSideways) this.camera.panBy(-event.deltaX * unit, 0);
    if (isSideways || this.camera.zoomBy(2 ** (-turn / 300), this.pointOf(event)) || isAsked) event.preventDefault();
  }
}
