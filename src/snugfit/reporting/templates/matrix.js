
// The confusion matrix is one stop for the Tab key, and the arrow keys move within it. Its headers are row and column 0.
for (const table of document.querySelectorAll(".matrix table")) {
  const at = (row, column) => table.rows[row]?.cells[column];
  const places = [...table.rows].map((_, place) => place).slice(1);
  const rowsIn = (cells) => cells.reduce((sum, cell) => sum + Number(cell.textContent), 0);
  const name = (place) => `“${at(place, 0).textContent}”`;

  function filterOf(cell) {
    const row = cell.parentElement.rowIndex, column = cell.cellIndex;
    const others = places.filter((place) => place !== (row || column));
    if (!column) {
      return { true: `${row - 1}`, title: `True label ${name(row)}`, rows: rowsIn(others.map((n) => at(row, n))) };
    }
    if (!row) {
      const title = `Wrongly predicted as ${name(column)}`;
      return { found: `${column - 1}`, title, rows: rowsIn(others.map((n) => at(n, column))) };
    }
    const rows = rowsIn([cell]);
    const note = !rows ? "No rows." : row === column ? `${rows} right. Only errors are kept as examples.` : undefined;
    const title = `True label ${name(row)}, predicted as ${name(column)}`;
    return { true: `${row - 1}`, found: `${column - 1}`, title, rows, note };
  }

  const cellOf = ({ target }) => {
    const cell = target.closest("td, th");
    return cell === at(0, 0) ? null : cell;
  };
  function moveTo(cell) {
    if (!cell || cell === at(0, 0)) return;
    table.querySelector("[tabindex]").removeAttribute("tabindex");
    cell.tabIndex = 0;
    cell.focus({ preventScroll: true });
    cell.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  function pick(cell) {
    if (!cell || !showErrors) return;
    moveTo(cell);
    showErrors({ ...filterOf(cell), origin: cell });
  }

  at(1, 0).tabIndex = 0;
  table.addEventListener("click", (event) => pick(cellOf(event)));
  table.addEventListener("pointerover", (event) => {
    const cell = cellOf(event);
    if (cell) cell.title = filterOf(cell).title;
  });
  table.addEventListener("keydown", (event) => {
    const cell = cellOf(event);
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (step) moveTo(at(cell.parentElement.rowIndex + step[0], cell.cellIndex + step[1]));
    else if (event.key === "Enter" || event.key === " ") pick(cell);
    else return;
    event.preventDefault();
  });
}
