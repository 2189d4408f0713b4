/** Draws cards, and the headings of frames. */
const LEAST_TITLE_WIDTH = 44;
const ROOMY_CARD = 190; // a narrower card leaves out the counts of what is inside

function drawCard(tree, card, heat) {
  const { row: { item }, nodes, phase } = card;
  const engine = busiest(nodes, (node) => node.runs_in);
  const caption = cardCaption(tree, card.row, phase, nodes);
  const isRecomputed = nodes.some((node) => node.recomputed);
  const isRebuilt = isRecomputed && item.isLeaf;
  const isFirst = holdsFirstNonfinite(tree, nodes);
  const showsDamage = heat?.isLogarithmic && speakersOf(tree, phase, nodes).some(isDamaged);
  const frozen = phase === "forward" && isFrozen(tree, item);
  const middle = caption.secondLine ? card.y + 13 : card.middle;
  const left = card.x + 26;

  const facts = factsOf(tree, phase, nodes).join(", ");
  const [extras, right] = drawExtras(card, middle, engine, { isFirst, frozen, needsRoom: facts && phase === "backward" });
  // The stash has its badge beside the card. Any other colour has only this figure.
  const showsHeat = Boolean(heat) && heat.color !== "stash";
  const measured = showsDamage ? nonfiniteName(nodes) : showsHeat ? heat.figure(card) : "";
  const needed = measured || shortened(facts, right - left - LEAST_TITLE_WIDTH - 8);
  const figure = needed || (showsHeat ? "" : caption.figure);
  const note = present(measured && facts, caption.note).join(", ");
  const figureWidth = figure ? textWidth(figure) + 8 : 0;
  const titleRoom = Math.max(LEAST_TITLE_WIDTH, right - left - (needed ? figureWidth : 0));
  const title = shortened(caption.title, Math.min(titleRoom, right - left), { ...TITLE, keepsEnd: item.kind !== "group" && !item.isLeaf });
  const room = right - left - textWidth(title, LARGE, true) - 6;
  // A class name says more than a shape, so the shape gives way first.
  const showsFigure = needed ? figureWidth - 8 <= room : figureWidth + Math.min(textWidth(note), 110) <= room;

  const classes = present(
    `og-card og-${phase} og-${engine}`,
    isRecomputed && "og-recomputed",
    isRebuilt && "og-rebuilt",
    heat && "og-heated",
    !item.isLeaf && "og-closed",
    frozen && "og-frozen",
    phase === "forward" && getsNoGradient(tree, item) && "og-no-gradient",
    showsDamage && "og-damaged",
    isFirst && "og-first-nonfinite",
  );
  const label = `${caption.title}, ${caption.note}, ${phase}, ${ENGINES[engine]}`;
  return tag(
    "g",
    { class: classes.join(" "), "data-id": card.id, "data-key": item.key, "aria-label": label },
    tag("title", {}, present(item.module, caption.title, caption.note, facts, measured).join(" · ")),
    item.kind === "repeat" && box("og-box", engine, { ...card, x: card.x + 3, y: card.y + 3 }),
    box("og-box og-face", engine, card),
    !showsDamage && heat?.shade(card, engine),
    mark(isRebuilt ? "recomputed" : engine, card.x + 14, middle),
    extras,
    showsFigure && text("og-muted og-figure", right, middle, figure, { anchor: "end" }),
    titled(left, middle, title, shortened(note, showsFigure ? room - figureWidth : room)),
    caption.secondLine && text("og-muted", left, middle + 16, shortened(caption.secondLine, card.width - 36)),
  );
}

/** What stands at a card's right end, and the x where that begins. */
function drawExtras({ row: { item }, nodes, x, width }, middle, engine, { isFirst, frozen, needsRoom }) {
  const parts = [];
  const isRoomy = width >= ROOMY_CARD;
  let right = x + width - 10;
  const addBadge = (classes, words, ...rest) => {
    right -= badgeWidth(words) + 6;
    parts.push(badge(classes, words, right + 6, middle, ...rest));
  };
  const addMark = (kind, words) => {
    parts.push(text(`og-count og-mark-${kind}`, right, middle, words, { isBold: true, anchor: "end" }));
    right -= textWidth(words, SMALL, true) + (words ? 19 : 15);
    parts.push(mark(kind, right + 11, middle));
  };
  if (!item.isLeaf) {
    parts.push(chevron(right - 2, middle, false));
    right -= 14;
  }
  if (!item.isLeaf && isRoomy) {
    const kinds = nodes.flatMap((node) =>
      present(node.runs_in !== engine && node.runs_in, node.recomputed && "recomputed", isDetach(node) && "detach"),
    );
    for (const [kind, count] of counts(kinds).sort().reverse()) addMark(kind, String(count));
  }
  if (frozen) addMark("frozen", isRoomy ? "frozen" : "");
  else if (isRoomy && nodes.some((node) => node.is_frozen && node.phase === "forward")) addMark("frozen", "");
  const leavesCountToForward = needsRoom && item.forward.length > 0;
  if (item.kind === "repeat" && !leavesCountToForward) addBadge("og-times", `×${item.children.length}`, "List them all", { "data-repeat": item.key });
  if (isFirst && isRoomy) addBadge("og-alarm", `first ${nonfiniteName(nodes)}`);
  return [parts, right];
}

/** The pill on a frame's upper edge, which collapses it. */
function drawHeading(tree, layout, { row, top: middle, bottom }) {
  const { item, repeat } = row;
  const isRoomy = layout.cardWidth >= ROOMY_CARD;
  const named = item.kind === "group" && repeat ? repeat : item; // a turn of several layers has no name of its own
  const title = shortened(nameOf(named, row.within), isRoomy ? 170 : 120, { ...TITLE, keepsEnd: true });
  const kind = present(tree.classOf(item), isFrozen(tree, item) && "frozen").join(" · ");
  const note = shortened(kind, isRoomy ? 160 : 80);
  const width = 33 + textWidth(title, LARGE, true) + (note ? textWidth(note) + 6 : 0);
  const times = standsForOthers(row) ? `×${repeat.children.length}` : "fold";
  const hint = standsForOthers(row) ? "Sizes inside are for this one. Click to list them all" : "Fold them into one";
  // The badges inside a repeat's frame count one member, so its heading gives the sum.
  const stashed = isRoomy && standsForOthers(row) && stashOf(repeat.nodes);
  const total = stashed ? `${formatBytes(stashed)} in all` : "";
  const whole = width + (repeat ? badgeWidth(times) - 2 : 0) + (total ? textWidth(total) + 12 : 0);
  const left = (layout.width - whole) / 2;
  const data = { "data-id": `frame:${item.key}`, "data-key": item.key, "data-extent": bottom - middle };
  return tag(
    "g",
    { class: "og-opened", ...data, "aria-label": `${title}, ${note}, expanded` },
    tag("title", {}, item.module),
    tag("rect", { class: "og-pill og-face", x: left, y: middle - 10, width: whole, height: 20, rx: 10 }),
    chevron(left + 13, middle, true),
    titled(left + 23, middle, title, note),
    repeat && badge("og-times", times, left + width - 4, middle, hint, { "data-repeat": repeat.key }),
    text("og-total", left + width + badgeWidth(times) + 2, middle, total),
  );
}

function titled(x, middle, title, note) {
  return [text("og-title", x, middle, title, TITLE), text("og-muted", x + textWidth(title, LARGE, true) + 6, middle, note)];
}
