/** What a recorded step knows beyond its shape: the values of its tensors, and where its gradients flow. */
const hasValues = (node) => Boolean(node.values) && !node.recomputed;
/** A mask's -inf is deliberate, so it alone is no damage. */
const isDamaged = (node) => Boolean(node.values?.nans || node.values?.plus_infinities);
const isDetach = (node) => node.gradient === "stops";
const holdsFirstNonfinite = (tree, nodes) => Boolean(tree.step.first_nonfinite) && nodes.some((node) => node.id === tree.step.first_nonfinite);
const nonfiniteName = (nodes) => (nodes.some((node) => node.values?.nans) ? "NaN" : "inf");

function nonfiniteInWords({ nans, plus_infinities, minus_infinities }) {
  const kinds = [[nans, "NaN"], [plus_infinities, "inf"], [minus_infinities, "-inf"]];
  return kinds.filter(([count]) => count).map(([count, name]) => `${withCommas(count)} ${name}`).join(" and ");
}

/** The root mean square of these nodes' finite entries, or null if none was measured. */
function rmsOf(nodes) {
  const finite = ({ values }) => values.count - values.nans - values.plus_infinities - values.minus_infinities;
  const count = sum(nodes, finite);
  return count ? Math.sqrt(sum(nodes, (node) => node.values.rms ** 2 * finite(node)) / count) : null;
}

/** The measured nodes that speak for a card: the result of a module, or the gradient that it hands on. */
function speakersOf(tree, phase, nodes) {
  const measured = nodes.filter(hasValues);
  if (phase === "forward") return present(tree.resultOf(measured, nodes));
  const gradients = measured.filter((node) => !node.is_update);
  const passesOn = tree.readerTest(nodes);
  const handedOn = gradients.filter(passesOn);
  // A first layer hands nothing on, and has only the gradients of its weights.
  const last = gradients.filter((node) => !tree.readers.has(node.id));
  return [handedOn, last, gradients].find((choice) => choice.length) ?? [];
}

/** The size of the values for an item's nodes, in each member of the folded repeats that its row stands for. */
function sizesOf({ tree, opened }, item, phase, nodes) {
  let twins = [nodes];
  for (const { kind, key, children } of nodes.some(hasValues) ? item.way.reverse() : []) {
    if (kind !== "repeat" || opened.has(key)) continue;
    const places = new Map(children[0].nodes.map((node, index) => [node, index]));
    const inMember = (member) => (own) => own.filter((node) => places.has(node)).map((node) => member.nodes[places.get(node)]);
    twins = children.flatMap((member) => twins.map(inMember(member)));
  }
  return twins.map((own) => rmsOf(speakersOf(tree, phase, own)));
}

/** The least and the largest, in the order in which they come. */
function rangeInWords(values, words = formatValue) {
  const known = values.filter((value) => value !== null);
  const ends = new Set([1, -1].map((sign) => best(known, (value) => [sign * value])));
  return [...new Set(known.filter((value) => ends.has(value)).map(words))].join(" … ");
}

function isFrozen(tree, item) {
  if (item.kind === "module" && tree.frozen.has(item.module)) return true;
  if (item.kind === "repeat") return isFrozen(tree, item.children[0]);
  return item.forward.some((node) => node.is_frozen) && !item.forward.some((node) => node.is_trained);
}

const getsNoGradient = (tree, item) => tree.root.backward.length > 0 && item.forward.length > 0 && item.forward.every((node) => node.gradient !== "flows");

/** Stands where an item's backward card would be. */
function flowInWords(tree, item) {
  if (item.backward.length || !getsNoGradient(tree, item)) return "";
  return item.forward.some(isDetach) ? "gradients stop here" : "no gradient";
}
