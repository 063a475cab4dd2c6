// Draws each figure in its place, and keeps the charts of time on the same stretch of time.
(() => {
  const figures = JSON.parse(document.getElementById("figures").textContent);
  const axis = { gridcolor: "#eceef2", zeroline: false };
  const template = {
    layout: {
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#454d5a" },
      paper_bgcolor: "#fff",
      plot_bgcolor: "#fff",
      showlegend: false,
      hoverlabel: { bgcolor: "#fff", bordercolor: "#c9ced6", font: { color: "#1b2230" }, namelength: -1 },
      xaxis: { ...axis, ticks: "outside", ticklen: 6, tickcolor: "#c9ced6" },
      yaxis: { ...axis, fixedrange: true, ticks: "" },
    },
  };
  const config = { responsive: true, displayModeBar: false, doubleClick: "reset", showTips: false };
  const timed = [];
  let syncing = false;

  async function follow(source) {
    if (syncing) return;
    syncing = true;
    const range = source.layout.xaxis.range;
    const others = timed.filter((chart) => chart !== source);
    await Promise.all(others.map((chart) => Plotly.relayout(chart, { "xaxis.range": [...range] })));
    syncing = false;
  }

  const drawn = [...document.querySelectorAll(".chart")].map(async (chart) => {
    const { data, layout } = figures[chart.dataset.figure];
    chart.style.height = `${layout.height}px`;
    await Plotly.newPlot(chart, data, { ...layout, template }, config);
    if (layout.xaxis.type === "date") {
      timed.push(chart);
      chart.on("plotly_relayout", () => follow(chart));
    }
  });
  Promise.all(drawn).then(() => document.body.classList.add("drawn"));
})();
