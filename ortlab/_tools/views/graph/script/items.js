/** The tree that tree.py built, as it arrives from scene.py. */
const stashOf = (nodes) => sum(nodes, (node) => node.stashed_bytes);
const secondsOf = (nodes) => sum(nodes, (node) => node.seconds);
const isPythonOp = (node) => node.runs_in === "pythonop";

/** What one row stands for: an operator with its gradient nodes, a call of a module, a group, or a repeat. */
class Item {
  constructor({ key, kind, module, call, children = [], forward = [], backward = [] }, allNodes, parent = null) {
    Object.assign(this, { key, kind, module, call, parent });
    this.children = children.map((child) => new Item(child, allNodes, this));
    this.isLeaf = kind === "operator";
    const side = (phase, own) => (this.isLeaf ? own.map((index) => allNodes[index]) : this.children.flatMap((child) => child[phase]));
    this.forward = side("forward", forward);
    this.backward = side("backward", backward);
    this.nodes = this.forward.concat(this.backward);
  }

  /** What takes this item's row: for a module that holds only equal blocks, their repeat. */
  get shown() {
    const [only, ...others] = this.children;
    return this.kind === "module" && !others.length && only?.kind === "repeat" && only.children[0].kind === "module" ? only : this;
  }

  /** What opens on a click: for a repeat, its first member, which stands for them all. */
  get handle() {
    return this.kind === "repeat" && !this.children[0].isLeaf ? this.children[0] : this;
  }

  /** The items from the root down to this one. */
  get way() {
    return this.parent ? [...this.parent.way, this] : [this];
  }

  /** This item and all inside it. */
  get all() {
    return [this, ...this.children.flatMap((child) => child.all)];
  }
}

/** One step: its own facts, its nodes, and their tree. */
class Tree {
  constructor(scene) {
    const { columns, tensors } = scene;
    const names = Object.keys(columns);
    this.step = scene.step;
    this.module = scene.module;
    this.hasTimeline = Boolean(scene.timeline);
    this.classes = new Map(Object.entries(scene.step.modules));
    this.frozen = new Set(scene.step.frozen);
    this.nodes = (columns.id ?? []).map((_, index) => {
      const node = {};
      for (const name of names) node[name] = columns[name][index];
      node.shapes = node.shapes.map((number) => tensors[number]);
      node.input_shapes = node.input_shapes.map((number) => tensors[number]);
      return node;
    });
    this.root = new Item(scene.root, this.nodes);
    this.hasSeveralPasses = this.nodes.some((node) => node.backward_pass > 1);
    this.items = new Map(this.root.all.map((item) => [item.key, item]));
    this.homes = new Map(); // a node's id -> the node, and the operator item that holds it
    for (const item of this.items.values()) {
      if (item.isLeaf) for (const node of item.nodes) this.homes.set(node.id, { item, node });
    }
    // An edge is the id of a node, and that of its reader, or null for one outside the module that is drawn.
    this.edges = this.nodes.flatMap((node) => node.inputs.map((source) => [source, node.id]));
    this.readers = grouped(this.edges.concat(scene.read_outside.map((id) => [id, null])), ([source]) => source);
  }

  classOf(item) {
    if (item.kind === "repeat") return this.classOf(item.children[0]);
    return item.kind === "module" ? (this.classes.get(item.module) ?? "") : "";
  }

  /** A test of whether something other than these nodes reads a node. */
  readerTest(nodes) {
    const inside = new Set(nodes.map((node) => node.id));
    return (node) => this.readers.get(node.id)?.some(([, reader]) => !inside.has(reader)) ?? false;
  }

  /** Which of the `candidates` gives the result that these forward nodes hand on. The last may only update a buffer. */
  resultOf(candidates, nodes = candidates) {
    const isReadOutside = this.readerTest(nodes);
    const isLoss = (node) => !this.readers.has(node.id) && node.shapes[0]?.shape.length === 0 && node.shapes[0].dtype.includes("float");
    return candidates.findLast((node) => isReadOutside(node) || isLoss(node)) ?? candidates.at(-1);
  }
}
