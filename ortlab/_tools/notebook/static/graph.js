/** The live graph. All markup comes from `tag`, which escapes users' text. */
const SLOW_KERNEL_MS = 2500;
const [PHONE_WIDTH, DETAILS_BESIDE_FROM] = [560, 860];
const icon = (outline) => `<svg viewBox="0 0 16 16" width="14" height="14" aria-hidden="true"><path d="${outline}"/></svg>`;
const GRAPH_SKELETON = `
  <div class="og-head">
    <div class="og-names"><b class="og-model"></b><span class="og-summary"></span></div>
    <div class="og-tools og-graph-tools">
      <label class="og-search"><input type="search" placeholder="Search" aria-label="Search modules and operators"><span></span></label>
      <div class="og-group og-colors" role="group" aria-label="Colour by">
        <button value="engine" title="Colour by where it ran">Engine</button>
        <button value="stash" title="Colour by bytes kept for backward">Stash</button>
        <button value="time" title="Colour by time, measured by ORT's profiler">Time</button>
        <button value="activation" title="Colour by the size (RMS) of each output">Activation</button>
        <button value="gradient" title="Colour by the size (RMS) of each gradient">Gradient</button>
      </div>
      <div class="og-group og-zoom">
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
      <button class="og-close-netron" data-press="n" title="Esc">Back to graph</button>
    </div>
  </div>
  <div class="og-notices"></div>
  <div class="og-main">
    <div class="og-canvas" tabindex="0" role="application" aria-label="Graph of the step. Arrow keys move, Enter expands.">
      <svg><g></g></svg>
    </div>
    <div class="og-details" aria-live="polite"><button class="og-deselect" data-press="Escape" aria-label="Close the details">×</button><div></div></div>
    <div class="og-netron-frame"></div>
    <div class="og-toast" role="alert" hidden></div>
  </div>
  <div class="og-foot">
    <div class="og-legend"></div>
    <span>Click to expand · drag to pan · Ctrl+wheel to zoom</span>
  </div>`;

