/** The timeline of a timed record, above its graph, with memory under it. views/times.py gives the data. */
const TIMELINE_ROW = 17;
const TIMELINE_LEGEND = { forward: "forward", backward: "backward", recomputed: "of it recomputed", optimizer: "optimizer", other: "other", building: "of it tracing and building" };
const LEAST_DRAG = 5; // pixels

class TimelineView {
  constructor(graph, data) {
    const barOf = ([depth, label, kind, node, start, end, seconds, bytes]) => ({ depth, label, kind, node, start, end, seconds, bytes });
    const root = graph.find(".og-head").appendChild(Object.assign(document.createElement("div"), { className: "ot-timeline" }));
    Object.assign(this, { graph, data, root, bars: [...data.bars, data.peak].map(barOf) });
    root.addEventListener("pointerdown", ({ clientX }) => (this.pressedAt = clientX));
    root.addEventListener("click", (event) => graph.attempt(() => this.click(event)));
    this.draw(...data.range);
  }

  draw(from, to) {
    const { data, bars } = this;
    const share = (time) => (100 * (clamp(time, from, to) - from)) / (to - from);
    const peak = bars.at(-1);
    const drawn = bars.slice(0, -1).map((bar, index) => {
      const width = share(bar.end) - share(bar.start);
      const name = bar.depth && bar.kind !== "other" ? bar.label.match(/([^.]+\.)?\d+$|[^.]*$/)[0] : bar.label;
      const title = `${bar.label}: ${formatSeconds(bar.seconds)}${bar.depth ? `, ${bar.kind}` : ""}. Tensors: ${formatBytes(bar.bytes)}`;
      const style = `left:${share(bar.start)}%;width:${width}%;top:${bar.depth * TIMELINE_ROW}px`;
      return width > 0.03 && tag("button", { class: `ot-${bar.kind}`, "data-bar": String(index), tabindex: width < 2 && "-1", title, style }, width > 2 && name);
    });
    const height = (bytes) => 100 - (95 * bytes) / (peak.bytes || 1);
    const outline = `M0 100${data.memory.map(([time, bytes]) => `H${share(time)}V${height(bytes)}`).join("")}H100V100`;
    const totals = Object.entries(TIMELINE_LEGEND).filter(([kind]) => data.totals[kind]);
    const isZoomed = to - from < data.range[1] - data.range[0];
    const peakAt = share(peak.start);
    this.range = [from, to];
    this.root.innerHTML = [
      tag("div", { class: "ot-line" },
        totals.map(([kind, name]) => tag("span", {}, tag("i", { class: `ot-${kind}` }), `${name} `, tag("b", {}, formatSeconds(data.totals[kind])))),
        tag("button", { class: "ot-whole", disabled: !isZoomed && "disabled" }, isZoomed ? "Show all" : "Drag to zoom")),
      tag("div", { class: "ot-bars", style: `height:${TIMELINE_ROW * (1 + largest(bars, (bar) => bar.depth))}px` }, drawn),
      tag("div", { class: "ot-memory", title: "The tensors that the block made, without the scratch memory of kernels and regions" },
        tag("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, tag("path", { d: outline }), tag("path", { class: "ot-mark", d: `M${peakAt} 0V100` })),
        tag("button", { class: "ot-peak", "data-bar": String(bars.length - 1) }, data.peak_words)),
      tag("div", { class: "ot-line ot-axis" }, [0, 1, 2, 3, 4].map((step) => tag("span", {}, from || step ? formatSeconds(from + (step * (to - from)) / 4) : "0"))),
    ].join("");
  }

  click({ target, clientX, detail }) {
    const { left, width } = this.root.getBoundingClientRect();
    const [from, to] = this.range;
    const timeAt = (x) => from + clamp((x - left) / width, 0, 1) * (to - from);
    if (detail && Math.abs(clientX - this.pressedAt) > LEAST_DRAG) this.draw(...[this.pressedAt, clientX].map(timeAt).sort((a, b) => a - b));
    else if (target.matches(".ot-whole")) this.draw(...this.data.range);
    else if (target.dataset.bar) this.choose(this.bars[target.dataset.bar], target);
  }

  /** Selects the bar's module in the graph: the very call, where the bar knows one of its nodes. */
  choose(bar, button) {
    const { graph } = this;
    const { tree } = graph.outline;
    const isInside = ({ module }) => `${module}.`.startsWith(`${bar.label}.`);
    const isModule = bar.depth && bar.label && bar.kind !== "other";
    const fallback = tree.nodes.find(bar.kind === "optimizer" ? (node) => node.is_update : (node) => isModule && isInside(node));
    const home = tree.homes.get(bar.node) ?? tree.homes.get(fallback?.id);
    for (const each of this.root.querySelectorAll("[data-bar]")) each.setAttribute("aria-pressed", each === button);
    if (!home) return graph.notify(isModule ? `${bar.label} has no operator in this graph.` : button.title);
    const item = isModule && home.item.way.find((each) => each.kind === "module" && isInside(each));
    graph.change((outline) => {
      outline.goTo(item ? { item } : home);
      if (item?.backward.length && bar.kind !== "forward") outline.selected = outline.selected.replace(/^forward:/, "backward:");
    }, true);
  }
}
