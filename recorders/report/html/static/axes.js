// Chooses the ticks of an axis. Labels are measured, so that none is cut off or meets another.
// An axis is returned as plotly's `range`, `tickvals` and `ticktext`.
const Axes = (() => {
  const FONT_SIZE = 11;
  const LABEL_GAP = 14;
  const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
  const TIME_STEPS = [
    ...[0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30],
    ...[1, 2, 5, 10, 15, 30].map((n) => n * MINUTE),
    ...[1, 2, 3, 6, 12].map((n) => n * HOUR),
    ...[1, 2, 7, 14, 28, 91, 364, 3640].map((n) => n * DAY),
  ];
  /** Values that reach this many times their median get a logarithmic axis. */
  const LOG_RATIO = 20;
  const font = { family: getComputedStyle(document.body).fontFamily, size: FONT_SIZE };
  const canvas = document.createElement("canvas").getContext("2d");

  function textWidth(text, size = FONT_SIZE) {
    canvas.font = `${size}px ${font.family}`;
    return canvas.measureText(text).width;
  }

  function shortened(text, width) {
    if (textWidth(text) <= width) return text;
    const characters = [...text];
    while (characters.length && textWidth(`${characters.join("")}…`) > width) characters.pop();
    return `${characters.join("")}…`;
  }

  function multiples(step, low, high) {
    const first = Math.ceil(low / step);
    const count = Math.floor(high / step) - first + 1;
    return Array.from({ length: count }, (_, index) => (first + index) * step);
  }

  /** Keeps the ticks whose centred labels fit. `x` is in pixels from the plot's left edge. */
  function fitting(ticks, width, margin) {
    let free = -margin.l;
    const kept = ticks.filter(({ x, text }) => {
      const half = textWidth(text) / 2 + 1;
      if (x - half < free || x + half > width + margin.r) return false;
      free = x + half + LABEL_GAP;
      return true;
    });
    return { tickvals: kept.map((tick) => tick.value), ticktext: kept.map((tick) => tick.text) };
  }

  const isoTime = (epochSeconds) => new Date(Math.round(epochSeconds * 1000)).toISOString();

  function timeLabel(epochSeconds, step) {
    const text = isoTime(epochSeconds);
    if (step >= 91 * DAY) return text.slice(0, 10);
    if (step >= MINUTE && epochSeconds % DAY === 0) {
      const options = { month: "short", day: "numeric", timeZone: "UTC" };
      return new Date(text).toLocaleDateString("en", options);
    }
    if (step >= MINUTE) return text.slice(11, 16);
    return text.slice(11, step >= 1 ? 19 : 23);
  }

  function time([since, until], width, margin) {
    const pixels = (seconds) => (seconds / (until - since)) * width;
    const hasRoom = (step) => pixels(step) >= textWidth(timeLabel(HOUR, step)) + 2 * LABEL_GAP;
    const step = TIME_STEPS.find(hasRoom) ?? TIME_STEPS.at(-1);
    const ticks = multiples(step, since, until).map((value) => ({
      value,
      x: pixels(value - since),
      text: timeLabel(value, step),
    }));
    return { type: "linear", range: [since, until], ...fitting(ticks, width, margin) };
  }

  function columns(labels, width, margin) {
    const pixels = width / labels.length;
    const every = Math.ceil((textWidth(labels.at(-1)) + 3 * LABEL_GAP) / pixels);
    const ticks = labels.map((text, value) => ({ value, text, x: (value + 0.5) * pixels }));
    return fitting(ticks.filter(({ value }) => value % every === 0), width, margin);
  }

  /** Formats a tick. `largest` chooses one unit or notation for the whole axis. */
  function valueLabel(value, largest, isSeconds) {
    const rounded = (number) => Number(number.toPrecision(10));
    if (isSeconds) return largest < 1 ? `${rounded(value * 1000)} ms` : `${rounded(value)} s`;
    const isPlain = !value || (largest >= 0.001 && largest < 1e6);
    return isPlain ? `${rounded(value)}` : rounded(value).toExponential();
  }

  function logarithmic(low, high, isSeconds) {
    const range = [Math.log10(low), Math.log10(high)];
    const padding = (range[1] - range[0]) * 0.08;
    const step = Math.ceil((range[1] - range[0]) / 5);
    const tickvals = multiples(step, range[0] - padding, range[1] + padding).map((n) => 10 ** n);
    const ticktext = tickvals.map((value) => valueLabel(value, value, isSeconds));
    return { type: "log", range: [range[0] - padding, range[1] + padding], tickvals, ticktext };
  }

  /** Fits an axis to some values. Durations start at zero, so that noise does not look large. */
  function values(numbers, isSeconds) {
    const sorted = Float64Array.from(numbers.length ? numbers : [0, 1]).sort();
    let [low, high] = [sorted[0], sorted.at(-1)];
    if (low > 0 && high > LOG_RATIO * sorted[sorted.length >> 1]) {
      return logarithmic(low, high, isSeconds);
    }
    if (isSeconds) low = 0;
    const padding = (high / 2 - low / 2) * 0.16 || Math.abs(high) * 0.1 || 1;
    high = Math.min(high + padding, Number.MAX_VALUE);
    if (!isSeconds) low = Math.max(low - padding, -Number.MAX_VALUE);
    const least = high / 5 - low / 5;
    const unit = 10 ** Math.floor(Math.log10(least));
    const step = [1, 2, 5, 10].map((n) => n * unit).find((size) => size >= least);
    const tickvals = step ? multiples(step, low, high) : [];
    const largest = Math.max(...tickvals.map(Math.abs));
    const ticktext = tickvals.map((value) => valueLabel(value, largest, isSeconds));
    return { type: "linear", range: [low, high], tickvals, ticktext };
  }

  return { font, textWidth, shortened, isoTime, time, columns, values };
})();
