/** The words on cards and frames, shared by the picture and the text tree. */
const ENGINES = { ort: "ORT", pythonop: "PythonOp", torch: "PyTorch" };
const PLUMBING = /^(Cast|Constant|DequantizeLinear|Expand|Flatten|Identity|If|LiveRows|Reshape|Shape|.*queeze|Transpose)$/;
const ARITHMETIC = /^(Abs|Add|And|Div|Equal|Greater.*|IsNaN|Less.*|Mul|Neg|Not|Or|Reduce.*|Sub|Sum|Where)$/;
const MOST_OPERATORS = 4;
const LEAST_SKIPPED = 0.005;

const kindOf = (node) => (isPythonOp(node) && node.phase === "backward" ? "PythonOpGrad" : ENGINES[node.runs_in]);
/** The engine writes some slow operators out as several fast ones. */
const wholeOperator = (node) => node.attributes["part of"] ?? node.op;
const flopsOf = (nodes) => sum(nodes, (node) => node.flops);
/** The key, such as an engine or a region, under which most of these nodes' work falls. */
const busiest = (nodes, keyOf) => best([...grouped(nodes, keyOf)], ([, own]) => [flopsOf(own), own.length])[0];
const firstShape = (node) => (node?.shapes.length ? shapeOf(node.shapes[0]) : "");
/** Control characters would break XML, and steer a terminal. */
const printable = (text) => (/^[ -~]*$/.test(text) ? text : text.replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\uFFFE\uFFFF]/gu, " "));

function skippedShare(nodes) {
  const skipped = sum(nodes, (node) => node.skipped_flops);
  return skipped && skipped / (skipped + flopsOf(nodes));
}

/** A `title`, a `note` after it, a shape or sizes as a `figure` at the right end, and for a PythonOp a `secondLine`. */
function cardCaption(tree, { item, within }, phase, nodes) {
  if (item.isLeaf) return nodeCaption(nodes[0]);
  const title = nameOf(item, within, phase);
  const operators = () => (nodes.every((node) => node.op === title) ? "" : mainOperators(nodes));
  if (phase === "forward") return { title, note: tree.classOf(item) || operators(), figure: firstShape(tree.resultOf(nodes)) };
  return { title, note: operators(), figure: "" };
}

/** What sets these nodes of one pass apart. A narrow card gives up its note and its figure for them. */
function factsOf(tree, phase, nodes) {
  const distinct = (read) => [...new Set(nodes.flatMap((node) => present(read(node))))].sort();
  const passes = tree.hasSeveralPasses ? distinct((node) => !node.is_update && node.backward_pass) : [];
  const skipped = phase === "backward" ? skippedShare(nodes) : 0;
  const providers = distinct((node) => node.provider);
  const other = providers.find((name) => name !== tree.step.provider);
  return present(
    passes.length && (passes.length > 1 ? `${passes.length} passes` : `pass ${passes[0]}`),
    skipped >= LEAST_SKIPPED && `${percent(skipped)} skipped`,
    other && `${providers.length > 1 ? "partly " : ""}on ${other}`,
  );
}

function nodeCaption(node) {
  const { op: title, python_op: info } = node;
  if (!isPythonOp(node)) return { title, note: present(roleOf(node), nodeNote(node)).join(", "), figure: firstShape(node) };
  const caption = { title, note: kindOf(node), figure: "" };
  if (!info) return caption;
  if (node.phase === "backward") return { ...caption, secondLine: `saved: ${info.saved.map(typeOf).join(", ") || "nothing"}` };
  const figure = `${formatBytes(info.bytes_in)} in, ${formatBytes(info.bytes_out)} out`;
  return { ...caption, figure, secondLine: `(${info.arguments.map(typeOf).join(", ")})` };
}

/** What sets a backward node apart from a step's plain gradients. */
function roleOf(node) {
  if (node.recomputed) return "recomputed";
  if (node.is_update) {
    const { optimizer, weights, modules } = node.attributes;
    return present(optimizer, weights === "0" ? "has no gradient for" : "updates", modules || "its weights").join(" ");
  }
  return node.derivative === 2 ? "second derivative" : node.derivative > 2 && `derivative ${node.derivative}`;
}

function nodeNote(node) {
  if (node.is_update) return "";
  if (node.runs_in === "torch") return "PyTorch";
  if (wholeOperator(node) !== node.op) return `in ${wholeOperator(node)}`;
  const isTelling = !["", node.op.toLowerCase()].includes(node.torch_op.replaceAll("_", ""));
  return isTelling ? `for ${node.torch_op}` : "";
}

function nameOf(item, within, phase = "forward") {
  const nodes = item[phase].length ? item[phase] : item.nodes;
  if (item.kind === "operator") return nodes[0].op;
  if (item.call) return `call ${item.call}`;
  if (item.kind === "module") {
    const name = item.module.slice(within.length).replace(/^\./, "") || item.module || "model";
    // A bare number says little, so it keeps the name of its list.
    return within && /^\d+(\.|$)/.test(name) ? `${within.split(".").at(-1)}.${name}` : name;
  }
  const modules = modulesIn(item);
  if (modules.length) return span(nameOf(modules[0], within), nameOf(modules.at(-1), within));
  if (item.kind === "repeat") return nameOf(item.children[0], within, phase);
  if (nodes.length === 1) return nodes[0].op;
  const written = nodes[0].torch_op;
  return written && nodes.every((node) => node.torch_op === written) ? written : counted(nodes.length, "operator");
}

const modulesIn = (item) => item.children.flatMap((child) => (child.kind === "module" ? [child] : modulesIn(child)));

/** A range that names the parent once. */
function span(first, last) {
  const parent = first.startsWith("call ") ? "call " : parentPath(first);
  return first === last ? first : `${first}–${last.startsWith(parent) ? last.slice(parent.length) : last}`;
}

/** Their operators by name, the most telling first. */
function mainOperators(nodes) {
  const dullness = (op) => (PLUMBING.test(op) ? 2 : Number(ARITHMETIC.test(op)));
  const ranked = [...grouped(nodes, wholeOperator)].map(([op, own]) => ({ op, dullness: dullness(op), flops: flopsOf(own) }));
  const names = ranked.sort((first, second) => first.dullness - second.dullness || second.flops - first.flops).map(({ op }) => op);
  return present(...names.slice(0, MOST_OPERATORS), names.length > MOST_OPERATORS && "…").join(", ");
}

const headingOf = (tree) => (tree.step.is_recorded && tree.module) || present(tree.step.model, tree.module).join(".");

function summaryOf({ step, root }) {
  const recomputed = root.backward.filter((node) => node.recomputed).length;
  const skipped = skippedShare(root.nodes);
  const bothPasses = `${withCommas(root.forward.length)} forward and ${counted(root.backward.length, "backward node")}`;
  const isMixed = root.nodes.some((node) => node.provider && node.provider !== step.provider);
  return present(
    step.training ? "train" : "eval",
    !step.grad_enabled && "no_grad",
    step.calls > 1 && counted(step.calls, "call"),
    root.backward.length ? bothPasses : counted(root.forward.length, "forward node"),
    root.backward.length && `${formatBytes(stashOf(root.nodes))} stashed`,
    recomputed && `${withCommas(recomputed)} recomputed`,
    skipped >= LEAST_SKIPPED && `${percent(skipped)} of FLOPs skipped`,
    step.provider && `${isMixed ? "mostly " : ""}on ${step.provider}`,
  ).join(" · ");
}
