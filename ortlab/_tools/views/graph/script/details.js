/** The side pane: facts about the selected node or module, or about the whole step. */
const MOST_LINES = 8;
const GRADIENT_SOURCES = { ort: "ORT's gradient builder", torch: "PyTorch's formulas" };

function detailsOf(outline) {
  const { tree, selection: { item, node } } = outline;
  if (node) return nodeDetails(tree, item, node);
  return item ? itemDetails(outline, item) : stepDetails(tree);
}

function stepDetails({ step, root }) {
  const regions = new Set(root.nodes.flatMap((node) => present(node.region))).size;
  const passes = largest(root.backward, (node) => node.backward_pass);
  return pane("This step", "", [
    totals(root),
    providerFacts(step, root.nodes),
    fact("Calls", step.calls > 1 && withCommas(step.calls)),
    fact("Backward passes", passes > 1 && withCommas(passes)),
    fact("ORT regions", withCommas(regions)),
    fact("Gradients by", regions && root.backward.length && GRADIENT_SOURCES[step.gradients]),
    prose("Notes", step.notes),
  ]);
}

function itemDetails(outline, item) {
  const { tree } = outline;
  const size = (phase) => rangeInWords(sizesOf(outline, item, phase, item[phase]));
  const damaged = item.nodes.filter(isDamaged).length;
  return pane(nameOf(item, ""), tree.classOf(item), [
    fact("Folded", item.kind === "repeat" && `${item.children.length} alike, added up`),
    fact("In module", item.kind === "group" && item.module),
    fact("Output, RMS", size("forward")),
    fact("Gradient, RMS", size("backward")),
    fact("With NaN or inf", damaged && counted(damaged, "node")),
    flowFacts(tree, item),
    totals(item),
    providerFacts(tree.step, item.nodes),
    section("Output", tree.resultOf(item.forward)?.shapes.slice(0, 1).map(typeOf) ?? []),
    section("Forward", tally(item.forward.map((node) => node.op))),
    section("Backward", tally(item.backward.map((node) => node.op))),
  ]);
}

function nodeDetails(tree, item, node) {
  const { step } = tree;
  const info = node.python_op;
  const isForward = node.phase === "forward";
  const differentiated = (other) => (!isForward && !node.recomputed && node.torch_op) || other.op;
  const others = (isForward ? item.backward : item.forward).map((other) => (info ? `${other.op} (${kindOf(other)})` : differentiated(other)));
  const pass = tree.hasSeveralPasses && !node.is_update && node.backward_pass && `pass ${node.backward_pass}`;
  const subtitle = present(kindOf(node), node.is_update ? "after backward" : node.phase, pass, roleOf(node)).join(" · ");
  return pane(node.op, subtitle, [
    fact("Module", node.module || (step.is_recorded ? "outside the models" : "the model itself")),
    fact("Call", step.calls > 1 && node.call && `${node.call} of ${step.calls}`),
    fact("Lowered from", node.torch_op),
    node.values && valueFacts(node.values),
    isForward && flowFacts(tree, item),
    fact("Stashed", node.stashed_bytes && formatBytes(node.stashed_bytes)),
    fact("Time", node.seconds !== null && formatSeconds(node.seconds)),
    fact("FLOPs", node.flops && withCommas(node.flops)),
    fact("Rows skipped", node.skipped_flops && percent(skippedShare([node]))),
    info ? pythonOpFacts(info) : section("Inputs", node.input_shapes.map(typeOf)),
    section("Outputs", node.shapes.map(typeOf)),
    prose("Why not in ORT", [node.reason]),
    prose("Why in ORT", [step.regions[node.region]?.measured]),
    providerFacts(step, [node]),
    section("Attributes", Object.entries(node.attributes).map(([name, value]) => `${name} = ${value}`)),
    section(isForward ? "Backward" : node.recomputed ? "Repeats" : "Gradient of", tally(others)),
    section("Source", [node.source]),
    section("ONNX name", [node.onnx_name]),
  ]);
}

function providerFacts(step, nodes) {
  const sentences = nodes.flatMap(({ provider, region }) => present(provider && `${provider}, because ${step.regions[region].provider_reason}`));
  return prose("Provider", counts(sentences).map(([sentence]) => sentence));
}

