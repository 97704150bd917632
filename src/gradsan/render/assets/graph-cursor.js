// The box that keys act on. The canvas holds the focus, so a graph is one tab stop and a redraw cannot lose it.
"use strict";

class GraphCursor {
  constructor(canvas, drawing) {
    Object.assign(this, { canvas, drawing, items: [], item: null });
  }

  // After a redraw. If its box is gone, the cursor goes to the one that hides it.
  follow(items) {
    const old = this.item, node = old && (old.member.start ?? old.member);
    const middle = (item) => item.y + item.height / 2;
    this.items = [...items].sort((a, b) => Math.round(middle(a) / 4) - Math.round(middle(b) / 4) || a.x - b.x);
    const same = items.find((item) => item.member === old?.member);
    this.moveTo(same ?? items.find(({ member }) => !member.open && GraphModel.holds(member, node)) ?? this.items[0]);
  }

  moveTo(item) {
    this.item = item;
    const id = this.drawing.idOf(item.key);
    this.canvas.querySelector(".current")?.classList.remove("current");
    document.getElementById(id).classList.add("current");
    this.canvas.setAttribute("aria-activedescendant", id);
  }

  // Left and right go in reading order, and so reach every box. Up and down go to the nearest that way.
  target(key) {
    const { items, item } = this, at = items.indexOf(item);
    const nearest = (sign) => {
      const gap = (other) => (sign > 0 ? other.y - item.y - item.height : item.y - other.y - other.height);
      const cost = (other) => gap(other) + Math.abs(other.x + other.width / 2 - item.x - item.width / 2) / 2;
      return items.filter((other) => gap(other) >= 0).sort((a, b) => cost(a) - cost(b))[0] ?? item;
    };
    return {
      ArrowLeft: () => items[at - 1] ?? item,
      ArrowRight: () => items[at + 1] ?? item,
      ArrowUp: () => nearest(-1),
      ArrowDown: () => nearest(1),
      Home: () => items[0],
      End: () => items.at(-1),
    }[key]?.();
  }
}
