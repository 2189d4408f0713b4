/** The live graph. All markup comes from `tag`, which escapes users' text. */
const SLOW_KERNEL_MS = 2500;
const [PHONE_WIDTH, DETAILS_BESIDE_FROM] = [560, 860];
const LEAST_HEIGHT = 260;
const FRONT_END_HEIGHT = 130; // what JupyterLab's bars take of the window

class GraphView {
  /** `content` has the `view`, and may have a fixed `height` and what `netron` needs. */
  constructor(holder, connection, content, scene) {
    const root = holder.appendChild(Object.assign(document.createElement("div"), { className: "ortlab-graph", innerHTML: GRAPH_SKELETON }));
    Object.assign(this, { root, connection, fixedHeight: content.height, canvas: root.querySelector(".og-canvas") });
    this.outline = new Outline(scene, content.view);
    this.content = this.canvas.querySelector("g");
    this.viewport = new Viewport(this.canvas, this.content, () => this.keep());
    this.viewport.y = content.view.top ?? 0;
    this.netron = new NetronPane(this, content.netron);
    this.searchBox = new SearchBox(this, content.view.query ?? "");
    this.keys = new GraphKeys(this);
    this.find(".og-colors [value=time]").hidden = content.canTime === false;
    if (scene.timeline) new TimelineView(this, scene.timeline);
    this.listen();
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
    return { ...this.outline.view, query: this.searchBox.query, top: Math.round(this.viewport.y / this.viewport.scale) };
  }

  listen() {
    const { root, canvas } = this;
    new ResizeObserver(() => root.clientWidth && root.clientWidth !== this.drawnWidth && requestAnimationFrame(() => this.draw())).observe(root);
    root.closest(".ortlab-stage").addEventListener("ortlab-theme", () => this.netron.isOpen && this.netron.load());
    canvas.addEventListener("click", ({ target }) => this.viewport.wasDragged || this.attempt(() => this.activate(target)));
    this.find(".og-colors").addEventListener("click", ({ target }) => target.value && this.attempt(() => this.recolor(target.value)));
    this.find(".og-toast").addEventListener("click", () => this.notify(""));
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
    this.searchBox.search();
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
      this.searchBox.search();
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
    this.find(".og-summary").innerHTML = summaryOf(tree).split(" · ").map((part) => tag("span", {}, part)).join(" · ");
    this.drawButtons();
    // A frame that grows with its content, as in Colab, cannot say how tall the window is.
    const windowHeight = window === window.top ? innerHeight : screen.availHeight - 150;
    const room = windowHeight - FRONT_END_HEIGHT - this.find(".og-head").offsetHeight - this.find(".og-foot").offsetHeight;
    const height = this.fixedHeight ?? clamp(picture.height, LEAST_HEIGHT, Math.max(LEAST_HEIGHT, room));
    // On a phone the page scrolls, and not the picture inside it.
    this.canvas.style.height = `${this.isOnPhone ? picture.height : height}px`;
    this.viewport.resize(picture.width, picture.height);
    this.showSelection();
    this.searchBox.markMatches();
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
    const { cards } = this;
    const id = this.outline.selected;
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

  change(edit, isCentred = false) {
    edit(this.outline);
    this.draw();
    this.revealSelection(isCentred);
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
}
