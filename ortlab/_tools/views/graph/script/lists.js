/** What Python has built in. */
const sum = (values, measure = Number) => values.reduce((total, value) => total + (measure(value) ?? 0), 0);
const largest = (values, measure) => values.reduce((most, value) => Math.max(most, measure(value)), 0);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const present = (...values) => values.filter(Boolean);

/** A Map from each key to the values that have it, in the order that they came. */
function grouped(values, keyOf) {
  const groups = new Map();
  for (const value of values) {
    const key = keyOf(value);
    if (groups.has(key)) groups.get(key).push(value);
    else groups.set(key, [value]);
  }
  return groups;
}

/** Pairs of a value and its count, the most common first. */
function counts(values) {
  const pairs = [...grouped(values, (value) => value)].map(([value, equals]) => [value, equals.length]);
  return pairs.sort((first, second) => second[1] - first[1]);
}

/** The first of the values whose ranks are highest. Ranks are compared as tuples. */
function best(values, ranksOf) {
  const lead = (first, second) => first.map((rank, index) => rank - second[index]).find(Boolean) ?? 0;
  const ranked = values.map((value) => ({ value, ranks: ranksOf(value) }));
  return ranked.reduce((winner, next) => (lead(next.ranks, winner.ranks) > 0 ? next : winner), ranked[0])?.value;
}