function valueFacts(values) {
  const damage = nonfiniteInWords(values);
  const hasFinite = values.count > values.nans + values.plus_infinities + values.minus_infinities;
  return [
    fact("Range", hasFinite && `${formatValue(values.low)} to ${formatValue(values.high)}`),
    fact("Size, RMS", hasFinite && formatValue(values.rms)),
    fact("Not finite", damage ? `${damage} of ${withCommas(values.count)}` : "none"),
  ];
}

function flowFacts(tree, item) {
  const flow = item.forward.some(isDetach) ? "stops at a detach" : getsNoGradient(tree, item) && "none comes back";
  const frozen = isFrozen(tree, item) ? "frozen" : item.forward.some((node) => node.is_frozen) && "partly frozen";
  return [fact("Weights", frozen), fact("Gradient", flow)];
}

function pythonOpFacts(info) {
  return [
    fact("Bytes in", formatBytes(info.bytes_in)),
    fact("Bytes out", formatBytes(info.bytes_out)),
    section("Class", [info.qualified_name]),
    section("Arguments", info.arguments.map((value, index) => `${index}: ${typeOf(value)}`)),
    section("Saved tensors", info.saved.length ? info.saved.map(typeOf) : ["none"]),
  ];
}

function totals({ nodes, forward, backward }) {
  const recomputed = backward.filter((node) => node.recomputed).length;
  const leftOut = grouped(nodes.filter((node) => node.runs_in === "torch" && !isDetach(node) && !node.is_update && (node.phase === "forward" || node.derivative > 1)), (node) => node.reason);
  const reasons = [...leftOut].map(([reason, own]) => present(tally(own.map((node) => node.op)).join(", "), reason).join(": "));
  const skipped = Object.entries({ forward, backward }).map(([phase, own]) => [phase, skippedShare(own)]);
  const skippedWords = skipped.filter(([, share]) => share >= LEAST_SKIPPED).map(([phase, share]) => `${percent(share)} of ${phase}`);
  const byEngine = Object.keys(ENGINES).map((engine) => [engine, nodes.filter((node) => node.runs_in === engine).length]);
  const shares = byEngine.filter(([, count]) => count);
  return [
    tag("div", { class: "og-bar" }, shares.map(([engine, count]) => tag("i", { class: `og-share-${engine}`, style: `flex:${count}` }))),
    shares.map(([engine, count]) => fact(ENGINES[engine], counted(count, "node"))),
    fact("Stashed", backward.length && formatBytes(stashOf(nodes))),
    fact("Recomputed", recomputed && counted(recomputed, "node")),
    fact("Forward time", secondsOf(forward) && formatSeconds(secondsOf(forward))),
    fact("Backward time", secondsOf(backward) && formatSeconds(secondsOf(backward))),
    prose("FLOPs skipped, on rows that change nothing", [skippedWords.join(" and ")]),
    section("PythonOps", tally(forward.filter(isPythonOp).map((node) => node.op))),
    prose("Left in PyTorch", tally(reasons)),
  ];
}

function tally(names) {
  const all = counts(names);
  const lines = all.slice(0, MOST_LINES).map(([name, count]) => (count === 1 ? name : `${name} ×${count}`));
  return all.length > MOST_LINES ? [...lines, `and ${all.length - MOST_LINES} more`] : lines;
}

function pane(title, subtitle, nested) {
  // Facts are one line each, and read best together above the lists.
  const parts = grouped(present(...nested.flat(Infinity)), (part) => part.startsWith("<section"));
  const head = [tag("div", { class: "og-panel-title" }, breakable(title)), tag("div", { class: "og-panel-subtitle" }, subtitle)];
  return tag("div", {}, head, tag("div", {}, parts.get(false)), parts.get(true));
}

/** Lets a long module path wrap before a dot. */
const breakable = (words) => words.split(/(?=\.\D)/).map((word, index) => [index && new Markup("<wbr>"), word]);
const fact = (name, value) => value && tag("div", { class: "og-fact" }, tag("span", {}, name), tag("b", {}, breakable(value)));
const prose = (name, lines) => section(name, lines, "og-prose");

function section(name, lines, classes = "") {
  const entries = present(...lines).map((line) => tag("div", { class: "og-entry" }, line));
  return entries.length && tag("section", { class: classes }, tag("div", { class: "og-section-name" }, name), entries);
}
