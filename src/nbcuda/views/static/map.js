// A grid over the tensor, in which the cells that hold offenders are marked.
import { counted, element, panelHeading, prose, styled } from "./dom.js";

const MOST_CELLS = 64; // along either axis
const ARROW_STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

export function offenderMap(map) {
  const cellsAlong = (axis) => Math.min(Math.max(axis.cells, 1), MOST_CELLS);
  const [height, width] = [cellsAlong(map.rows), cellsAlong(map.columns)];
  const nodes = Array.from({ length: height * width }, () => element("span"));
  const cells = occupiedCells(map, (row, column) => nodes[row * width + column]);
  const readout = element("div", { className: "nbcuda-readout", ariaLive: "polite" });
  let current = 0;

  function point(index) {
    cells[current]?.node.classList.remove("nbcuda-pointed");
    current = Math.min(Math.max(index, 0), cells.length - 1);
    cells[current]?.node.classList.add("nbcuda-pointed");
    readout.replaceChildren(prose(cells[current]?.label ?? ""));
  }

  function onkeydown(event) {
    if (!(event.key in ARROW_STEPS)) return;
    event.preventDefault();
    event.stopPropagation(); // or the notebook moves to another cell
    point(current + ARROW_STEPS[event.key]);
  }

  cells.forEach(({ node }, index) => (node.onpointerenter = () => point(index)));
  const ariaLabel = "map of the offenders; the arrow keys step through it";
  const properties = { className: "nbcuda-grid", role: "group", tabIndex: 0, ariaLabel, onkeydown };
  const grid = element("div", properties, ...nodes);
  grid.dataset.lmSuppressShortcuts = "true";
  grid.style.gridTemplateColumns = `repeat(${width}, minmax(0, 40px))`;
  grid.style.height = `${Math.min(20 + height * 20, 112)}px`;
  point(0);
  const shape = `shape [${map.shape.join(", ")}]`;
  return styled(
    "div",
    "main",
    panelHeading("where they sit", map.firstOfMany ? `first failing call, ${shape}` : shape),
    styled("div", "map", mapAxis(map, map.rows), grid, element("span"), mapAxis(map, map.columns)),
    readout,
  );
}

function occupiedCells(map, nodeAt) {
  const triples = map.occupied.split(",").map((triple) => triple.split(" ").map(Number));
  const most = Math.max(...triples.map(([, , count]) => count));
  return triples.flatMap(([row, column, count]) => {
    const node = nodeAt(row, column);
    if (!node) return [];
    node.className = "nbcuda-occupied";
    node.style.setProperty("--nbcuda-share", count / most);
    const label = `\`${subscript(map, row, column)}\` holds ${counted(count, "offender")}`;
    return [{ node, label }];
  });
}

/** The slice that a cell stands for, as it would be written in Python. */
function subscript({ name, shape, rows, columns }, row, column) {
  const parts = shape.map((size, dim) => {
    if (dim !== rows.dim && dim !== columns.dim) return size === 1 ? "0" : ":";
    const [cell, step] = dim === rows.dim ? [row, rows.step] : [column, columns.step];
    const [start, stop] = [cell * step, Math.min((cell + 1) * step, size)];
    return stop - start === 1 ? start : `${start}:${stop}`;
  });
  return `${name}[${parts.join(", ")}]`;
}

function mapAxis({ shape }, { dim }) {
  if (dim === null) return element("span");
  const labels = ["0", `dim ${dim}`, String(shape[dim] - 1)];
  return styled("div", "axis muted", ...labels.map((label) => element("span", {}, label)));
}
