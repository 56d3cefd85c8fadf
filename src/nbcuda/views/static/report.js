// Draws the interactive part of a report from the JSON that explorer.py builds.
// It has no dependencies, and whatever comes from the report is inserted as text.

const PAGE_SIZE = 6;
const PLOT_CONFIG = { displayModeBar: false, showSendToCloud: false, typesetMath: false };

/**
 * Draw `view` into `host`, and return a function that removes it again.
 * `plotly` is a promise of plotly.js; everything but the histogram works before it resolves.
 */
export function draw(host, view, plotly) {
  const body = element("div");
  const root = element("div", { className: "nbcuda-explorer" });
  let replaced = [];
  let disposePlot = () => {};

  // The summary's text histogram steps aside only once there is a better one on screen.
  function onPlotted() {
    replaced = textHistograms(root, view.key);
    for (const bars of replaced) bars.hidden = true;
  }

  function choose(index) {
    disposePlot();
    const finding = view.findings[index];
    const table = offenderTable(finding, (bin) => plot.highlight(bin));
    const plot = histogram(finding, plotly, table.toggle, onPlotted);
    disposePlot = plot.dispose;
    const columns = element("div", { className: "nbcuda-columns" }, plot.node, table.node);
    body.replaceChildren(columns, ...panels(finding));
  }

  if (view.findings.length > 1) root.append(chooser(view.findings, choose));
  root.append(body);
  host.append(root);
  choose(0);
  return () => {
    disposePlot();
    root.remove();
    for (const bars of replaced) bars.hidden = false;
  };
}

/** Those of the nearest summary with this key: a copy of the notebook may be open too. */
function textHistograms(node, key) {
  if (!node) return [];
  const found = node.querySelectorAll(`.nbcuda-${CSS.escape(key)} .nbcuda-bars`);
  return found.length > 0 ? found : textHistograms(node.parentElement, key);
}

function chooser(findings, choose) {
  const options = findings.map(
    ({ title }, index) => new Option(`${index + 1} of ${findings.length}: ${title}`, index),
  );
  const select = element("select", { onchange: () => choose(Number(select.value)) }, ...options);
  return element("label", { className: "nbcuda-chooser" }, "finding", select);
}

function histogram(finding, plotly, onClick, onPlotted) {
  const { figure } = finding;
  const graph = element("div", { className: "nbcuda-graph", role: "img" });
  graph.ariaLabel = `histogram of the ${finding.caption}`;
  const hint = element("span", { className: "nbcuda-muted" }, "click a bar to filter");
  const node = element(
    "div",
    { className: "nbcuda-plot", hidden: true },
    element("div", { className: "nbcuda-heading" }, prose(finding.caption), hint),
    graph,
  );
  let Plotly = null;
  let disposed = false;
  let width = 0;
  const resizes = new ResizeObserver(() => {
    if (graph.clientWidth === 0) return; // not attached yet, or in a background tab
    if (graph.clientWidth !== width) Plotly.Plots.resize(graph);
    width = graph.clientWidth;
    onPlotted();
  });

  async function plot(library) {
    if (disposed || !figure) return;
    node.hidden = false;
    const { data, layout } = structuredClone(figure); // plotly writes into its arguments
    layout.font.family = getComputedStyle(node).fontFamily || "sans-serif";
    width = graph.clientWidth;
    await library.newPlot(graph, data, layout, PLOT_CONFIG);
    if (disposed) return library.purge(graph);
    Plotly = library;
    graph.on("plotly_click", ({ points }) => onClick(points[0].customdata));
    resizes.observe(graph);
  }

  plotly.then(plot).catch((error) => {
    node.hidden = false;
    graph.replaceChildren(`could not draw the histogram: ${error}`);
  });

  return {
    node,
    highlight(chosen) {
      const opacity = (bin) => (chosen === null || bin === chosen ? 1 : 0.3);
      const perTrace = figure?.data.map((trace) => trace.customdata.map(opacity));
      Plotly?.restyle(graph, { "marker.opacity": perTrace });
    },
    dispose() {
      disposed = true;
      resizes.disconnect();
      Plotly?.purge(graph);
    },
  };
}

