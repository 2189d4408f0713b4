/** The panel's controls around a graph. panel/readouts.py writes the `facts`; with no kernel, the stored presets answer. */
const TOGGLES = { training: ["train", "eval"], gradients: ["gradients", "no_grad"], ort: ["ORT", "PyTorch"] };
const PRESETS = {
  off: "Keep everything that backward needs",
  cheap: "Rebuild what needs no matrix product or convolution",
  layers: "Keep only the inputs of each block",
};
const [PANEL_GRAPH_HEIGHT, WAITING_AFTER_MS, LINK_CHECK_MS] = [400, 600, 1000];
const buttonGroup = (attributes, buttons) => tag("div", { class: "og-group", role: "group", ...attributes }, buttons);
const PANEL_SKELETON = `
  <div class="og-tools op-modes">
    ${Object.entries(TOGGLES).map(([name, labels]) => buttonGroup({ "data-toggle": name }, labels.map((label) => tag("button", {}, label)))).join("")}
    <div class="op-status" role="status"></div>
  </div>
  <div class="op-error" role="alert"></div>
  <div class="op-body">
    <div class="op-side">
      <fieldset class="op-recompute">
        <div class="og-tools op-row"><b>Recompute</b>
          ${buttonGroup({ class: "og-group op-presets" }, Object.entries(PRESETS).map(([value, title]) => tag("button", { value, title }, value)))}
        </div>
        <label class="op-row op-budget">budget <input type="range" min="1" max="100"><output></output></label>
        <div class="op-plans"></div>
      </fieldset>
      <div class="op-stash"><b></b> <span></span><div class="op-bar"><div></div></div></div>
      <img class="op-plot" alt="Memory kept after forward against the time of a step, for each measured point">
      <div class="op-key"></div>
    </div>
    <div class="op-graph"></div>
  </div>
  <div class="op-code"><code></code><div></div></div>
  <details class="op-table op-points"><summary></summary><table></table></details>
  <details class="op-table op-log"><summary></summary><table></table></details>`;

