/** The colourings other than "engine": what each measures on a card, and how that reads. */
const sizeIn = (wanted) => (outline, { row, phase, nodes }) => (phase === wanted ? sizesOf(outline, row.item, phase, nodes) : [null]);
const MEASURES = {
  stash: { of: (_, { nodes }) => [stashOf(nodes) || null], words: formatBytes },
  time: { of: (_, { nodes }) => [secondsOf(nodes) || null], words: formatSeconds, remark: " in ORT" },
  activation: { of: sizeIn("forward"), words: formatValue, isLogarithmic: true },
  gradient: { of: sizeIn("backward"), words: formatValue, isLogarithmic: true },
};
const LEAST_DECADES = 2; // so that layers of about one size look alike

/** Shades the visible cards: bytes and time as a share of the largest, values on a log scale. */
class Heat {
  constructor(outline, layout, color) {
    Object.assign(this, MEASURES[color], { color }, outline.tree.hasTimeline && { remark: "" }); // then PyTorch is timed too
    // Sizes do not add up, so a folded repeat shows those of its members side by side.
    this.values = new Map(layout.cards.map((card) => [card, this.of(outline, card)]));
    const positive = [...this.values.values()].flat().filter((value) => value > 0);
    this.high = largest(positive, Number);
    this.low = positive.reduce((least, value) => Math.min(least, value), this.high / 10 ** LEAST_DECADES);
  }

  share(value) {
    if (!value) return 0;
    return this.isLogarithmic ? Math.log(value / this.low) / Math.log(this.high / this.low) : value / this.high;
  }

  figure(card) {
    return rangeInWords(this.values.get(card), this.words);
  }

  shade(card, engine) {
    const values = this.values.get(card);
    const width = card.width / values.length;
    return values.map((value, index) => {
      const look = { opacity: 0.06 + 0.84 * this.share(value) };
      const part = { ...card, x: card.x + index * width, width };
      return value !== null && box(`og-heat-${this.color}`, values.length > 1 ? "torch" : engine, part, look);
    });
  }

  get scaleInWords() {
    if (this.isLogarithmic) return `RMS ${this.words(this.low)} to ${this.words(this.high)}, log scale`;
    return `up to ${this.words(this.high)}${this.remark ?? ""}`;
  }
}
