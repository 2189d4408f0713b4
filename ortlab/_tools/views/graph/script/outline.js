const MOST_CARDS = 2000;
const MOST_LISTED = 48;

/** A step's tree with what is expanded, selected and coloured in it. It never shows more than MOST_CARDS nodes. */
class Outline {
  /** `view` is what an earlier outline's `view` gave, or only a colour. */
  constructor(scene, view) {
    this.color = view.color;
    this.load(scene);
    if (view.opened) Object.assign(this, { opened: new Set(view.opened), selected: view.selected });
    if (!view.opened || this.countCards() > MOST_CARDS) this.reset();
  }

  get view() {
    return { color: this.color, opened: [...this.opened].sort(), selected: this.selected };
  }

  /** Sentences to show above the picture. */
  get notices() {
    const { step, nodes } = this.tree;
    const remarks = [this.remark, this.depthNotice, ...(nodes.length ? [] : step.notes)];
    const all = [[step.error, true], [step.finding, Boolean(step.first_nonfinite)], ...remarks.map((words) => [words, false])];
    return all.filter(([words]) => words).map(([words, isAlarm]) => ({ words, isAlarm }));
  }

  load(scene) {
    Object.assign(this, { tree: new Tree(scene), depth: scene.depth, remark: scene.remark, depthNotice: "" });
  }

  /** Takes another step of the same model, and keeps what is expanded. */
  show(scene) {
    const wasEmpty = !this.tree.nodes.length;
    this.load(scene);
    if (wasEmpty || !this.tree.nodes.length || this.countCards() > MOST_CARDS) this.reset();
  }

  reset() {
    this.selected = "";
    this.opened = this.depth ? new Set() : firstView(this.tree);
    for (let level = 1; level < this.depth; level += 1) {
      const closed = this.visible().filter((row) => !isFrame(row) && !row.item.isLeaf);
      if (!closed.length) break;
      const refusal = this.attempt([...this.opened, ...closed.map((row) => row.item.handle.key)]);
      if (refusal) {
        this.depthNotice = `Not expanded to depth ${this.depth}. ${refusal.message}`;
        break;
      }
    }
    if (!this.depth && MEASURES[this.color]?.isLogarithmic) this.listRepeats();
    const firstNonfinite = this.tree.homes.get(this.tree.step.first_nonfinite);
    if (firstNonfinite) this.goTo(firstNonfinite);
  }

  /** Equal layers differ in their values, so each gets a row. */
  listRepeats() {
    for (const { item, repeat } of this.visible()) {
      const folded = repeat ?? item;
      if (folded.kind !== "repeat" || folded.children.length > MOST_LISTED) continue;
      this.attempt([...this.openedWithout(folded.children[0].key), folded.key]);
    }
  }

  rows() {
    return rowsIn(this.tree.root, this.tree.module, this.opened);
  }

  visible() {
    return flattened(this.rows());
  }

  /** Expands or collapses an item. A repeat opens as its first member, which stands for them all. */
  toggle(key) {
    const item = this.tree.items.get(key);
    this.change(this.opened.has(key) ? this.openedWithout(key) : [...this.opened, item.handle.key]);
    this.selected = this.cardFor(item);
  }

  /** Lists every member of a repeat, or folds them again. */
  toggleMembers(key) {
    const item = this.tree.items.get(key);
    const others = this.openedWithout(key, item.children[0].key);
    this.change(this.opened.has(key) ? others : [...others, key]);
    this.selected = this.cardFor(item);
  }

  /** Selects an item or one of its nodes, and expands what hides it. If that is too much, all else collapses. */
  goTo({ item, node }) {
    const around = item.way.slice(0, -1);
    const isShownAnyway = (outer, index) => outer.kind === "repeat" && around[index + 1] === outer.children[0];
    const needed = around.filter((outer, index) => !isShownAnyway(outer, index)).map((outer) => outer.key);
    if (this.attempt([...this.opened, ...needed])) this.change(needed);
    this.selected = node ? `node:${node.id}` : this.cardFor(item);
  }

  /** The item of the selected card and, on an operator's card, its node. */
  get selection() {
    const [kind] = this.selected.split(":");
    const name = this.selected.slice(kind.length + 1);
    return kind === "node" ? (this.tree.homes.get(name) ?? {}) : { item: this.tree.items.get(name) };
  }

  /** The id of what is drawn for an item, which may be the frame of its first member or its repeat's card. */
  cardFor(item) {
    const isFolded = (row) => !isFrame(row) && row.item.kind === "repeat" && row.item.children[0] === item;
    const row = this.visible().find((each) => each.item === item || each.repeat === item || isFolded(each));
    if (!row || row.item.isLeaf) return row?.item.key ?? "";
    return `${isFrame(row) ? "frame" : row.item.forward.length ? "forward" : "backward"}:${row.item.key}`;
  }

  openedWithout(...keys) {
    return [...this.opened].filter((key) => !keys.includes(key));
  }

  countCards() {
    const cardsOf = (item) => (item.isLeaf ? item.nodes.length : present(item.forward.length, item.backward.length).length);
    return sum(this.visible(), (row) => (isFrame(row) ? 0 : cardsOf(row.item)));
  }

  /** Expands exactly these items, or else changes nothing and returns the error. */
  attempt(keys) {
    const before = this.opened;
    this.opened = new Set(keys);
    const count = this.countCards();
    if (count <= MOST_CARDS) return null;
    this.opened = before;
    const limit = withCommas(MOST_CARDS);
    return new Error(`That would show ${withCommas(count)} nodes, and the limit is ${limit}. Collapse something first, or draw one module.`);
  }

  change(keys) {
    const refusal = this.attempt(keys);
    if (refusal) throw refusal;
    this.depthNotice = "";
  }
}

/** Finds modules and nodes by name, visible or not, from top to bottom. A module that matches hides the matches inside it. */
function search(tree, query) {
  const text = query.trim().toLowerCase();
  const has = (...names) => names.join(" ").toLowerCase().includes(text);
  const matchesIn = (parent) =>
    parent.children.flatMap((item) => {
      if (item.isLeaf) {
        const node = item.nodes.find((each) => has(...searchWords(each)));
        return node ? [{ item, node }] : [];
      }
      return item.kind === "module" && has(item.module, tree.classOf(item)) ? [{ item: item.shown }] : matchesIn(item);
    });
  return text ? matchesIn(tree.root) : [];
}

function searchWords(node) {
  const kinds = [node.runs_in !== "ort" && kindOf(node), node.recomputed && "recomputed", node.is_frozen && "frozen"];
  return present(node.op, wholeOperator(node), node.torch_op, node.provider, ...kinds, isDamaged(node) && nonfiniteName([node]));
}
