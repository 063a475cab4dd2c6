// What every page has: tables that sort and unfold, and a layout for paper.
(() => {
  const ROWS_SHOWN_AT_FIRST = 10; // page.css hides the later ones.

  function sortBy(heading) {
    const body = heading.closest("table").tBodies[0];
    // Numbers start with the largest, which is the one that a reader looks for.
    const first = heading.classList.contains("number") ? "descending" : "ascending";
    const opposite = { ascending: "descending", descending: "ascending" };
    const order = opposite[heading.getAttribute("aria-sort")] ?? first;
    const compare = (one, other) =>
      "sort" in one.dataset
        ? one.dataset.sort - other.dataset.sort
        : one.textContent.localeCompare(other.textContent, "en", { numeric: true });
    const sign = order === "ascending" ? 1 : -1;
    const column = heading.cellIndex;
    body.append(...[...body.rows].sort((a, b) => sign * compare(a.cells[column], b.cells[column])));
    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", order);
  }

  for (const button of document.querySelectorAll(".sortable th button")) {
    button.addEventListener("click", () => sortBy(button.parentNode));
  }

  for (const table of document.querySelectorAll(".table")) {
    const rows = table.querySelector("tbody").rows.length;
    if (rows <= ROWS_SHOWN_AT_FIRST) continue;
    const button = table.appendChild(document.createElement("button"));
    const toggle = () => {
      const collapsed = table.classList.toggle("collapsed");
      button.textContent = collapsed ? `Show all ${rows}` : "Show fewer";
      button.setAttribute("aria-expanded", !collapsed);
    };
    button.addEventListener("click", toggle);
    toggle();
  }

  let openedForPrint = [];
  addEventListener("beforeprint", () => {
    document.documentElement.classList.add("printing");
    openedForPrint = [...document.querySelectorAll("details:not([open])")];
    for (const details of openedForPrint) details.open = true;
  });
  addEventListener("afterprint", () => {
    document.documentElement.classList.remove("printing");
    for (const details of openedForPrint) details.open = false;
  });
})();
