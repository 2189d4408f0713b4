/** Starts the outputs that outputs.py wrote, and joins them to their kernel if it is there. */
const LINK_PATIENCE_MS = 2000;
const STORE_AFTER_MS = 350;

/** An output's way to the kernel that made it. `identity` is undefined in a published copy. */
class Connection {
  constructor(identity) {
    this.identity = identity;
    // The link is a widget, which loads a moment after the output, or never.
    this.settled = new Promise((settle) => {
      this.onLink(settle);
      setTimeout(settle, identity ? LINK_PATIENCE_MS : 0);
    });
  }

  /** What gets a reader without a kernel further. */
  get cure() {
    return this.identity ? "run this cell again" : "run the code that made this copy";
  }

  get link() {
    const link = window.ortlabLinks?.get(this.identity);
    return link?.isAlive ? link : null;
  }

  onLink(action) {
    if (this.link) action(this.link);
    else window.addEventListener(`ortlab-link-${this.identity}`, () => this.link && action(this.link), { once: true });
  }

  /** `subject` begins the error that says that there is no kernel. */
  async ask(subject, ...question) {
    await this.settled;
    if (!this.link) throw new Error(`${subject} needs a kernel: ${this.cure}.`);
    return this.link.ask(...question);
  }

  /** Tells the kernel the view at once, and has it stored in the notebook when the reader pauses. */
  keep(view, isBusy) {
    const store = () => (isBusy() ? (this.pause = setTimeout(store, STORE_AFTER_MS)) : this.link?.ask("store"));
    clearTimeout(this.pause);
    this.settled.then(() => this.link?.ask("view", view));
    this.pause = setTimeout(() => this.settled.then(store), STORE_AFTER_MS);
  }
}

/** The element that a view lives in. It outlives the output's HTML, which the kernel replaces to store it. */
class Stage {
  constructor(identity) {
    const root = (this.root = document.createElement("div"));
    this.connection = new Connection(identity);
    this.scrolls = new Map();
    root.addEventListener("scroll", ({ target }) => this.scrolls.set(target, target.scrollTop), true);
    root.addEventListener("focusin", ({ target }) => (this.focused = target));
    root.addEventListener("focusout", () => setTimeout(() => root.contains(document.activeElement) || (this.focused = null)));
  }

  enter(output) {
    output.querySelector("img").hidden = true;
    output.append(this.root);
    for (const [element, top] of this.scrolls) element.scrollTop = top;
    this.focused?.focus({ preventScroll: true });
    this.followTheme();
  }

  followTheme() {
    const { root } = this;
    if (!root.isConnected) return;
    const [red, green, blue] = getComputedStyle(root.parentElement).color.match(/[\d.]+/g).map(Number);
    const flag = document.body.dataset.jpThemeLight;
    const theme = (flag ? flag === "false" : red + green + blue > 384) ? "og-dark" : "og-light";
    if (root.classList.contains(theme)) return;
    root.className = `ortlab-stage ${theme}`;
    root.dispatchEvent(new Event("ortlab-theme"));
  }
}

/** Plain keys are ours. JupyterLab keeps those that save the notebook and run the cell. */
function shareKeys(event) {
  const root = event.target.closest?.(".ortlab-stage");
  if (!root) return;
  const hasCommand = event.ctrlKey || event.metaKey;
  const runsCell = event.key === "Enter" && (hasCommand || event.altKey || (event.shiftKey && event.target.type !== "search"));
  root.toggleAttribute("data-lm-suppress-shortcuts", !runsCell && !(hasCommand && event.key.toLowerCase() === "s"));
}

/** Runs once on a page, and returns the function that starts its new outputs. */
function setUp(css) {
  let stages = [];
  const followThemes = () => stages.forEach((stage) => stage.followTheme());
  document.head.append(Object.assign(document.createElement("style"), { textContent: css }));
  window.addEventListener("keydown", shareKeys, true);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", followThemes);
  for (const element of [document.body, document.documentElement]) new MutationObserver(followThemes).observe(element, { attributes: true });

  async function start(output) {
    const identity = output.dataset.link;
    const earlier = identity && stages.find((stage) => stage.connection.identity === identity && !stage.root.isConnected);
    if (earlier) return earlier.enter(output);
    const stage = new Stage(identity);
    stages = [...stages.filter(({ root, connection }) => root.isConnected || connection.link), stage];
    stage.enter(output);
    try {
      const content = JSON.parse(output.querySelector("script").textContent);
      const View = content.kind === "panel" ? PanelView : GraphView;
      new View(stage.root, stage.connection, content, await unpacked(content.scene));
    } catch (error) {
      stage.root.replaceWith(Object.assign(output.querySelector("img"), { hidden: false }));
      throw error;
    }
  }

  return (own) => {
    // A notebook's script runs beside its own output. A published page has one script, after them all.
    const outputs = own?.dataset.link ? [own] : document.querySelectorAll(".ortlab-output");
    for (const output of outputs) if (output.querySelector(":scope > script") && !output.querySelector(".ortlab-stage")) start(output);
  };
}
