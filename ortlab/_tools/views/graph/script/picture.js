const [HEAD_HEIGHT, NOTICE_HEIGHT, LEGEND_HEIGHT] = [50, 17, 24];

/** One drawing of an outline as it is now, for a given width: bare for the live view, or whole as a file. */
class Picture {
  constructor(outline, room) {
    const { tree, color } = outline;
    const layout = new Layout(outline, room);
    Object.assign(this, { outline, tree, layout, width: layout.width, height: layout.height + 4 });
    this.heat = color === "engine" ? null : new Heat(outline, layout, color);
  }

  /** One self-contained element with heading, legend and styles. */
  document(theme, stylesheet) {
    const { tree, width } = this;
    const notices = this.outline.notices.flatMap(({ words, isAlarm }) =>
      wrapped(words, width - 32, LARGE).map((line) => [line, isAlarm ? "og-alarming" : "og-notice"]),
    );
    const top = HEAD_HEIGHT + NOTICE_HEIGHT * notices.length;
    const legend = this.legend(width - 32);
    const height = top + this.height + legend.height + 6;
    const big = { size: 16, isBold: true };
    return svg(
      { class: `og-${theme}`, role: "img", "aria-label": `${headingOf(tree)}: ${summaryOf(tree)}`, style: "max-width:100%;height:auto" },
      width,
      height,
      tag("style", {}, new Markup(stylesheet)),
      tag("rect", { class: "og-paper", width, height, rx: 8 }),
      text("og-heading", 16, 20, shortened(headingOf(tree), width - 32, big), big),
      text("og-muted", 16, 39, summaryOf(tree)),
      notices.map(([line, classes], index) => text(classes, 16, HEAD_HEIGHT + 8 + NOTICE_HEIGHT * index, line, { size: LARGE })),
      moved(0, top, this.body()),
      moved((width - legend.width) / 2, top + this.height, legend.parts),
    );
  }

  body() {
    const { tree, layout } = this;
    if (!layout.cards.length) return text("og-muted", this.width / 2, 20, "No operator ran in this step.", { anchor: "middle" });
    const frames = layout.bands.filter((band) => isFrame(band.row)).sort((first, second) => first.top - second.top);
    const leaves = layout.isTwoSided ? layout.bands.filter((band) => !isFrame(band.row)) : [];
    const mostStashed = largest(leaves, (band) => stashOf(band.row.item.nodes));
    return tag(
      "g",
      {},
      this.columnNames(),
      frames.map((band) => this.frame(band)),
      leaves.map((band) => [this.bridge(band, mostStashed), this.flow(band)]),
      layout.cards.map((card) => drawCard(tree, card, this.heat)),
      layout.wires.map((wire) => this.wire(wire)),
      frames.map((band) => drawHeading(tree, layout, band)),
    );
  }

  columnNames() {
    const { layout } = this;
    const name = (words, x) => tag("text", { class: "og-column", x, y: 20, "text-anchor": "middle" }, words);
    const above = (phase) => layout.left(phase) + layout.cardWidth / 2;
    return [name("FORWARD ↓", above("forward")), layout.isTwoSided && [name("STASH", this.width / 2), name("BACKWARD ↑", above("backward"))]];
  }

  frame({ level, top, bottom }) {
    const x = (this.layout.margin / 80) * (8 + 6 * Math.min(level, 4));
    return tag("rect", { class: "og-frame", x, y: top, width: this.width - 2 * x, height: bottom - top, rx: 9 });
  }

  /** What joins the two passes of a row: a ribbon as thick as its stash, or else a line. */
  bridge({ row: { item }, top, bottom }, mostStashed) {
    const { margin, cardWidth, gutter } = this.layout;
    const [left, middle] = [margin + cardWidth, (top + bottom) / 2];
    const stashed = stashOf(item.nodes);
    const parts = [];
    if (item.isLeaf && item.backward.length > 1) {
      const [centre, right] = [left + gutter / 2, left + gutter];
      const upper = d`M${left} ${middle - 8}C${centre} ${middle - 8} ${centre} ${top - 2} ${right} ${top - 2}h${cardWidth - 4}`;
      const lower = d`V${bottom + 2}H${right}C${centre} ${bottom + 2} ${centre} ${middle + 8} ${left} ${middle + 8}z`;
      parts.push(path("og-band", upper + lower));
    }
    if (stashed) {
      const height = 2 + 16 * Math.sqrt(stashed / mostStashed);
      parts.push(tag("rect", { class: "og-ribbon", x: left, y: middle - height / 2, width: item.backward.length ? gutter : gutter / 2, height }));
    }
    const isBoundary = item.isLeaf && isPythonOp(item.nodes[0]);
    if (item.forward.length && item.backward.length && (isBoundary || !parts.length)) {
      parts.push(path(isBoundary ? "og-boundary" : "og-pairing", d`M${left} ${middle}h${gutter}`));
    }
    const words = formatBytes(stashed);
    return [parts, stashed && badge("og-badge og-stash", words, left + (gutter - badgeWidth(words)) / 2, middle)];
  }

