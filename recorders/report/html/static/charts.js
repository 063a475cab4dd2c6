// Draws the charts that charts.py describes, and keeps all charts of time on the same period.
// Plotly's own dragging is off, because it would keep a finger from scrolling the page.
(() => {
  const MARGIN = { r: 12, t: 10, b: 26 };
  const LABEL_PADDING = 10;
  const STRIP_FONT_SIZE = 12;
  const ROW_LABEL_HEIGHT = 16;
  const LEAST_DRAG_PIXELS = 6;
  const LEAST_SECONDS_SHOWN = 0.01;
  /** With more incidents in view than this, their lines would hide the charts. */
  const MAX_INCIDENT_LINES = 40;
  const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };

  const all = (selector) => [...document.querySelectorAll(selector)];
  const specs = JSON.parse(document.getElementById("charts").textContent);
  const charts = all(".chart").map((element) => ({ element, ...specs[element.dataset.chart] }));
  const timeCharts = charts.filter((chart) => chart.kind !== "heat");
  const timeline = document.getElementById("timeline");
  const markers = all(".markers button");
  const periodOf = (element) => [Number(element.dataset.since), Number(element.dataset.until)];
  const whole = timeline ? periodOf(timeline) : [0, 1];
  let shown = whole;
  let leftMargin = 0;

  // Drawing

  const color = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();
  const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
  const shareOfShown = (time) => (time - shown[0]) / (shown[1] - shown[0]);
  const isShown = (time) => time >= shown[0] && time <= shown[1];

  /** Copies traces, with the theme's value in place of each color that names a CSS variable. */
  function themed(value, isColor = false) {
    if (typeof value === "string") return isColor && value.startsWith("--") ? color(value) : value;
    if (Array.isArray(value)) return isColor ? value.map((item) => themed(item, true)) : value;
    if (value === null || typeof value !== "object") return value;
    const entries = Object.entries(value);
    return Object.fromEntries(entries.map(([key, item]) => [key, themed(item, /color/.test(key))]));
  }

  function plot(chart, { xaxis, yaxis, ...layout }) {
    const axis = { fixedrange: true, zeroline: false, tickangle: 0, ticklabeloverflow: "allow" };
    const ticks = { ticks: "outside", ticklen: 4 };
    return Plotly.react(chart.element, chart.data.map((trace) => themed(trace)), {
      width: chart.element.clientWidth,
      height: chart.height,
      font: { ...Axes.font, color: color("--soft") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      dragmode: false,
      hoverlabel: { bgcolor: color("--card"), bordercolor: color("--soft"), font: { color: color("--ink") } },
      xaxis: { ...axis, ...ticks, tickcolor: color("--line"), showgrid: false, ...xaxis },
      yaxis: { ...axis, ...ticks, tickcolor: "rgba(0,0,0,0)", gridcolor: color("--grid"), ...yaxis },
      ...layout,
    }, CONFIG);
  }

  /** Returns the values in view. A line that leaves the view counts up to its next point. */
  function visibleValues(chart) {
    const isVisible = (x, index) =>
      (x[index + 1] ?? x[index]) >= shown[0] && (x[index - 1] ?? x[index]) <= shown[1];
    return chart.data
      .filter((trace) => !trace.yaxis)
      .flatMap(({ x, y }) => y.filter((value, i) => value !== null && (isShown(x[i]) || isVisible(x, i))));
  }

  function valueAxis(chart) {
    if (chart.kind === "line") return Axes.values(visibleValues(chart), chart.isSeconds);
    return { range: [0, 1], tickvals: [0, 0.5, 1], ticktext: ["0%", "50%", "100%"] };
  }

  function incidentLines() {
    const times = markers.map((marker) => Number(marker.dataset.time)).filter(isShown);
    const line = { color: color("--ink"), width: 1, dash: "dot" };
    const shape = (x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line, opacity: 0.6 });
    return times.length > MAX_INCIDENT_LINES ? [] : times.map(shape);
  }

  function drawTimeline() {
    if (!timeline) return [];
    const valueAxes = timeCharts.map(valueAxis);
    // One margin for all, so that an instant is at the same place in each.
    const labels = valueAxes.flatMap((axis) => axis.ticktext);
    leftMargin = Math.ceil(Math.max(0, ...labels.map((text) => Axes.textWidth(text)))) + LABEL_PADDING;
    const margin = { ...MARGIN, l: leftMargin };
    timeline.style.setProperty("--left", `${margin.l}px`);
    timeline.style.setProperty("--right", `${margin.r}px`);
    const width = plotWidth(timeCharts[0]);
    placeAttempts(width);
    placeMarkers(width);
    describeView();
    return timeCharts.map((chart, index) =>
      plot(chart, {
        margin,
        xaxis: Axes.time(shown, plotWidth(chart), margin),
        yaxis: valueAxes[index],
        yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
        shapes: incidentLines(),
        barmode: "stack",
        hovermode: chart.kind === "line" ? "x" : "closest",
      }),
    );
  }

  const plotWidth = (chart) => chart.element.clientWidth - leftMargin - MARGIN.r;

  /** Cuts each attempt to the view, and gives it the longest label that fits what is left. */
  function placeAttempts(width) {
    for (const attempt of all(".attempts > div")) {
      const [left, right] = periodOf(attempt).map(shareOfShown);
      attempt.hidden = right < 0 || left > 1;
      const share = Math.min(1, right) - Math.max(0, left);
      attempt.style.left = `${100 * Math.max(0, left)}%`;
      attempt.style.width = `${100 * share}%`;
      const { number, ending } = attempt.dataset;
      const labels = [`Attempt ${number} · ${ending}`, `${number} · ${ending}`, number];
      const fits = (label) => Axes.textWidth(label, STRIP_FONT_SIZE) + 4 <= share * width;
      attempt.textContent = labels.find(fits) ?? "";
    }
  }

  /** Where marks crowd, the costlier incident keeps its number. */
  function placeMarkers(width) {
    const numbered = [];
    const size = Math.max(26, Axes.textWidth(`${markers.length}`, STRIP_FONT_SIZE) + 14);
    for (const marker of [...markers].sort((a, b) => b.dataset.seconds - a.dataset.seconds)) {
      const time = Math.max(whole[0], Math.min(whole[1], Number(marker.dataset.time)));
      marker.hidden = !isShown(time);
      if (marker.hidden) continue;
      const x = shareOfShown(time) * width;
      const isCrowded = numbered.some((other) => Math.abs(other - x) < size);
      marker.style.left = `${100 * shareOfShown(time)}%`;
      marker.classList.toggle("crowded", isCrowded);
      marker.tabIndex = isCrowded ? -1 : 0;
      if (!isCrowded) numbered.push(x);
    }
  }

  function describeView() {
    const [since, until] = shown.map((time) => Axes.isoTime(time).slice(0, 19).replace("T", " "));
    const isSameDay = since.slice(0, 10) === until.slice(0, 10);
    document.getElementById("shown").textContent = `${since} to ${until.slice(isSameDay ? 11 : 0)}.`;
    const isAtLimit = {
      earlier: shown[0] <= whole[0],
      later: shown[1] >= whole[1],
      out: shown === whole,
      whole: shown === whole,
    };
    // Not `disabled`, which would take the keyboard's focus away from the button.
    for (const button of all("[data-move]")) {
      button.setAttribute("aria-disabled", isAtLimit[button.dataset.move] ?? false);
    }
  }

  function drawHeatMap(chart) {
    const rows = chart.rowLabels.length;
    const rowsApart = Math.ceil((rows * ROW_LABEL_HEIGHT) / (chart.height - MARGIN.t - MARGIN.b));
    const every = rowsApart === 1 ? 1 : 2 * rowsApart;
    const labelled = [];
    for (const row of [...chart.slowRows, ...[...chart.rowLabels.keys()].filter((n) => n % every === 0)]) {
      if (labelled.every((other) => Math.abs(row - other) >= rowsApart)) labelled.push(row);
    }
    // Where room is short, the hosts go first. They stand in brackets.
    const room = Math.min(240, chart.element.clientWidth / 3);
    let labels = labelled.map((row) => chart.rowLabels[row]);
    if (labels.some((label) => Axes.textWidth(label) > room)) {
      labels = labels.map((label) => Axes.shortened(label.replace(/ \([^(]*\)$/, ""), room));
    }
    const widest = Math.max(...labels.map((label) => Axes.textWidth(label)));
    const margin = { ...MARGIN, l: Math.ceil(widest) + LABEL_PADDING };
    const width = chart.element.clientWidth - margin.l - margin.r;
    const yaxis = { type: "category", autorange: "reversed", showgrid: false };
    return plot(chart, {
      margin,
      xaxis: { type: "category", ...Axes.columns(chart.columnLabels, width, margin) },
      yaxis: { ...yaxis, tickvals: labelled, ticktext: labels.map(escaped) },
    });
  }

  let drawings = 0;
  /** Draws, and marks the body `drawn` once the latest drawing is complete. */
  async function draw({ onlyTimeline = false } = {}) {
    const drawing = ++drawings;
    document.body.classList.remove("drawn");
    const heatMaps = onlyTimeline ? [] : charts.filter((chart) => chart.kind === "heat");
    await Promise.all([...drawTimeline(), ...heatMaps.map(drawHeatMap)]);
    if (drawing === drawings) document.body.classList.add("drawn");
  }

  // Zooming

  /** Shows a period, moved as far as it takes to lie within the whole. */
  function show(since, until) {
    const length = Math.max(until - since, LEAST_SECONDS_SHOWN);
    const start = Math.max(whole[0], Math.min(since, whole[1] - length));
    shown = length >= whole[1] - whole[0] ? whole : [start, start + length];
    draw({ onlyTimeline: true });
  }

  function zoomToIncident(marker) {
    const [since, until] = periodOf(marker);
    const context = Math.max((until - since) * 0.3, (whole[1] - whole[0]) / 400);
    show(Math.max(whole[0], since - context), Math.min(whole[1], until + context));
  }

  let returnTo = null;
  const backButton = document.querySelector("[data-move=back]");
  const moves = {
    earlier: (length) => show(shown[0] - length / 2, shown[1] - length / 2),
    later: (length) => show(shown[0] + length / 2, shown[1] + length / 2),
    in: (length) => show(shown[0] + length / 4, shown[1] - length / 4),
    out: (length) => show(shown[0] - length / 2, shown[1] + length / 2),
    whole: () => show(...whole),
    back: () => {
      returnTo.focus();
      backButton.hidden = true;
    },
  };
  for (const button of all("[data-move]")) {
    button.addEventListener("click", () => moves[button.dataset.move](shown[1] - shown[0]));
  }
  for (const marker of markers) marker.addEventListener("click", () => zoomToIncident(marker));
  for (const button of all("[data-zoom]")) {
    button.addEventListener("click", () => {
      returnTo = button;
      backButton.hidden = false;
      zoomToIncident(markers.find((marker) => marker.dataset.incident === button.dataset.zoom));
      backButton.focus({ preventScroll: true });
      timeline.scrollIntoView();
    });
  }

  function zoomByDragging(chart, down) {
    if (down.pointerType !== "mouse" || down.button !== 0) return;
    const left = chart.element.getBoundingClientRect().left + leftMargin;
    const width = plotWidth(chart);
    const xOf = (event) => Math.max(0, Math.min(width, event.clientX - left));
    const edges = (event) => [xOf(down), xOf(event)].sort((a, b) => a - b);
    const selection = chart.element.appendChild(document.createElement("div"));
    selection.className = "selection";
    const drag = new AbortController();
    const on = (type, listener) => addEventListener(type, listener, { signal: drag.signal });
    const end = () => {
      drag.abort();
      selection.remove();
    };
    on("pointermove", (event) => {
      const [from, to] = edges(event);
      selection.style.cssText = `left: ${leftMargin + from}px; width: ${to - from}px`;
    });
    on("pointercancel", end);
    on("pointerup", (event) => {
      end();
      const [from, to] = edges(event);
      const timeAt = (x) => shown[0] + (x / width) * (shown[1] - shown[0]);
      if (to - from >= LEAST_DRAG_PIXELS) show(timeAt(from), timeAt(to));
    });
  }

  for (const chart of timeCharts) {
    chart.element.addEventListener("pointerdown", (event) => zoomByDragging(chart, event));
    chart.element.addEventListener("dblclick", moves.whole);
  }

  // A new width, theme or medium needs a new drawing.

  const main = document.querySelector("main");
  let drawnWidth = main.clientWidth;
  new ResizeObserver(() => {
    if (main.clientWidth === drawnWidth) return;
    drawnWidth = main.clientWidth;
    draw();
  }).observe(main);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw());
  addEventListener("beforeprint", () => draw());
  addEventListener("afterprint", () => draw());
  draw();
})();
