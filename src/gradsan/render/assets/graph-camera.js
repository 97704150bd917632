// Which part of the picture shows. Areas are the picture's, as {x, y, width, height}; points are the canvas's.
"use strict";

class GraphCamera {
  static LARGEST = 3;
  static MARGIN = 24;

  constructor(canvas, stage, onMove) {
    Object.assign(this, { canvas, stage, onMove, x: 0, y: 0, scale: 1, picture: { width: 1, height: 1 } });
  }

  get middle() {
    return { x: this.canvas.clientWidth / 2, y: this.canvas.clientHeight / 2 };
  }

  get fittingScale() {
    const { clientWidth, clientHeight } = this.canvas;
    return Math.min(1, clientWidth / this.picture.width, clientHeight / this.picture.height) || 1;
  }

  pointOf({ x, y, width, height }) {
    return { x: this.x + (x + width / 2) * this.scale, y: this.y + (y + height / 2) * this.scale };
  }

  sees(area) {
    const { x, y } = this.pointOf(area);
    return x >= 0 && x <= this.canvas.clientWidth && y >= 0 && y <= this.canvas.clientHeight;
  }

  // The picture cannot be pushed out of sight.
  panBy(right, down) {
    const held = (offset, size, room) => Math.min(Math.max(offset, 80 - size * this.scale), room - 80);
    this.x = held(this.x + right, this.picture.width, this.canvas.clientWidth);
    this.y = held(this.y + down, this.picture.height, this.canvas.clientHeight);
    this.stage.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
    this.onMove();
  }

  // Tells whether there was room to zoom. A picture that has been folded may be below the least scale already.
  zoomBy(factor, about = this.middle) {
    const before = this.scale, least = Math.min(this.fittingScale * 0.8, before);
    this.scale = Math.min(Math.max(before * factor, least), GraphCamera.LARGEST);
    const growth = this.scale / before - 1;
    this.panBy((this.x - about.x) * growth, (this.y - about.y) * growth);
    return this.scale !== before;
  }

  put(area, point = this.middle) {
    const now = this.pointOf(area);
    this.panBy(point.x - now.x, point.y - now.y);
  }

  // Moves no further than it must. Of an area that is too large, the start shows.
  include({ x, y, width, height }) {
    const shift = (start, size, room) => {
      const margin = Math.min(GraphCamera.MARGIN, Math.max((room - size) / 2, 0));
      return Math.max(Math.min(room - margin - start - size, 0), margin - start);
    };
    this.panBy(
      shift(this.x + x * this.scale, width * this.scale, this.canvas.clientWidth),
      shift(this.y + y * this.scale, height * this.scale, this.canvas.clientHeight),
    );
  }

  // Leaves no empty band at one side while the other is cut off.
  settle() {
    const shift = (offset, size, room) =>
      (size <= room ? (room - size) / 2 : Math.min(Math.max(offset, room - size), 0)) - offset;
    this.panBy(
      shift(this.x, this.picture.width * this.scale, this.canvas.clientWidth),
      shift(this.y, this.picture.height * this.scale, this.canvas.clientHeight),
    );
  }

  // At a size that can be read, and that the area fits in.
  goTo(area) {
    const most = (this.canvas.clientWidth - GraphCamera.MARGIN) / area.width;
    this.scale = Math.max(Math.min(Math.max(this.scale, 0.85), most), 0.1);
    this.put(area);
    this.settle();
  }

  fit() {
    this.scale = this.fittingScale;
    this.settle();
  }
}