class GraphView {
  /** `content` has the `view`, and may have a fixed `height` and what `netron` needs. */
  constructor(holder, connection, content, scene) {
    const root = holder.appendChild(Object.assign(document.createElement("div"), { className: "ortlab-graph", innerHTML: GRAPH_SKELETON }));
    Object.assign(this, { root, connection, fixedHeight: content.height, canvas: root.querySelector(".og-canvas"), input: root.querySelector("input") });
    this.outline = new Outline(scene, content.view);
    this.content = this.canvas.querySelector("g");
    this.viewport = new Viewport(this.canvas, this.content, () => this.keep());
    this.viewport.y = content.view.top ?? 0;
    this.netron = new NetronPane(this, content.netron);
    this.input.value = content.view.query ?? "";
    this.find(".og-colors [value=time]").hidden = content.canTime === false;
    this.listen();
    this.search();
    this.draw();
    if (content.view.top === undefined) this.revealSelection(true);
    this.kept = JSON.stringify(this.view);
    if (content.netron?.opening) this.attempt(() => this.netron.open(...content.netron.opening));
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

  get view() {
    return { ...this.outline.view, query: this.input.value, top: Math.round(this.viewport.y / this.viewport.scale) };
  }

  listen() {
    const { root, canvas, input } = this;
    new ResizeObserver(() => root.clientWidth && root.clientWidth !== this.drawnWidth && requestAnimationFrame(() => this.draw())).observe(root);
    root.closest(".ortlab-stage").addEventListener("ortlab-theme", () => this.netron.isOpen && this.netron.load());
    canvas.addEventListener("click", ({ target }) => this.viewport.wasDragged || this.attempt(() => this.activate(target)));
    root.addEventListener("keydown", (event) => {
      if (event.target === input) this.typeInSearch(event);
      else if (this.takesKey(event)) this.attempt(this.actionFor(event.key, event.shiftKey));
      else return;
      if (event.target !== input) event.preventDefault();
      if (!event.ctrlKey && !event.metaKey) event.stopPropagation();
    });
    root.addEventListener("click", ({ target }) => {
      const key = target.closest("[data-press]")?.dataset.press;
      if (key) this.attempt(this.actionFor(key));
    });
    this.find(".og-colors").addEventListener("click", ({ target }) => target.value && this.attempt(() => this.recolor(target.value)));
    this.find(".og-toast").addEventListener("click", () => this.notify(""));
    input.addEventListener("input", () => this.attempt(() => this.search()));
  }

  takesKey({ key, target, ctrlKey, metaKey, altKey, shiftKey }) {
    if (ctrlKey || metaKey || altKey || (shiftKey && key === "Enter")) return false;
    if (this.netron.isOpen) return key === "Escape" || (key === "n" && target.tagName !== "SELECT");
    return target === this.canvas && Boolean(this.actionFor(key));
  }

  typeInSearch({ key, shiftKey, ctrlKey, metaKey }) {
    if (key === "Enter" && !ctrlKey && !metaKey) this.attempt(() => this.stepThroughMatches(shiftKey ? -1 : 1));
    if (key !== "Escape") return;
    this.attempt(() => this.search(""));
    this.canvas.focus({ preventScroll: true });
  }

  /** Does what the reader asked for, says why if it cannot be done, and has the result kept. */
  async attempt(action) {
    this.notify("");
    try {
      await action();
    } catch (error) {
      this.notify(error.message);
      if (error instanceof TypeError || error instanceof ReferenceError) throw error; // a fault of ours
    }
    this.keep();
  }

  keep() {
    const view = JSON.stringify(this.view);
    if (view !== this.kept) this.store();
    this.kept = view;
  }

  /** Storing puts the view into a new output, which would reload Netron and end a drag. */
  store() {
    this.connection.keep(this.view, () => this.netron.isOpen || this.root.closest(".ortlab-stage").matches(":active"));
  }

  /** Asks the kernel, and says so if it is slow to answer. */
  async ask(subject, ...question) {
    const words = "Waiting for the kernel, which is busy. If it has been restarted, run this cell again.";
    const patience = setTimeout(() => this.notify(words), SLOW_KERNEL_MS * (question[0] === "time" ? 6 : 1));
    try {
      return await this.connection.ask(subject, ...question);
    } finally {
      clearTimeout(patience);
      this.notify("");
    }
  }

  notify(words) {
    Object.assign(this.find(".og-toast"), { textContent: words, hidden: !words });
  }

  /** Takes another step of the same model. Expansion, pan and zoom stay. */
  show(scene) {
    const wasByTime = this.outline.color === "time";
    this.outline.show(scene);
    if (wasByTime && !this.isTimed) this.outline.color = "engine";
    this.search();
    this.draw();
    if (wasByTime && !this.isTimed && this.connection.link) this.attempt(() => this.recolor("time"));
  }

  get isTimed() {
    return this.outline.tree.nodes.some((node) => node.seconds !== null);
  }

  async recolor(color) {
    this.wantedColor = color;
    if (color === "time" && !this.isTimed) {
      const { tree } = this.outline;
      this.notify("Timing each node…");
      const scene = await unpacked(await this.ask("Timing", "time"));
      if (this.outline.tree !== tree) return; // a newer step has come
      this.outline.show(scene);
      this.search();
    }
    this.outline.color = this.wantedColor;
    this.draw();
  }

  draw() {
    const { root, outline } = this;
    const { tree } = outline;
    this.drawnWidth = root.clientWidth;
    this.isOnPhone = root.clientWidth < PHONE_WIDTH;
    root.classList.toggle("og-phone", this.isOnPhone);
    root.classList.toggle("og-wide", root.clientWidth >= DETAILS_BESIDE_FROM);
    const picture = new Picture(outline, this.canvas.clientWidth || undefined);
    const legend = picture.legend((root.clientWidth || picture.width) - 28);
    this.content.innerHTML = picture.body();
    this.find(".og-legend").innerHTML = svg({}, legend.width, legend.height, legend.parts);
    this.find(".og-notices").innerHTML = outline.notices.map(({ words, isAlarm }) => tag("div", { class: isAlarm && "og-is-alarm" }, words)).join("");
    this.find(".og-model").textContent = headingOf(tree);
    this.find(".og-summary").textContent = summaryOf(tree);
    this.drawButtons();
    // A frame that grows with its content, as in Colab, cannot say how tall the window is.
    const windowHeight = window === window.top ? innerHeight : screen.availHeight - 150;
    const height = this.fixedHeight ?? clamp(picture.height, 260, Math.max(260, windowHeight - 215));
    // On a phone the page scrolls, and not the picture inside it.
    this.canvas.style.height = `${this.isOnPhone ? picture.height : height}px`;
    this.viewport.resize(picture.width, picture.height);
    this.showSelection();
    this.showMatches();
  }

  drawButtons() {
    const { tree, color } = this.outline;
    const button = (value) => this.find(`.og-colors [value=${value}]`);
    const hasRegions = tree.nodes.some((node) => node.region);
    this.find(".og-open-netron").disabled = !hasRegions;
    button("time").disabled = !hasRegions && !this.isTimed;
    button("stash").disabled = !tree.root.backward.length;
    button("activation").hidden = !tree.root.forward.some(hasValues);
    button("gradient").hidden = !tree.root.backward.some(hasValues);
    for (const each of this.find(".og-colors").children) each.setAttribute("aria-pressed", each.value === color);
  }

  showSelection() {
    const [id, cards] = [this.outline.selected, this.cards];
    const chosen = cards.find((card) => card.dataset.id === id);
    const side = (card) => card.classList.contains("og-forward");
    for (const card of cards) {
      card.classList.toggle("og-selected", card === chosen);
      card.classList.toggle("og-counterpart", card.dataset.key === chosen?.dataset.key && side(card) !== side(chosen));
    }
    for (const wire of this.content.querySelectorAll(".og-wire")) {
      wire.classList.toggle("og-lit", wire.dataset.from === id || wire.dataset.to === id);
    }
    this.root.classList.toggle("og-has-selection", Boolean(chosen));
    this.root.classList.toggle("og-node-selected", Boolean(chosen?.matches(".og-card:not(.og-closed)")));
    this.find(".og-details > div").innerHTML = detailsOf(this.outline);
    this.viewport.covered = this.root.matches(".og-wide, .og-phone") ? 0 : this.find(".og-details").offsetHeight;
    this.viewport.moveBy(0, 0);
  }

  revealSelection(isCentred = false) {
    const { selected } = this;
    if (selected) this.viewport.reveal(selected, isCentred ? this.canvas.clientHeight / 2 : Number(selected.dataset.extent ?? 0));
  }

  search(query = this.input.value) {
    if (query !== this.input.value) this.input.value = query;
    Object.assign(this, { matches: search(this.outline.tree, query), matchIndex: -1 });
    this.showMatches();
  }

  showMatches() {
    const { matches, matchIndex } = this;
    const direct = new Set(matches.map(({ item }) => item.key));
    const around = new Set(matches.flatMap(({ item }) => item.way.map(({ key }) => key)));
    for (const card of this.cards) card.classList.toggle("og-match", (card.matches(".og-opened") ? direct : around).has(card.dataset.key));
    const words = matchIndex >= 0 ? `${matchIndex + 1}/${matches.length}` : String(matches.length);
    this.input.nextElementSibling.textContent = this.input.value.trim() ? words : "";
  }

  stepThroughMatches(step) {
    const count = this.matches.length;
    if (!count) return;
    this.matchIndex = (this.matchIndex < 0 && step < 0 ? count - 1 : this.matchIndex + step + count) % count;
    this.change((outline) => outline.goTo(this.matches[this.matchIndex]));
    this.selected?.scrollIntoView({ block: this.isOnPhone ? "center" : "nearest" });
  }

  change(edit) {
    edit(this.outline);
    this.draw();
    this.revealSelection();
  }

  select(card) {
    this.outline.selected = card?.dataset.id ?? "";
    this.showSelection();
    this.revealSelection();
  }

  activate(target) {
    const card = target.closest("[data-id]");
    const repeat = target.closest("[data-repeat]");
    if (repeat) this.change((outline) => outline.toggleMembers(repeat.dataset.repeat));
    else if (card?.matches(".og-closed, .og-opened")) this.change((outline) => outline.toggle(card.dataset.key));
    else this.select(card);
  }

  /** What a key stands for, if anything. */
  actionFor(key, isShifted = false) {
    const { viewport, netron, selected } = this;
    const toggle = () => selected && this.activate((isShifted && selected.querySelector("[data-repeat]")) || selected);
    return {
      ArrowDown: () => this.walk(1),
      ArrowUp: () => this.walk(-1),
      ArrowLeft: () => this.cross(".og-forward"),
      ArrowRight: () => this.cross(".og-backward"),
      PageDown: () => viewport.moveBy(0, -0.8 * this.canvas.clientHeight),
      PageUp: () => viewport.moveBy(0, 0.8 * this.canvas.clientHeight),
      Enter: toggle,
      " ": toggle,
      Escape: () => this.escape(),
      "+": () => viewport.zoom(1.25),
      "=": () => viewport.zoom(1.25),
      "-": () => viewport.zoom(0.8),
      "/": () => this.input.focus(),
      f: () => viewport.fit(),
      r: () => (viewport.reset(), this.change((outline) => outline.reset())),
      n: () => (netron.isOpen ? netron.close() : netron.openSelection()),
    }[key.length === 1 ? key.toLowerCase() : key];
  }

  escape() {
    if (this.netron.isOpen) return this.netron.close();
    if (!this.selected && !this.input.value) this.canvas.blur();
    this.search("");
    this.select(null);
  }

  walk(step) {
    const side = this.selected?.matches(".og-backward") ? ".og-backward" : ".og-forward";
    const column = this.cards.filter((card) => card.matches(`${side}, .og-opened`)).map((card) => [card.getBBox().y, card]);
    const ordered = column.sort(([first], [second]) => first - second).map(([, card]) => card);
    const next = ordered[this.selected ? ordered.indexOf(this.selected) + step : 0];
    if (!next) return;
    this.select(next);
    next.scrollIntoView({ block: "nearest" });
  }

  cross(side) {
    const other = this.content.querySelector(`.og-counterpart${side}`);
    if (other) this.select(other);
  }
}
