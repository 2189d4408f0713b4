/** The words of the picture, as a tree in plain text. */
const spaced = (...words) => present(...words).join(" ");

function textTree(outline) {
  const { tree, notices } = outline;
  const header = { cells: tree.root.backward.length ? ["forward", "stash", "backward"] : ["forward", "", ""] };
  const rows = [header, ...textRows(outline, outline.rows(), "")];
  const length = (cell) => [...cell].length;
  const widths = [0, 1].map((column) => largest(rows, ({ cells }) => length(cells[column])));
  const lines = rows.flatMap(({ cells: [forward, stash, backward], secondLine }) => {
    const gap = " ".repeat(widths[0] - length(forward) + 2 + widths[1] - length(stash));
    return present(`${forward}${gap}${stash}  ${backward}`.trimEnd(), secondLine);
  });
  return [`${headingOf(tree)}: ${summaryOf(tree)}`, ...lines, ...notices.map(({ words }) => words)].map(printable).join("\n");
}

/** Each has three `cells`, and may have a `secondLine` that runs across the columns. */
function textRows(outline, rows, indent) {
  const { tree } = outline;
  return rows.flatMap((row) => {
    const { item } = row;
    const [branch, below] = row === rows.at(-1) ? [`${indent}└─ `, `${indent}   `] : [`${indent}├─ `, `${indent}│  `];
    if (isFrame(row)) {
      const standsFor = standsForOthers(row) && `(one of ${row.repeat.children.length})`;
      const title = spaced(nameOf(item, row.within), tree.classOf(item), standsFor);
      return [{ cells: [branch + title, "", ""] }, ...textRows(outline, row.rows, below)];
    }
    const caption = item.forward.length ? cardCaption(tree, row, "forward", item.forward) : { title: "·" };
    const times = item.kind === "repeat" && `×${item.children.length}`;
    const forward = spaced(caption.title, !item.isLeaf && caption.note, times, textTags(outline, item, "forward"));
    const backward = item.isLeaf ? item.backward.map((node) => node.op).join(", ") : mainOperators(item.backward);
    const stash = stashOf(item.nodes);
    return {
      cells: [branch + forward, stash ? formatBytes(stash) : "", spaced(backward, textTags(outline, item, "backward"), flowInWords(tree, item))],
      secondLine: caption.secondLine && `${below}  ${spaced(caption.secondLine, caption.figure)}`,
    };
  });
}

/** What is not plain ORT among these nodes, and what was measured. */
function textTags(outline, item, phase) {
  const { tree } = outline;
  const nodes = item[phase];
  const kinds = nodes.flatMap((node) => present(node.runs_in !== "ort" && kindOf(node), node.recomputed && "recomputed"));
  const tags = counts(kinds).map(([kind, count]) => (count === nodes.length ? kind : `${count} ${kind}`));
  const rms = rangeInWords(sizesOf(outline, item, phase, nodes));
  tags.push(...factsOf(tree, phase, nodes), ...nodes.slice(0, 1).filter((node) => node.is_update).map(roleOf));
  if (phase === "forward" && isFrozen(tree, item)) tags.push("frozen");
  if (secondsOf(nodes)) tags.push(formatSeconds(secondsOf(nodes)));
  if (holdsFirstNonfinite(tree, nodes)) tags.push(`first ${nonfiniteName(nodes)}`);
  else if (nodes.some(isDamaged)) tags.push(nonfiniteName(nodes));
  else if (rms) tags.push(`RMS ${rms}`);
  return tags.length ? `[${tags.join(", ")}]` : "";
}
