/** Netron in a sandboxed frame that can reach no host: its files come from the kernel, or from the output if they were asked for. */
const NETRON_POLICY = "default-src 'none'; script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'; img-src data: blob:";

/** Runs inside the frame, so it can use nothing else of this module. */
function startNetron() {
  const closeOnEscape = ({ key, target }) => key === "Escape" && target.tagName !== "INPUT" && parent.postMessage({ closed: true }, "*");
  window.addEventListener("keydown", closeOnEscape, true);
  window.addEventListener("message", async ({ source, data: { files, model, name, node } }) => {
    if (source !== parent) return;
    try {
      const imports = {};
      for (const [file, code] of Object.entries(files).filter(([file]) => file.endsWith(".js"))) {
        const relinked = code.replace(/(from |import\()'\.\//g, "$1'netron/");
        imports[`netron/${file}`] = URL.createObjectURL(new Blob([relinked], { type: "text/javascript" }));
      }
      const map = Object.assign(document.createElement("script"), { type: "importmap" });
      map.textContent = JSON.stringify({ imports });
      document.head.append(map);
      const [{ Host }, { View }] = await Promise.all([import("netron/browser.js"), import("netron/view.js")]);

      class OfflineHost extends Host {
        async view(view) { this._view = view; } // Netron's own asks outside hosts about consent, and starts telemetry
        async start() {}
        event() {}
        exception() {}
        openURL() {}
        environment(key) { return key === "serial" || super.environment(key); }
        async require(id) { return import(`netron/${id.replace("./", "")}.js`); }
        async asset(file) { return files[file]; }
      }
      class LinkedView extends View {
        showNodeProperties(shown, ...rest) {
          super.showNodeProperties(shown, ...rest);
          if (shown?.name) parent.postMessage({ selected: shown.name }, "*");
        }
      }
      const host = new OfflineHost();
      const view = new LinkedView(host);
      await view.start();
      const file = new File([model], name);
      await host._open(file, [file]);
      // Left alone, Netron opens on the inputs, which lie far apart.
      const nodes = view.activeTarget?.nodes ?? [];
      const wanted = node && nodes.find((candidate) => candidate.name === node);
      const central = wanted || nodes.find(({ type }) => /Gemm|MatMul|Conv/.test(type.name)) || nodes[0];
      if (view.target) view.target.zoom = 1.25; // its smallest text has 9 px
      if (central) view.target.scrollTo(view.target.select([central]), "instant");
      if (central && !wanted) view.target.select(null);
    } catch (error) {
      parent.postMessage({ failure: String(error) }, "*");
    }
  });
}

function netronPage(files, isDark) {
  const page = new DOMParser().parseFromString(files["index.html"], "text/html");
  for (const element of page.querySelectorAll("script, link, meta[http-equiv]")) element.remove();
  const add = (name, properties) => Object.assign(page.createElement(name), properties);
  page.head.prepend(
    add("meta", { httpEquiv: "Content-Security-Policy", content: NETRON_POLICY }),
    add("style", { textContent: files["grapher.css"] }),
    add("script", { textContent: `(${startNetron})()` }),
  );
  const html = `<!DOCTYPE html>${page.documentElement.outerHTML}`;
  return html.replaceAll("(prefers-color-scheme: dark)", isDark ? "all" : "not all");
}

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
    const chosen = best([...grouped(inOrt, (each) => each.region)], ([, own]) => [flopsOf(own), own.length]);
    if (!chosen) throw new Error("The selection did not run in ORT, so it has no ONNX model. Select a blue card, or nothing.");
    return this.open(chosen[0], "optimized");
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
    const frame = Object.assign(document.createElement("iframe"), { title: "Netron" });
    frame.setAttribute("sandbox", "allow-scripts allow-downloads");
    frame.srcdoc = netronPage(this.files, Boolean(this.holder.closest(".og-dark")));
    const { files, model, name, node } = this;
    frame.addEventListener("load", () => frame.contentWindow.postMessage({ files, model, name, node }, "*"));
    this.holder.replaceChildren(frame);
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
