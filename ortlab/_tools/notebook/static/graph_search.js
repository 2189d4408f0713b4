/** A graph's search box: it marks the cards that match, and steps through them. */
class SearchBox {
  constructor(graph, query) {
    Object.assign(this, { graph, input: graph.find(".og-search input"), count: graph.find(".og-search span") });
    this.input.addEventListener("input", () => graph.attempt(() => this.search()));
    this.input.addEventListener("keydown", (event) => this.press(event));
    this.search(query);
  }

  get query() {
    return this.input.value;
  }

  press(event) {
    if (event.ctrlKey || event.metaKey) return;
    const { graph } = this;
    event.stopPropagation();
    if (event.key === "Enter") graph.attempt(() => this.step(event.shiftKey ? -1 : 1));
    if (event.key !== "Escape") return;
    graph.attempt(() => this.search(""));
    graph.canvas.focus({ preventScroll: true });
  }

  search(query = this.query) {
    if (query !== this.query) this.input.value = query;
    Object.assign(this, { matches: search(this.graph.outline.tree, query), current: -1 });
    this.markMatches();
  }

  markMatches() {
    const { matches, current } = this;
    const direct = new Set(matches.map(({ item }) => item.key));
    const around = new Set(matches.flatMap(({ item }) => item.way.map(({ key }) => key)));
    for (const card of this.graph.cards) card.classList.toggle("og-match", (card.matches(".og-opened") ? direct : around).has(card.dataset.key));
    const words = current >= 0 ? `${current + 1}/${matches.length}` : String(matches.length);
    this.count.textContent = this.query.trim() ? words : "";
  }

  step(direction) {
    const { graph, matches } = this;
    if (!matches.length) return;
    const from = this.current < 0 && direction < 0 ? 0 : this.current;
    this.current = (from + direction + matches.length) % matches.length;
    graph.change((outline) => outline.goTo(matches[this.current]), true);
    graph.selected?.scrollIntoView({ block: graph.isOnPhone ? "center" : "nearest" });
  }
}
