/** Netron's place in a graph. `stored` is what the output holds of it, if anything. */
class NetronPane {
  constructor(graph, stored) {
    const find = (selector) => graph.find(selector);
    Object.assign(this, { graph, stored, holder: find(".og-netron-frame"), regions: find(".og-regions"), stages: find(".og-stages") });
    this.regions.addEventListener("change", () => graph.attempt(() => this.open(this.regions.value, this.stage)));
    this.stages.addEventListener("click", ({ target }) => target.value && graph.attempt(() => this.open(this.region, target.value)));
    find(".og-download").addEventListener("click", () => download(this.name, new Blob([this.model])));
    this.receive = ({ source, data }) => {
      if (!source || source !== this.holder.firstChild?.contentWindow) return;
      if (data.selected) graph.attempt(() => this.selectInGraph(data.selected));
      if (data.closed) this.close();
      if (data.failure) graph.notify(`Netron could not start: ${data.failure}`);
    };
  }

  get isOpen() {
    return this.graph.root.classList.contains("og-in-netron");
  }

  /** Opens the region that does most of the selection's work. */
  openSelection() {
    const { tree, selection: { item, node } } = this.graph.outline;
    const inOrt = (node ? [node] : (item ?? tree.root).nodes).filter((each) => each.region);
    if (!inOrt.length) throw new Error("The selection did not run in ORT, so it has no ONNX model. Select a blue card, or nothing.");
    return this.open(busiest(inOrt, (each) => each.region), "optimized");
  }

  async open(region, wantedStage) {
    const { graph } = this;
    const { tree, selection: { node } } = graph.outline;
    const { stages } = tree.step.regions[region];
    const stage = stages.includes(wantedStage) ? wantedStage : stages.at(-1);
    const isStored = this.stored?.regions.includes(region);
    const { files, models, places } = await unpacked(isStored ? this.stored.pack : await graph.ask("Netron", "netron", region, stage));
    const name = `${region}.${stage}.onnx`.replace(/[^\w.-]/g, "_");
    Object.assign(this, { region, stage, name, files, model: bytesOf(models[places[region][stage]]) });
    this.node = node?.region === region ? node.onnx_name : "";
    this.showChoices(tree, stages);
    graph.root.classList.add("og-in-netron");
    if (graph.root.contains(document.activeElement)) graph.find(".og-close-netron").focus({ preventScroll: true });
    window.addEventListener("message", this.receive);
    this.load();
  }

  showChoices(tree, stages) {
    const keys = [...new Set(tree.nodes.flatMap((node) => present(node.region)))];
    // The end of a path has the layer's number.
    const label = (key) => shortened(tree.step.regions[key].module || tree.step.model, 230, { size: LARGE, keepsEnd: true });
    this.regions.replaceChildren(...keys.map((key, index) => new Option(`${index + 1}. ${label(key)}`, key)));
    this.regions.value = this.region;
    for (const button of this.stages.children) {
      button.disabled = !stages.includes(button.value);
      button.setAttribute("aria-pressed", button.value === this.stage);
    }
  }

  load() {
    const { files, model, name, node } = this;
    this.holder.replaceChildren(netronFrame({ files, model, name, node }, Boolean(this.holder.closest(".og-dark"))));
  }

  selectInGraph(name) {
    const { tree } = this.graph.outline;
    const node = tree.nodes.find((each) => each.region === this.region && each.onnx_name === name);
    if (node) this.graph.change((outline) => outline.goTo(tree.homes.get(node.id)));
  }

  close() {
    window.removeEventListener("message", this.receive);
    this.graph.root.classList.remove("og-in-netron");
    this.holder.replaceChildren();
    this.graph.canvas.focus({ preventScroll: true });
  }
}

function download(name, blob) {
  const link = Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(blob) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 10_000);
}
