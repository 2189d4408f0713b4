/** The graph widget. The kernel sends SVG and HTML with users' text already escaped. */
const SLOW_KERNEL_MS = 2500;
const now = () => performance.timeOrigin + performance.now();
const icon = (path) => `<svg viewBox="0 0 16 16" width="14" height="14" aria-hidden="true"><path d="${path}"/></svg>`;
const SKELETON = `
  <div class="og-head">
    <div class="og-names"><b class="og-model"></b><span class="og-summary"></span></div>
    <div class="og-tools og-graph-tools">
      <label class="og-search"><input type="search" placeholder="Search" aria-label="Search modules and operators"><span></span></label>
      <div class="og-group og-colors" role="group" aria-label="Colour by">
        <button value="engine" title="Colour by where it ran">Engine</button>
        <button value="stash" title="Colour by bytes kept for backward">Stash</button>
        <button value="time" title="Colour by time, measured by ORT's profiler">Time</button>
      </div>
      <div class="og-group">
        <button data-press="-" title="Zoom out (-)">${icon("M3 8h10")}</button>
        <button data-press="+" title="Zoom in (+)">${icon("M3 8h10M8 3v10")}</button>
        <button data-press="f" title="Fit (F)">${icon("M2 6V2h4M10 2h4v4M14 10v4h-4M6 14H2v-4")}</button>
        <button data-press="r" title="Back to the first view (R)">${icon("M2 8l6-6 6 6M4 6.5V14h8V6.5")}</button>
      </div>
      <button class="og-open-netron" data-press="n" title="Open the selected region in Netron (N)">Netron</button>
    </div>
    <div class="og-tools og-netron-tools">
      <select class="og-regions" aria-label="Region"></select>
      <div class="og-group og-stages" role="group" aria-label="Stage">
        <button value="exported">Exported</button><button value="gradient">With gradient</button>
        <button value="optimized">Optimized</button><button value="forward">Forward</button>
        <button value="backward">Backward</button>
      </div>
      <button class="og-download">Save .onnx</button>
      <button class="og-close-netron" data-press="n">Back to graph</button>
    </div>
  </div>
  <div class="og-main">
    <div class="og-canvas" tabindex="0" role="application" aria-label="Graph of the step. Arrow keys move, Enter expands.">
      <svg><g></g></svg>
    </div>
    <div class="og-details" aria-live="polite"></div>
    <div class="og-netron-frame"></div>
    <div class="og-toast" role="alert" hidden></div>
  </div>
  <div class="og-foot">
    <div class="og-legend"></div>
    <span>Click to expand · drag to pan · Ctrl+wheel to zoom · arrows, Enter and / work too</span>
  </div>`;

function isDarkPage() {
  const { dataset, classList } = document.body;
  if (dataset.jpThemeLight) return dataset.jpThemeLight === "false";
  if (dataset.vscodeThemeKind) return !classList.contains("vscode-light") && !dataset.vscodeThemeKind.includes("light");
  return document.documentElement.getAttribute("theme") === "dark"; // Colab
}

