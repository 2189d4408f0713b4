/** Small pieces of SVG and HTML. All text passes through `tag`, and is escaped there. */
const [SMALL, LARGE] = [11, 12]; // sizes of text
const TITLE = { size: LARGE, isBold: true };
const ESCAPES = { "&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;" };
const LIKE_IN_WIDTH = { "×": "+", "·": ".", "–": "0", "µ": "u" };

/** Text that is already SVG or HTML. */
class Markup extends String {}

const escaped = (words) => printable(words).replace(/[&<>"]/g, (char) => ESCAPES[char]);
const rounded = (number) => Math.round(100 * number) / 100;

/** An element. Empty attributes and children are left out, and lists of children are spread. */
function tag(name, attributes, ...children) {
  let written = `<${name}`;
  for (const key in attributes) {
    const value = attributes[key];
    if (typeof value === "number") written += ` ${key}="${rounded(value)}"`;
    else if (value) written += ` ${key}="${escaped(value)}"`;
  }
  const inside = children.flat(Infinity).map((child) => (child instanceof Markup ? String(child) : child ? escaped(child) : ""));
  return new Markup(`${written}>${inside.join("")}</${name}>`);
}

/** In Helvetica, whose widths Arial and Liberation Sans share. rendering.py supplies EMS. */
function textWidth(words, size = SMALL, isBold = false) {
  const ems = isBold ? EMS.bold : EMS.plain;
  let total = 0;
  for (const char of words) total += ems[LIKE_IN_WIDTH[char] ?? char] ?? (char > "\u2e7f" ? 1 : 0.6);
  return size * total;
}

/** Text that takes exactly its `textWidth`, also for a reader who has only wider fonts. */
function text(classes, x, middle, words, { size = SMALL, isBold = false, anchor = "" } = {}) {
  const width = { textLength: textWidth(words, size, isBold), lengthAdjust: "spacingAndGlyphs" };
  return words && tag("text", { class: classes, x, y: middle + 4, "text-anchor": anchor, ...width }, words);
}

function shortened(words, width, { size = SMALL, isBold = false, keepsEnd = false } = {}) {
  if (textWidth(words, size, isBold) <= width) return words;
  let room = width - textWidth(words.includes(",") ? ", …" : "…", size, isBold);
  const chars = keepsEnd ? [...words].reverse() : [...words];
  const kept = chars.slice(0, chars.findIndex((char) => (room -= textWidth(char, size, isBold)) < 0));
  if (kept.length < 3) return "";
  if (keepsEnd) return `…${kept.reverse().join("")}`;
  return kept.includes(",") ? `${kept.slice(0, kept.lastIndexOf(",")).join("")}, …` : `${kept.join("")}…`;
}

/** Breaks at spaces into lines of at most this width. */
function wrapped(words, width, size = SMALL) {
  const lines = [];
  for (const word of words.split(" ").filter(Boolean)) {
    const longer = `${lines.at(-1)} ${word}`;
    if (lines.length && textWidth(longer, size) <= width) lines[lines.length - 1] = longer;
    else lines.push(shortened(word, width, { size }));
  }
  return lines;
}

/** Writes the `d` of a path from a template, with its numbers rounded. */
const d = (words, ...numbers) => String.raw(words, ...numbers.map(rounded));
const path = (classes, outline) => tag("path", { class: classes, d: outline });

/** Each engine has its own outline: round for ORT, cut corners for a PythonOp, square for PyTorch. */
function box(classes, engine, { x, y, width, height }, attributes = {}) {
  if (engine !== "pythonop") {
    return tag("rect", { class: classes, x, y, width, height, rx: engine === "ort" && Math.min(7, height / 3), ...attributes });
  }
  const cut = Math.min(9, height / 3);
  const [across, down] = [width - 2 * cut, height - 2 * cut];
  const outline = d`M${x + cut} ${y}h${across}l${cut} ${cut}v${down}l${-cut} ${cut}h${-across}l${-cut} ${-cut}v${-down}z`;
  return tag("path", { class: classes, d: outline, ...attributes });
}

/** A dot for ORT, a diamond for a PythonOp, a triangle for PyTorch, a flake, a barrier, or a turning arrow for recompute. */
function mark(kind, x, y) {
  const classes = `og-mark-${kind}`;
  if (kind === "ort") return tag("circle", { class: classes, cx: x, cy: y, r: 3.5 });
  if (kind === "pythonop") return path(classes, d`M${x} ${y - 5.2}l5.2 5.2l-5.2 5.2l-5.2 -5.2z`);
  if (kind === "torch") return path(classes, d`M${x} ${y - 5.2}l5.2 9.4h-10.4z`);
  if (kind === "frozen") return path("og-flake", d`M${x} ${y - 5.5}v11M${x - 4.8} ${y - 2.75}l9.6 5.5M${x - 4.8} ${y + 2.75}l9.6 -5.5`);
  if (kind === "detach") return path("og-stop", d`M${x - 5.5} ${y - 4}h11M${x} ${y - 4}v9.5`);
  return [path("og-turn", d`M${x + 3.6} ${y + 1.8}a4 4 0 1 1 -1 -4.8`), path(classes, d`M${x + 5.2} ${y - 5.4}v4.8h-4.8z`)];
}

function chevron(x, y, isOpen) {
  return path("og-chevron", isOpen ? d`M${x - 3.5} ${y - 1.5}l3.5 3.5l3.5 -3.5` : d`M${x - 1.5} ${y - 3.5}l3.5 3.5l-3.5 3.5`);
}

const badgeWidth = (words) => textWidth(words, SMALL, true) + 13;

/** A pill that starts at x, and is `badgeWidth` wide. */
function badge(classes, words, x, middle, hint = "", attributes = {}) {
  const width = badgeWidth(words);
  const pill = tag("rect", { x, y: middle - 8, width, height: 16, rx: 8 });
  const label = text("", x + width / 2, middle, words, { isBold: true, anchor: "middle" });
  return tag("g", { class: classes, ...attributes }, hint && tag("title", {}, hint), pill, label);
}
