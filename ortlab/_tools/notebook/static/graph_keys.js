/** What the keys do in a graph, and the toolbar's buttons that stand for them. */
class GraphKeys {
  constructor(graph) {
    this.graph = graph;
    graph.root.addEventListener("keydown", (event) => {
      if (!this.takes(event)) return;
      event.preventDefault();
      event.stopPropagation();
      graph.attempt(this.actionFor(event.key, event.shiftKey));
    });
    graph.root.addEventListener("click", ({ target }) => {
      const key = target.closest("[data-press]")?.dataset.press;
      if (key) graph.attempt(this.actionFor(key));
    });
  }

  takes({ key, target, ctrlKey, metaKey, altKey, shiftKey }) {
    if (ctrlKey || metaKey || altKey || (shiftKey && key === "Enter")) return false;
    if (this.graph.netron.isOpen) return key === "Escape" || (key === "n" && target.tagName !== "SELECT");
    return target === this.graph.canvas && Boolean(this.actionFor(key));
  }

  /** What a key stands for, if anything. */
  actionFor(key, isShifted = false) {
    const { graph } = this;
    const { viewport, netron, selected, canvas } = graph;
    const toggle = () => selected && graph.activate((isShifted && selected.querySelector("[data-repeat]")) || selected);
    return {
      ArrowDown: () => this.walk(1),
      ArrowUp: () => this.walk(-1),
      ArrowLeft: () => this.cross(".og-forward"),
      ArrowRight: () => this.cross(".og-backward"),
      PageDown: () => viewport.moveBy(0, -0.8 * canvas.clientHeight),
      PageUp: () => viewport.moveBy(0, 0.8 * canvas.clientHeight),
      Enter: toggle,
      " ": toggle,
      Escape: () => this.escape(),
      "+": () => viewport.zoom(1.25),
      "=": () => viewport.zoom(1.25),
      "-": () => viewport.zoom(0.8),
      "/": () => graph.searchBox.input.focus(),
      f: () => viewport.fit(),
      r: () => (viewport.reset(), graph.change((outline) => outline.reset())),
      n: () => (netron.isOpen ? netron.close() : netron.openSelection()),
    }[key.length === 1 ? key.toLowerCase() : key];
  }

  escape() {
    const { graph } = this;
    if (graph.netron.isOpen) return graph.netron.close();
    if (!graph.selected && !graph.searchBox.query) graph.canvas.blur();
    graph.searchBox.search("");
    graph.select(null);
  }

  /** Selects the next card of the same pass, down (1) or up (-1). */
  walk(direction) {
    const { selected, cards } = this.graph;
    const side = selected?.matches(".og-backward") ? ".og-backward" : ".og-forward";
    const column = cards.filter((card) => card.matches(`${side}, .og-opened`)).map((card) => [card.getBBox().y, card]);
    const ordered = column.sort(([first], [second]) => first - second).map(([, card]) => card);
    const next = ordered[selected ? ordered.indexOf(selected) + direction : 0];
    if (!next) return;
    this.graph.select(next);
    next.scrollIntoView({ block: "nearest" });
  }

  cross(side) {
    const other = this.graph.content.querySelector(`.og-counterpart${side}`);
    if (other) this.graph.select(other);
  }
}
