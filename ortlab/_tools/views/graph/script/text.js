/** The words of the picture, for the text tree that rendering.py sets. */
const spaced = (...words) => present(...words).join(" ");

/** Each of the `rows` has its `cells`, and may have a `secondLine` that runs across the columns. */
function textTree(outline) {
  const { tree } = outline;
  const printed = ({ cells, secondLine }) => ({ cells: cells.map(printable), secondLine: printable(secondLine ?? "") });
  return {
    heading: printable(`${headingOf(tree)}: ${summaryOf(tree)}`),
    header: tree.root.backward.length ? ["forward", "stash", "backward"] : ["forward", "", ""],
    rows: textRows(outline, outline.rows(), "").map(printed),
    notices: outline.notices.map(({ words }) => printable(words)),
  };
}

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
