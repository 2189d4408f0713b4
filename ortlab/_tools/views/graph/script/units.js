/** Numbers as people read them. Bytes and seconds read as they do in _step/units.py. */
const withCommas = (count) => String(count).replace(/\B(?=(\d{3})+$)/g, ",");
const counted = (count, noun) => `${withCommas(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const shapeOf = (tensor) => tensor.shape.join("×") || "scalar";
const typeOf = (tensor) => (typeof tensor === "string" ? tensor : `${tensor.dtype}[${tensor.shape.join(", ")}]`);

function formatBytes(count) {
  const [unit, size] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find((pair) => Math.abs(count) >= pair[1]) ?? [];
  return unit ? `${(count / size).toFixed(1)} ${unit}` : `${count.toFixed(0)} B`;
}

function formatSeconds(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(seconds >= 10 ? 1 : 2)} s`;
  return seconds >= 1e-3 ? `${(seconds * 1e3).toFixed(1)} ms` : `${(seconds * 1e6).toFixed(0)} µs`;
}

/** An entry of a tensor, to three figures. */
function formatValue(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "inf" : "-inf";
  const isPlain = value === 0 || (Math.abs(value) >= 0.01 && Math.abs(value) < 1e4);
  return isPlain ? String(Number(value.toPrecision(3))) : value.toExponential(1).replace("e+", "e");
}
