for (const chart of document.querySelectorAll(".chart")) {
  const figure = JSON.parse(chart.nextElementSibling.textContent);
  Plotly.newPlot(chart, figure.data, figure.layout, { responsive: true, displaylogo: false });
}

function compareCells(a, b, direction) {
  if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent; // empty goes last
  if (a.dataset.number && b.dataset.number) return direction * (a.dataset.number - b.dataset.number);
  return direction * a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
}

const headers = [...document.querySelectorAll(".runs th")];
headers.forEach((header, column) => {
  header.addEventListener("click", () => {
    const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headers.forEach((each) => each.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    const body = document.querySelector(".runs tbody");
    body.append(...[...body.rows].sort((a, b) => compareCells(a.cells[column], b.cells[column], direction)));
  });
});
