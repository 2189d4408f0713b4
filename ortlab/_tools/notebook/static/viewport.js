/** Pan and zoom of one SVG group inside a canvas element. */
class Viewport {
  constructor(canvas, content, onMove) {
    Object.assign(this, { canvas, content, onMove, x: 0, y: 0, scale: 1, width: 1, height: 1, covered: 0, isAutomatic: true });
    canvas.addEventListener("pointerdown", (event) => this.drag(event));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  /** Until the user zooms, the picture has its true size, at which no text is under 11 px. */
  resize(width = this.width, height = this.height) {
    Object.assign(this, { width, height });
    const { clientWidth } = this.canvas;
    if (!clientWidth) return;
    if (this.isAutomatic) Object.assign(this, { scale: 1, x: (clientWidth - width) / 2 });
    this.moveBy(0, 0);
  }

  reset() {
    Object.assign(this, { isAutomatic: true, y: 0 });
    this.resize();
  }

  fit() {
    const { clientWidth, clientHeight } = this.canvas;
    this.scale = Math.min(1.25, clientWidth / this.width, clientHeight / this.height);
    this.isAutomatic = false;
    this.x = (clientWidth - this.width * this.scale) / 2;
    this.y = 0;
    this.moveBy(0, 0);
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const smallest = Math.min(0.3, this.canvas.clientHeight / this.height);
    const change = Math.min(4, Math.max(smallest, this.scale * factor)) / this.scale;
    this.isAutomatic = false;
    this.scale *= change;
    this.moveBy((this.x - x) * (change - 1), (this.y - y) * (change - 1));
  }

  /** Moves as far as the picture stays in view, and says whether it moved. */
  moveBy(dx, dy) {
    const within = (value, slack) => Math.min(Math.max(0, slack), Math.max(Math.min(0, slack), value));
    const { clientWidth, clientHeight } = this.canvas;
    const x = within(this.x + dx, clientWidth - this.width * this.scale);
    const y = within(this.y + dy, Math.min(0, clientHeight - this.height * this.scale - this.covered));
    const hasMoved = (dx !== 0 && x !== this.x) || (dy !== 0 && y !== this.y);
    Object.assign(this, { x, y });
    this.content.setAttribute("transform", `translate(${x} ${y}) scale(${this.scale})`);
    this.canvas.classList.toggle("og-more-above", y < -8);
    this.canvas.classList.toggle("og-more-below", y + this.height * this.scale > clientHeight + 8);
    return hasMoved;
  }

  /** Brings an element into view, with as much of the `extent` below its top as there is room for. Details may cover the foot. */
  reveal(element, extent) {
    const view = this.canvas.getBoundingClientRect();
    const box = element.getBoundingClientRect();
    const shift = (low, high, start, end, margin) => Math.max(start + margin - low, Math.min(0, end - margin - high));
    const bottom = Math.max(box.bottom, box.top + extent * this.scale);
    this.moveBy(shift(box.left, box.right, view.left, view.right, 8), shift(box.top, bottom, view.top, view.bottom - this.covered, 30));
  }

  drag(start) {
    if (start.button !== 0) return;
    let last = start;
    this.wasDragged = false;
    const ending = new AbortController();
    const move = (event) => {
      this.wasDragged ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > 4;
      if (!this.wasDragged) return;
      this.moveBy(event.clientX - last.clientX, event.clientY - last.clientY);
      last = event;
      this.onMove();
    };
    window.addEventListener("pointermove", move, { signal: ending.signal });
    for (const type of ["pointerup", "pointercancel"]) {
      window.addEventListener(type, () => ending.abort(), { signal: ending.signal });
    }
  }

  /** The wheel scrolls the notebook, unless the graph has the focus and somewhere to go. */
  wheel(event) {
    if (event.ctrlKey || event.metaKey) {
      const view = this.canvas.getBoundingClientRect();
      const factor = Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 150);
      this.zoom(factor, event.clientX - view.left, event.clientY - view.top);
      event.preventDefault();
    } else if (this.canvas.matches(":focus") && this.moveBy(-event.deltaX, -event.deltaY)) {
      this.onMove();
      event.preventDefault();
    }
  }
}