class GraphView {
  constructor(model, root, signal) {
    root.className = "ortlab-graph";
    root.dataset.lmSuppressShortcuts = "true";
    root.innerHTML = SKELETON;
    Object.assign(this, { model, root, canvas: root.querySelector(".og-canvas"), input: root.querySelector("input") });
    this.content = this.canvas.querySelector("g");
    this.viewport = new Viewport(this.canvas, this.content);
    this.netron = new NetronPane(root, (...words) => this.ask(...words), (text) => this.notify(text), signal);
    this.listen();
    this.followTheme();
    const resizes = new ResizeObserver(() => this.viewport.resize());
    const themes = new MutationObserver(() => this.followTheme());
    resizes.observe(this.canvas);
    for (const element of [document.body, document.documentElement]) themes.observe(element, { attributes: true });
    signal.addEventListener("abort", () => [resizes, themes].forEach((observer) => observer.disconnect()));

    const { canTime, netron } = model.get("settings");
    this.find("[value=time]").hidden = !canTime;
    this.draw();
    if (netron) this.netron.request(netron.region, netron.stage);
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  get cards() {
    return [...this.content.querySelectorAll("[data-id]")];
  }

  get selected() {
    return this.content.querySelector(".og-selected");
  }

  listen() {
    const { model, root, canvas, input } = this;
    // The changes of one answer arrive in any order, and a selection needs its picture first.
    const isDrawn = () => this.picture === model.get("picture");
    model.on("change:picture", () => isDrawn() || this.draw());
    model.on("change:selection", () => (isDrawn() ? this.showSelection() : this.draw()));
    model.on("change:found", () => this.showMatches());
    model.on("msg:custom", (message, buffers) => this.receive(message, buffers));
    canvas.addEventListener("click", ({ target }) => this.viewport.wasDragged || this.activate(target));
    canvas.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey || !this.press(event.key, event.shiftKey)) return;
      event.preventDefault();
      event.stopPropagation();
    });
    root.addEventListener("click", ({ target }) => {
      const key = target.closest("[data-press]")?.dataset.press;
      if (key) this.press(key);
    });
    this.find(".og-colors").addEventListener("click", ({ target }) => target.value && this.ask("color", target.value));
    this.find(".og-toast").addEventListener("click", () => this.notify(""));
    input.addEventListener("input", () => this.ask("search", input.value, 0));
    input.addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.ask("search", input.value, event.shiftKey ? -1 : 1);
      if (event.key === "Escape") canvas.focus({ preventScroll: true });
      event.stopPropagation();
    });
  }

  /** Asks the kernel, and says so if it does not answer. */
  ask(action, ...values) {
    this.notify("");
    clearTimeout(this.patience);
    const waiting = values[0] === "time" ? "Timing each node…" : "Waiting for the kernel, which is busy or gone…";
    this.patience = setTimeout(() => this.notify(waiting, true), values[0] === "time" ? 200 : SLOW_KERNEL_MS);
    this.wantsReveal = action !== "color" && !(action === "search" && values[1] === 0);
    this.askedAt = now();
    this.model.send({ action, arguments: values, time: this.askedAt });
  }

  receive(message, buffers) {
    if (message.type === "notice") this.notify(message.text);
    if (message.type === "netron") this.netron.open(message, buffers);
    if (message.type !== "done") return;
    clearTimeout(this.patience);
    if (this.isWaiting) this.notify("");
  }

  notify(text, isWaiting = false) {
    Object.assign(this.find(".og-toast"), { textContent: text, hidden: !text });
    this.isWaiting = isWaiting;
  }

  followTheme() {
    const theme = isDarkPage() ? "og-dark" : "og-light";
    if (this.root.classList.contains(theme)) return;
    this.root.classList.remove("og-dark", "og-light");
    this.root.classList.add(theme);
    if (this.netron.isOpen) this.netron.load();
  }

  draw() {
    const picture = (this.picture = this.model.get("picture"));
    this.content.innerHTML = picture.svg;
    this.find(".og-legend").innerHTML = picture.legend;
    this.find(".og-model").textContent = picture.title;
    this.find(".og-summary").textContent = picture.summary;
    this.find(".og-open-netron").disabled = this.find("[value=time]").disabled = !picture.hasRegions;
    this.find("[value=stash]").disabled = !picture.hasBackward;
    for (const button of this.find(".og-colors").children) button.setAttribute("aria-pressed", button.value === picture.color);
    if (picture.notice) this.notify(picture.notice);
    const fixed = this.model.get("settings").height;
    this.find(".og-main").style.height = fixed ? `${fixed}px` : `clamp(300px, ${picture.height}px, 100vh - 250px)`;
    this.viewport.resize(picture.width, picture.height);
    this.showSelection();
    this.showMatches();
  }

  showSelection() {
    const selection = this.model.get("selection");
    // A selection shows at once, and a slow kernel's answer to an earlier key must not move it back.
    const { id } = selection.askedAt < this.choice?.time ? this.choice : selection;
    this.find(".og-details").innerHTML = selection.details;
    this.highlight(this.cards.find((card) => card.dataset.id === id));
    if (selection.askedAt >= this.askedAt) this.wantsReveal = false;
  }

  highlight(chosen) {
    const { id, key } = chosen?.dataset ?? {};
    const side = (card) => card.classList.contains("og-forward");
    for (const card of this.cards) {
      card.classList.toggle("og-selected", card === chosen);
      card.classList.toggle("og-counterpart", card.dataset.key === key && side(card) !== side(chosen));
    }
    for (const wire of this.content.querySelectorAll(".og-wire")) {
      wire.classList.toggle("og-lit", wire.dataset.from === id || wire.dataset.to === id);
    }
    this.root.classList.toggle("og-has-selection", Boolean(chosen));
    if (chosen && this.wantsReveal) this.viewport.reveal(chosen, Number(chosen.dataset.extent ?? 0));
  }

  showMatches() {
    const { count, index, matches, holders } = this.model.get("found");
    const [direct, around] = [new Set(matches), new Set(holders)];
    for (const card of this.cards) {
      card.classList.toggle("og-match", (card.matches(".og-opened") ? direct : around).has(card.dataset.key));
    }
    const words = index >= 0 && count ? `${index + 1}/${count}` : String(count);
    this.input.nextElementSibling.textContent = this.input.value.trim() ? words : "";
  }

  select(card) {
    this.choice = { id: card?.dataset.id ?? "", time: now() };
    this.ask("select", this.choice.id);
    this.highlight(card);
  }

  activate(target) {
    const card = target.closest("[data-id]");
    const repeat = target.closest("[data-repeat]");
    if (repeat) this.ask("members", repeat.dataset.repeat);
    else if (card?.matches(".og-closed, .og-opened")) this.ask("toggle", card.dataset.key);
    else this.select(card);
  }

  /** Does what a key stands for, and says whether it stands for anything. */
  press(key, isShifted = false) {
    const { viewport, netron, selected } = this;
    const toggle = () => selected && this.activate((isShifted && selected.querySelector("[data-repeat]")) || selected);
    const action = {
      ArrowDown: () => this.walk(1),
      ArrowUp: () => this.walk(-1),
      ArrowLeft: () => this.cross(".og-forward"),
      ArrowRight: () => this.cross(".og-backward"),
      PageDown: () => viewport.moveBy(0, -0.8 * this.canvas.clientHeight),
      PageUp: () => viewport.moveBy(0, 0.8 * this.canvas.clientHeight),
      Enter: toggle,
      " ": toggle,
      Escape: () => (selected ? this.select(null) : this.canvas.blur()),
      "+": () => viewport.zoom(1.25),
      "=": () => viewport.zoom(1.25),
      "-": () => viewport.zoom(0.8),
      "/": () => this.input.focus(),
      f: () => viewport.fit(),
      r: () => (viewport.reset(), this.ask("reset")),
      n: () => (netron.isOpen ? netron.close() : netron.request()),
    }[key.length === 1 ? key.toLowerCase() : key];
    if (key === "Enter" && isShifted && !selected?.querySelector("[data-repeat]")) return false; // runs the cell
    action?.();
    return Boolean(action);
  }

  walk(step) {
    const side = this.selected?.matches(".og-backward") ? ".og-backward" : ".og-forward";
    const column = this.cards.filter((card) => card.matches(`${side}, .og-opened`)).map((card) => [card.getBBox().y, card]);
    const ordered = column.sort(([first], [second]) => first - second).map(([, card]) => card);
    const next = ordered[this.selected ? ordered.indexOf(this.selected) + step : 0];
    if (next) this.select(next);
  }

  cross(side) {
    const other = this.content.querySelector(`.og-counterpart${side}`);
    if (other) this.select(other);
  }
}

export default {
  render({ model, el }) {
    const ending = new AbortController();
    new GraphView(model, el.appendChild(document.createElement("div")), ending.signal);
    return () => ending.abort();
  },
};
