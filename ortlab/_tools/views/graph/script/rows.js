/**
 * The rows that a tree shows when some of its items are expanded, and the choice of what is expanded at first.
 * A row is a collapsed `item`, or a frame around the `rows` of an expanded one. `within` is the module of the frame
 * around it, which names leave out. On a frame, `repeat` is the repeat that it stands for.
 */
const [TOO_FEW_ROWS, ENOUGH_ROWS, MOST_ROWS] = [4, 12, 17.5];

const rowsIn = (frame, within, opened) => frame.children.map((child) => rowOf(child.shown, within, opened));
const flattened = (rows) => rows.flatMap((row) => [row, ...flattened(row.rows)]);
const isFrame = (row) => row.rows.length > 0;
const standsForOthers = (row) => Boolean(row.repeat) && row.repeat !== row.item;
const hasPythonOp = (item) => item.forward.some(isPythonOp);
const hasLandmark = (item) => hasPythonOp(item) || item.forward.some(isDetach);

function rowOf(item, within, opened) {
  if (item.kind === "repeat" && opened.has(item.key)) return { item, within, rows: rowsIn(item, within, opened), repeat: item };
  const { handle } = item;
  if (!opened.has(handle.key) || handle.isLeaf) return { item, within, rows: [], repeat: null };
  const inner = handle.kind === "module" ? handle.module : within;
  return { item: handle, within, rows: rowsIn(handle, inner, opened), repeat: item.kind === "repeat" ? item : null };
}

/** Says much and still fits a laptop's screen: the way to a PythonOp or a detach first, then the largest modules. */
function firstView(tree) {
  let opened = new Set();
  const tried = new Set();
  for (;;) {
    const rows = flattened(rowsIn(tree.root, "", opened));
    const closed = worthOpening(tree, rows).filter((item) => !tried.has(item));
    const chosen = best(closed, (item) => [Number(hasLandmark(item)), item.nodes.length]);
    if (!chosen || (heightInRows(rows) >= ENOUGH_ROWS && !hasLandmark(chosen))) return opened;
    // Modules of one class, like the stages of a CNN, read best when all or none are open.
    const peers = closed.filter((item) => item === chosen || arePeers(tree, item, chosen));
    for (const item of peers) tried.add(item);
    const wider = new Set([...opened, ...peers.map((item) => item.handle.key)]);
    // Better to pan a little than to open on almost nothing.
    const limit = heightInRows(rows) < TOO_FEW_ROWS ? 3 * MOST_ROWS : MOST_ROWS;
    if (heightInRows(flattened(rowsIn(tree.root, "", wider))) <= limit) opened = wider;
  }
}

/** Items with more than operators inside, of a class that is not open elsewhere. */
function worthOpening(tree, rows) {
  const classOf = (item) => (item.kind === "module" ? tree.classOf(item) : "");
  const seen = new Set(rows.filter(isFrame).map((row) => classOf(row.item)));
  for (const unspecific of ["", "Sequential"]) seen.delete(unspecific);
  const holdsMore = (item) => hasLandmark(item) || item.handle.children.some((child) => !child.isLeaf);
  const closed = rows.filter((row) => !row.item.isLeaf && !isFrame(row)).map((row) => row.item);
  return closed.filter((item) => !seen.has(classOf(item.handle)) && holdsMore(item));
}

function arePeers(tree, first, second) {
  const areModules = first.kind === "module" && second.kind === "module";
  return areModules && parentPath(first.module) === parentPath(second.module) && tree.classOf(first) === tree.classOf(second);
}

const parentPath = (path) => path.slice(0, path.lastIndexOf(".") + 1);

/** In collapsed modules. */
function heightInRows(rows) {
  return sum(rows, (row) => {
    if (!row.item.isLeaf) return isFrame(row) ? 0.8 : 1;
    return hasPythonOp(row.item) ? 1.5 : 0.9 * Math.max(1, row.item.backward.length);
  });
}