  flow({ row: { item }, top, bottom }) {
    const [x, middle] = [this.layout.left("backward"), (top + bottom) / 2];
    const words = flowInWords(this.tree, item);
    if (!words || !item.forward.some(isDetach)) return text("og-muted og-flow", x + 26, middle, words);
    return [mark("detach", x + 14, middle), text("og-count og-mark-detach og-flow", x + 26, middle, words, { isBold: true })];
  }

  wire({ source, target, lane }) {
    const way = source.phase === "forward" ? 1 : -1;
    let line, arrow;
    if (lane === null) {
      const x = source.x + (this.layout.isTwoSided ? source.width / 2 : 14);
      const [start, end] = [source.middle + (way * source.height) / 2, target.middle - way * (target.height / 2 + 0.5)];
      [line, arrow] = [d`M${x} ${start}V${end - way * 3}`, d`M${x} ${end}l-3.2 ${-way * 5}h6.4z`];
    } else {
      const x = way === 1 ? source.x : source.x + source.width;
      const [start, end, corner] = [source.middle + way * 4, target.middle - way * 4, lane + way * 6];
      const bend = end > start ? 6 : -6;
      line = d`M${x} ${start}H${corner}Q${lane} ${start} ${lane} ${start + bend}V${end - bend}Q${lane} ${end} ${corner} ${end}H${x - way * 4}`;
      arrow = d`M${x - way * 0.5} ${end}l${-way * 5} -3.2v6.4z`;
    }
    const classes = source.nodes.every((node) => node.recomputed) ? "og-wire og-rebuilt" : "og-wire";
    return tag("g", { class: classes, "data-from": source.id, "data-to": target.id }, path("og-line", line), path("og-arrow", arrow));
  }

  /** Explains what this step has, in as many lines as the room asks for. */
  legend(room) {
    const { heat, tree } = this;
    const has = (test) => tree.nodes.some(test);
    const card = (classes, engine, kind) => tag("g", { class: classes }, box("og-box", engine, { x: 1, y: 3, width: 28, height: 18 }), mark(kind, 15, 12));
    const shades = () => [0, 1, 2, 3, 4].map((step) => tag("rect", { class: `og-heat-${heat.color}`, x: 10 * step, y: 6, width: 10, height: 12, opacity: 0.1 + step / 5 }));
    const entries = present(
      has((node) => node.runs_in === "ort") && [card("og-ort", "ort", "ort"), 29, "ONNX Runtime"],
      has(isPythonOp) && [card("og-pythonop", "pythonop", "pythonop"), 29, "PythonOp"],
      has((node) => node.runs_in === "torch") && [card("og-torch", "torch", "torch"), 29, "in PyTorch"],
      has((node) => node.recomputed) && [card("og-rebuilt", "ort", "recomputed"), 29, "recomputed"],
      has((node) => node.is_frozen) && [mark("frozen", 6, 12), 12, "frozen weights"],
      has(isDetach) && [mark("detach", 6, 12), 12, "detach"],
      this.layout.isTwoSided && [badge("og-badge", "MB", 1, 12), badgeWidth("MB"), "stashed for backward"],
      heat && [shades(), 50, heat.scaleInWords],
    );
    const legend = { parts: [], width: 0, height: LEGEND_HEIGHT };
    let x = 0;
    for (const [sample, sampleWidth, words] of entries) {
      const width = sampleWidth + 6 + textWidth(words);
      if (x && x + width > room) [x, legend.height] = [0, legend.height + LEGEND_HEIGHT];
      legend.parts.push(moved(x, legend.height - LEGEND_HEIGHT, sample, text("og-muted", sampleWidth + 6, 12, words)));
      legend.width = Math.max(legend.width, x + width + 1);
      x += width + 16;
    }
    return legend;
  }
}

/** The fields of a `Still`, in rendering.py. */
function stillOf(outline, theme, stylesheet) {
  const picture = new Picture(outline);
  return [String(picture.document(theme, stylesheet)), picture.height, textTree(outline)];
}

const moved = (x, y, ...parts) => tag("g", { transform: d`translate(${x} ${y})` }, parts);

function svg(attributes, exactWidth, exactHeight, ...parts) {
  const [width, height] = [Math.ceil(exactWidth), Math.ceil(exactHeight)];
  return tag("svg", { xmlns: "http://www.w3.org/2000/svg", width, height, viewBox: `0 0 ${width} ${height}`, ...attributes }, parts);
}
