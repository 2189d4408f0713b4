const TALLEST_FIRST_VIEW = 660;

/** Pan and zoom of one SVG group inside a canvas element. */
class Viewport {
  constructor(canvas, content) {
    Object.assign(this, { canvas, content, x: 0, y: 0, scale: 1, width: 1, height: 1, isAutomatic: true });
    canvas.addEventListener("pointerdown", (event) => this.drag(event));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  /** Until the user zooms, the picture fills the width. It shrinks to show whole only while that stays legible. */
  resize(width = this.width, height = this.height) {
    Object.assign(this, { width, height });
    const { clientWidth, clientHeight } = this.canvas;
    if (!clientWidth) return;
    if (this.isAutomatic) {
      const across = Math.min(1, clientWidth / width);
      const whole = Math.min(across, clientHeight / height);
      this.scale = whole >= (height < TALLEST_FIRST_VIEW ? 0.7 : 0.85) * across ? whole : across;
      this.x = (clientWidth - width * this.scale) / 2;
    }
    this.moveBy(0, 0);
  }

  reset() {
    Object.assign(this, { isAutomatic: true, y: 0 });
    this.resize();
  }

  fit() {
    const { clientWidth, clientHeight } = this.canvas;
    this.scale = Math.min(1.25, clientWidth / this.width, clientHeight / this.height);
    this.isAutomatic = this.scale > 0.8;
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
    const y = within(this.y + dy, clientHeight - this.height * this.scale);
    const hasMoved = (dx !== 0 && x !== this.x) || (dy !== 0 && y !== this.y);
    Object.assign(this, { x, y });
    this.content.setAttribute("transform", `translate(${x} ${y}) scale(${this.scale})`);
    this.canvas.classList.toggle("og-more-above", y < -8);
    this.canvas.classList.toggle("og-more-below", y + this.height * this.scale > clientHeight + 8);
    return hasMoved;
  }

  /** Brings an element into view, with as much of the `extent` below its top as there is room for. */
  reveal(element, extent = 0) {
    const view = this.canvas.getBoundingClientRect();
    const box = element.getBoundingClientRect();
    const shift = (low, high, start, end, margin) => Math.max(start + margin - low, Math.min(0, end - margin - high));
    const bottom = Math.max(box.bottom, box.top + extent * this.scale);
    this.moveBy(shift(box.left, box.right, view.left, view.right, 8), shift(box.top, bottom, view.top, view.bottom, 40));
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
      event.preventDefault();
    }
  }
}
