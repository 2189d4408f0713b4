/** The panel's controls around a graph. panel/readouts.py writes the `facts`; with no kernel, the stored presets answer. */
const TOGGLES = { training: ["train", "eval"], gradients: ["gradients", "no_grad"], ort: ["ORT", "PyTorch"] };
const PRESETS = {
  off: "Keep everything that backward needs",
  cheap: "Rebuild what needs no matrix product or convolution",
  layers: "Keep only the inputs of each block",
};
const PANEL_GRAPH_HEIGHT = 400;
const WAITING_AFTER_MS = 600;
const LINK_CHECK_MS = 1000;
const buttonGroup = (attributes, buttons) => tag("div", { class: "og-group", role: "group", ...attributes }, buttons);
const PANEL_SKELETON = `
  <div class="og-tools op-modes">
    ${Object.entries(TOGGLES).map(([name, labels]) => buttonGroup({ "data-toggle": name }, labels.map((label) => tag("button", {}, label)))).join("")}
    ${buttonGroup({ class: "og-group op-providers", "aria-label": "Provider" }, [])}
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
    Object.assign(this, { root, connection, packedScene: content.scene, presets: content.presets, click: 0 });
    this.graph = new GraphView(this.find(".op-graph"), connection, { ...content, height: PANEL_GRAPH_HEIGHT }, scene);
    const shows = {
      facts: (facts, model) => this.showAnswer(facts, model.get("scene")),
      trail: (trail) => this.showTrail(trail),
      status: (status) => this.showStatus(status),
      presets: (presets) => (this.presets = presets),
    };
    this.showFacts(content.facts);
    for (const name of ["trail", "status"]) shows[name](content[name]);
    this.listen();
    connection.onLink(({ model }) => {
      for (const [name, show] of Object.entries(shows)) {
        model.on(`change:${name}`, () => show(model.get(name), model));
        show(model.get(name), model);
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
      if (!target.matches("button")) return;
      const name = target.parentElement.dataset.toggle;
      const change = name ? { [name]: !target.previousElementSibling } : { provider: target.value || null, ort: true };
      const mode = { ...this.facts.mode, ...change };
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
    await this.connection.settled;
    const isOfThisMode = JSON.stringify(this.presets[name]?.facts.mode) === JSON.stringify(this.facts.mode);
    const stored = isOfThisMode && !(this.facts.isStale && this.connection.link) ? this.presets[name] : null;
    if (stored) this.showScene(stored.scene);
    const expected = { error: "", preset: name, ...stored?.facts };
    if (stored && !this.connection.link) this.showFacts(expected);
    else this.request("This preset", "choose", name, expected);
  }

  /** The controls show what is `expected` until the kernel has answered this click. Older figures fade meanwhile. */
  async request(subject, action, value, expected) {
    const before = this.facts;
    this.showFacts({ ...before, error: "", ...expected, isPending: !("stash" in expected) });
    clearTimeout(this.patience);
    const words = "waiting: this takes effect when the running cell or measurement ends";
    this.patience = setTimeout(() => this.showStatus({ activity: words }), WAITING_AFTER_MS);
    try {
      await this.connection.ask(subject, action, value, ++this.click);
    } catch (error) {
      clearTimeout(this.patience);
      this.showFacts({ ...before, error: error.message });
    }
  }

  /** An answer to an earlier click would undo the newest. */
  showAnswer(facts, scene) {
    if (facts.click < this.click) return;
    this.click = facts.click;
    this.showFacts(facts);
    this.showScene(scene);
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
    this.showProviders(facts);
    this.root.classList.toggle("op-pending", Boolean(facts.isPending));
    this.find(".op-recompute").disabled = !facts.recomputes;
    if (facts.isPending || !this.find(".op-budget input").matches(":active")) {
      this.find(".op-budget input").value = budget;
      this.find(".op-budget output").value = `${budget}%`;
    }
    this.showPlans(facts.plans);
    this.find(".op-stash b").textContent = stash.size;
    this.find(".op-stash span").textContent = stash.words;
    Object.assign(this.find(".op-bar div").style, { width: percent(stash.share), background: stash.color });
    this.find(".op-code code").textContent = facts.code;
    this.find(".op-code div").textContent = facts.remark;
    this.find(".op-error").textContent = facts.error;
  }

  showProviders({ providers, mode }) {
    const group = this.find(".op-providers");
    const button = (value) => tag("button", { value, title: value ? "ORT on this provider" : "The best provider for each region" }, value || "best");
    group.hidden = providers.length < 2;
    group.innerHTML ||= ["", ...providers].map(button).join("");
    for (const each of group.children) each.setAttribute("aria-pressed", mode.ort && each.value === (mode.provider ?? ""));
  }

  /** While the plans are the same ones, their rows stay put under the pointer. */
  showPlans(plans) {
    const list = this.find(".op-plans");
    const rows = new Map([...list.children].map((row) => [row.firstChild.value, row]));
    if (rows.size !== plans.length || plans.some(({ name }) => !rows.has(name))) {
      const words = ({ title, subtitle }) => tag("span", {}, title, subtitle && tag("small", {}, subtitle));
      const row = (plan) => tag("label", {}, tag("input", { type: "checkbox", value: plan.name }), words(plan), tag("b", {}), tag("i", {}));
      list.innerHTML = plans.map(row).join("");
    }
    for (const row of list.children) {
      const [box, , saved, extra] = row.children;
      const plan = plans.find(({ name }) => name === box.value);
      box.checked = plan.enabled;
      saved.textContent = plan.saved;
      extra.textContent = plan.extra;
      row.title = plan.hint;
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