function offenderTable(finding, onFilter) {
  let chosen = null;
  let page = 0;
  const rows = element("tbody");
  const status = element("span", { className: "nbcuda-status nbcuda-muted", role: "status" });
  const previous = pageButton("‹", "previous page", () => turn(page - 1));
  const next = pageButton("›", "next page", () => turn(page + 1));
  // The same filter as a click on a bar, for the keyboard.
  const select = element("select", {
    ariaLabel: "filter the offenders by value",
    onchange: () => filter(select.value === "" ? null : Number(select.value)),
  });

  function filter(bin) {
    chosen = bin;
    const options = finding.bins.flatMap(({ label, count, offending }, index) =>
      (offending && count > 0) || index === bin ? [new Option(label, index)] : [],
    );
    select.replaceChildren(new Option("all values", ""), ...options);
    select.value = bin ?? "";
    turn(0);
    onFilter(bin);
  }

  function turn(to) {
    const listed = finding.rows.filter((row) => chosen === null || row.bin === chosen);
    const last = Math.max(0, Math.ceil(listed.length / PAGE_SIZE) - 1);
    page = Math.min(Math.max(to, 0), last);
    const start = page * PAGE_SIZE;
    const shown = listed.slice(start, start + PAGE_SIZE);
    rows.replaceChildren(...shown.map((row) => tableRow("td", row.cells)));
    status.textContent = tally(finding, chosen, start, shown.length, listed.length);
    previous.hidden = next.hidden = last === 0;
    // Not `disabled`, which would drop the keyboard's focus on reaching the last page.
    previous.ariaDisabled = page === 0;
    next.ariaDisabled = page === last;
  }

  const table = element("table", {}, element("thead", {}, tableRow("th", finding.columns)), rows);
  const node = element(
    "div",
    { className: "nbcuda-offenders", hidden: finding.rows.length === 0 },
    element("div", { className: "nbcuda-heading" }, "offenders", select),
    element("div", { className: "nbcuda-scroll" }, table),
    element("div", { className: "nbcuda-pager" }, status, previous, next),
  );
  queueMicrotask(() => filter(null));
  return { node, toggle: (bin) => filter(bin === chosen ? null : bin) };
}

function tally(finding, chosen, start, shown, listed) {
  const bin = finding.bins[chosen];
  if (bin && !bin.offending) return "no offenders in this bar";
  const total = (bin ?? finding).count;
  const kept = `the report lists the first ${number(finding.rows.length)} offenders`;
  if (listed === 0) return `${number(total)} not listed: ${kept}`;
  const range = `${shown > 1 ? `${start + 1}–` : ""}${start + shown} of ${number(listed)}`;
  return listed < total ? `${range} listed, of ${number(total)} in all` : range;
}

function panels({ indexed, datasetRows, stack, origin }) {
  const depth = stack.reduce((sum, run) => sum + run.lines.length, 0);
  return [
    indexed && fact("indexed tensor", ...shape(indexed)),
    datasetRows.length > 0 && fact("dataset rows", datasetRows.join(", ")),
    origin.length > 0 && fold("where the value came from", origin.map(sourceLine)),
    // A single frame is already in the summary.
    depth > 1 && fold(`stack, ${depth} calls`, stack.flatMap(stackRun)),
  ].filter(Boolean);
}

function shape({ sizes, dim }) {
  const boxes = sizes.map((size, index) =>
    index === dim
      ? element("strong", { className: "nbcuda-size nbcuda-marked" }, `${size} (dim ${dim})`)
      : element("span", { className: "nbcuda-size" }, size),
  );
  const product = boxes.flatMap((box) => [" × ", box]).slice(1);
  return dim === null ? [...product, " indexed as if flat"] : product;
}

function stackRun({ folded, lines }) {
  const nodes = lines.map(sourceLine);
  const title = `${lines.length} library ${lines.length === 1 ? "call" : "calls"}`;
  return folded ? [fold(title, nodes)] : nodes;
}

function sourceLine({ place, source }) {
  const heading = element("div", { className: "nbcuda-muted" }, place);
  return element("div", { className: "nbcuda-line" }, heading, element("code", {}, source));
}

function fact(name, ...content) {
  const label = element("span", { className: "nbcuda-muted" }, `${name}: `);
  return element("div", { className: "nbcuda-fact" }, label, ...content);
}

function fold(title, content) {
  return element("details", {}, element("summary", {}, title), ...content);
}

function pageButton(sign, ariaLabel, onclick) {
  return element("button", { type: "button", ariaLabel, onclick }, sign);
}

function tableRow(tag, cells) {
  return element("tr", {}, ...cells.map((cell) => element(tag, {}, String(cell))));
}

/** A sentence with code between backticks. */
function prose(sentence) {
  const parts = sentence.split(/`([^`]+)`/);
  return element("span", {}, ...parts.map((part, i) => (i % 2 ? element("code", {}, part) : part)));
}

function number(count) {
  return count.toLocaleString("en-US");
}

/** Strings among the children become text nodes, never markup. */
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
