const [CARD_HEIGHT, NODE_HEIGHT, PYTHON_OP_HEIGHT] = [26, 22, 42];
const [GAP, FRAME_HEAD, FRAME_FOOT, TOP] = [9, 22, 5, 34];
const [WIDEST, WIDEST_ONE_SIDED, NARROWEST] = [932, 600, 320];

/**
 * Places the visible rows: forward runs down the left column, backward up the right one.
 * With less room the cards get narrower, so that the text keeps its size.
 */
class Layout {
  constructor(outline, room = Infinity) {
    this.isTwoSided = outline.tree.root.backward.length > 0;
    this.width = Math.floor(clamp(room, NARROWEST, this.isTwoSided ? WIDEST : WIDEST_ONE_SIDED));
    this.margin = Math.round(clamp((this.width - 220) / 8, 18, 80)); // holds frames and the wires that skip rows
    this.gutter = this.isTwoSided ? Math.round(clamp(this.width / 7.5, 68, 120)) : 0; // holds the stash
    this.cardWidth = (this.width - 2 * this.margin - this.gutter) / (this.isTwoSided ? 2 : 1);
    Object.assign(this, { height: TOP, cards: [], bands: [] }); // a band is the vertical extent of a row
    for (const row of outline.rows()) this.place(row, 0);
    const links = this.links(outline.tree.edges);
    this.wires = ["forward", "backward"].flatMap((phase) => this.route(this.cards.filter((card) => card.phase === phase), links));
  }

  left(phase) {
    return phase === "forward" ? this.margin : this.margin + this.cardWidth + this.gutter;
  }

  place(row, level) {
    const { item } = row;
    const top = this.height;
    if (isFrame(row)) {
      this.height += FRAME_HEAD;
      for (const inner of row.rows) this.place(inner, level + 1);
      this.bands.push({ row, level, top: top + 6, bottom: this.height - 2 });
      this.height += FRAME_FOOT;
      return;
    }
    const height = !item.isLeaf ? CARD_HEIGHT : item.nodes[0].python_op ? PYTHON_OP_HEIGHT : NODE_HEIGHT;
    const backward = item.isLeaf ? item.backward.map((node) => [node]).reverse() : present(item.backward.length && item.backward);
    const whole = Math.max(backward.length, 1) * (height + GAP) - GAP;
    const add = (phase, nodes, y) => {
      const id = item.isLeaf ? `node:${nodes[0].id}` : `${phase}:${item.key}`;
      this.cards.push({ id, row, phase, nodes, x: this.left(phase), y, width: this.cardWidth, height, middle: y + height / 2 });
    };
    if (item.forward.length) add("forward", item.forward, top + (whole - height) / 2);
    backward.forEach((nodes, index) => add("backward", nodes, top + index * (height + GAP)));
    this.bands.push({ row, level, top, bottom: top + whole });
    this.height += whole + GAP;
  }

  /** The cards that each card feeds. */
  links(edges) {
    for (const { row } of [...this.bands].sort((first, second) => first.level - second.level)) {
      if (standsForOthers(row)) edges = ontoFirstMember(edges, row.repeat.children);
    }
    const placed = new Map(this.cards.flatMap((card) => card.nodes.map((node) => [node.id, { card, node }])));
    const links = new Map(this.cards.map((card) => [card, new Set()]));
    for (const [sourceId, targetId] of edges) {
      const [source, target] = [placed.get(sourceId), placed.get(targetId)?.card];
      if (!source || !target || source.card === target || source.card.phase !== target.phase) continue;
      // Between collapsed modules, rebuilt values would double every wire the other way.
      if (!source.node.recomputed || (source.card.row.item.isLeaf && target.row.item.isLeaf)) links.get(source.card).add(target);
    }
    return links;
  }

  /** A wire's `lane` is the x at which it passes other cards. Wires from one card share a lane, and short ones take the inner lanes. */
  route(column, links) {
    const position = new Map(column.map((card, index) => [card, index]));
    const wires = [];
    const detours = [];
    for (const source of column) {
      const goesDown = source.phase === "forward";
      const isNext = (target) => position.get(target) === position.get(source) + (goesDown ? 1 : -1);
      const targets = [...links.get(source)];
      wires.push(...targets.filter(isNext).map((target) => ({ source, target, lane: null })));
      const far = targets.filter((target) => !isNext(target));
      // Each card has two slots, so that a wire can leave it in the lane by which another arrived.
      const slots = [2 * position.get(source) + Number(goesDown), ...far.map((card) => 2 * position.get(card) + Number(!goesDown))];
      if (far.length) detours.push({ source, far, low: Math.min(...slots), high: Math.max(...slots) });
    }
    const lanes = [];
    for (const detour of detours.sort((first, second) => first.high - first.low - (second.high - second.low))) {
      const free = lanes.find((lane) => lane.every((other) => other.high < detour.low || other.low > detour.high));
      if (free) free.push(detour);
      else lanes.push([detour]);
    }
    lanes.forEach((lane, index) => {
      const offset = Math.min(14, 0.5 * this.margin) + index * Math.min(7, (0.42 * this.margin) / lanes.length);
      for (const { source, far } of lane) {
        const x = source.phase === "forward" ? source.x - offset : source.x + source.width + offset;
        wires.push(...far.map((target) => ({ source, target, lane: x })));
      }
    });
    return wires;
  }
}

/** One member is drawn for a whole repeat, so it takes over the others' wires to the outside. */
function ontoFirstMember(edges, members) {
  const twins = new Map();
  for (const member of members) {
    member.nodes.forEach((node, index) => twins.set(node.id, { id: members[0].nodes[index].id, member }));
  }
  const moved = [];
  for (const [sourceId, targetId] of edges) {
    const [source, target] = [twins.get(sourceId), twins.get(targetId)];
    if (!source || !target || source.member === target.member) moved.push([source?.id ?? sourceId, target?.id ?? targetId]);
  }
  return moved;
}