class PanelView {
  constructor(holder, connection, content, scene) {
    const root = holder.appendChild(Object.assign(document.createElement("div"), { className: "ortlab-panel", innerHTML: PANEL_SKELETON }));
    Object.assign(this, { root, connection, packedScene: content.scene, presets: content.presets });
    this.graph = new GraphView(this.find(".op-graph"), connection, { ...content, height: PANEL_GRAPH_HEIGHT }, scene);
    this.shows = {
      facts: (facts) => this.showFacts(facts),
      trail: (trail) => this.showTrail(trail),
      status: (status) => this.showStatus(status),
      scene: (packed) => this.showScene(packed),
      presets: (presets) => (this.presets = presets),
    };
    for (const name of ["facts", "trail", "status"]) this.shows[name](content[name]);
    this.listen();
    connection.onLink(({ model }) => {
      for (const [name, show] of Object.entries(this.shows)) {
        model.on(`change:${name}`, () => show(model.get(name)));
        show(model.get(name));
      }
      model.on("change:status", () => model.get("status").activity || this.graph.store());
      connection.link.ask("view", this.graph.view);
      const check = setInterval(() => connection.link || (clearInterval(check), this.showStatus(this.status)), LINK_CHECK_MS);
    });
    connection.settled.then(() => ((this.isSettled = true), this.showStatus(this.status)));
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  listen() {
    const budget = this.find(".op-budget input");
    this.find(".op-modes").addEventListener("click", ({ target }) => {
      const name = target.matches("button") && target.parentElement.dataset.toggle;
      if (!name) return;
      const mode = { ...this.facts.mode, [name]: !target.previousElementSibling };
      this.request("Another mode", "mode", mode, { mode });
    });
    this.find(".op-presets").addEventListener("click", ({ target }) => target.value && this.choosePreset(target.value));
    budget.addEventListener("input", () => (this.find(".op-budget output").value = `${budget.value}%`));
    budget.addEventListener("change", () => this.request("A budget", "choose", `${budget.value}%`, { preset: null, budget: budget.value }));
    this.find(".op-plans").addEventListener("change", () => {
      const ticked = [...this.root.querySelectorAll(".op-plans input:checked")].map((box) => box.value);
      const plans = this.facts.plans.map((plan) => ({ ...plan, enabled: ticked.includes(plan.name) }));
      this.request("Choosing plans", "choose", ticked.length ? ticked : "off", { preset: null, plans });
    });
  }

  /** A preset is stored in the output, so it shows at once: during a long cell, and with no kernel. */
  async choosePreset(name) {
    const stored = this.presets[name];
    if (stored) this.showScene(stored.scene);
    await this.connection.settled;
    const expected = { ...this.facts, error: "", preset: name, ...stored?.facts };
    if (stored && !this.connection.link) this.showFacts(expected);
    else this.request("This preset", "choose", name, expected);
  }

  /** The controls show what is `expected` until the kernel says what holds. */
  async request(subject, action, value, expected) {
    const before = this.facts;
    this.showFacts({ ...before, error: "", ...expected });
    clearTimeout(this.patience);
    const words = "waiting: this takes effect when the running cell or measurement ends";
    this.patience = setTimeout(() => this.showStatus({ activity: words }), WAITING_AFTER_MS);
    try {
      await this.connection.ask(subject, action, value);
    } catch (error) {
      clearTimeout(this.patience);
      this.showFacts({ ...before, error: error.message });
    }
  }

  async showScene(packed) {
    if (packed === this.packedScene) return;
    this.packedScene = packed;
    const scene = await unpacked(packed);
    if (packed === this.packedScene) this.graph.show(scene);
  }

  showFacts(facts) {
    const { mode, preset, budget, stash } = (this.facts = facts);
    for (const group of this.root.querySelectorAll("[data-toggle]")) {
      [...group.children].forEach((button, index) => button.setAttribute("aria-pressed", mode[group.dataset.toggle] === (index === 0)));
    }
    for (const button of this.find(".op-presets").children) button.setAttribute("aria-pressed", button.value === preset);
    this.find("[data-toggle=ort] button").textContent = facts.wrappedName;
    this.find(".op-recompute").disabled = !facts.recomputes;
    this.find(".op-budget input").value = budget;
    this.find(".op-budget output").value = `${budget}%`;
    this.showPlans(facts.plans);
    this.find(".op-stash b").textContent = stash.size;
    this.find(".op-stash span").textContent = stash.words;
    Object.assign(this.find(".op-bar div").style, { width: percent(stash.share), background: stash.color });
    this.find(".op-code code").textContent = facts.code;
    this.find(".op-code div").textContent = facts.remark;
    this.find(".op-error").textContent = facts.error;
  }

  /** While the plans are the same ones, their rows stay put under the pointer. */
  showPlans(plans) {
    const list = this.find(".op-plans");
    const rows = new Map([...list.children].map((row) => [row.firstChild.value, row]));
    if (rows.size !== plans.length || plans.some(({ name }) => !rows.has(name))) {
      const row = ({ name, title }) => tag("label", {}, tag("input", { type: "checkbox", value: name }), tag("span", {}, title), tag("b", {}), tag("i", {}));
      list.innerHTML = plans.map(row).join("");
    }
    for (const row of list.children) {
      const [box, , saved, extra] = row.children;
      const plan = plans.find(({ name }) => name === box.value);
      [box.checked, saved.textContent, extra.textContent, row.title] = [plan.enabled, plan.saved, plan.extra, plan.hint];
    }
  }

  showTrail({ plot, key, points, log }) {
    this.find(".op-key").innerHTML = key.map(([sign, color, words]) => tag("span", {}, tag("b", { style: `color:${color}` }, sign), words)).join("");
    Object.assign(this.find(".op-plot"), { src: plot, hidden: !plot });
    for (const [selector, { title, rows }] of [[".op-points", points], [".op-log", log]]) {
      this.find(`${selector} summary`).textContent = title;
      this.find(`${selector} table`).innerHTML = rows.map((cells) => tag("tr", {}, cells.map((cell) => tag("td", {}, cell)))).join("");
    }
  }

  showStatus(status) {
    const isSaved = this.isSettled && !this.connection.link;
    const saved = `As it was saved. The presets still work; for the rest, ${this.connection.cure}.`;
    this.status = status;
    clearTimeout(this.patience);
    this.find(".op-status").classList.toggle("op-busy", Boolean(status.activity) && !isSaved);
    this.find(".op-status").textContent = isSaved ? saved : status.activity ? `${status.activity}…` : status.point;
  }
}
