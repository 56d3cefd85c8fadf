// Draws a figure with plotly. A figure can ask plotly for images, map tiles and links, and one in
// a saved notebook may come from anyone, so only what figure.py and calls.py use gets through.
import { element } from "./dom.js";

const PLOT_CONFIG = { displayModeBar: false, showSendToCloud: false, typesetMath: false };
const PLOT_TYPES = new Set(["bar", "scatter", "rect", "line", "log"]);
const PLOT_ATTRIBUTES = new Set(
  `annotations automargin autotickangles b barmode base cliponaxis color constraintext customdata
  dash data dragmode dtick fgcolor fillcolor fillmode fixedrange font gridcolor height hoverinfo
  hovermode hovertext l layer layout line margin marker mode name nticks paper_bgcolor pattern
  plot_bgcolor r range shape shapes showarrow showgrid showlegend size symbol t text textposition
  tickangle ticklabeloverflow ticktext tickvals title type width x x0 x1 xanchor xaxis xref y y0 y1
  yanchor yaxis yref zeroline`.split(/\s+/),
);

/** A copy with the listed attributes only, and no tag in a label but bold and line breaks. */
export function harmless(part) {
  if (typeof part === "string") return part.replace(/<(?!br>|\/?b>)/g, "&lt;");
  if (Array.isArray(part)) return part.map(harmless);
  if (part === null || typeof part !== "object") return part;
  const allowed = Object.entries(part).filter(
    ([name, value]) => PLOT_ATTRIBUTES.has(name) && (name !== "type" || PLOT_TYPES.has(value)),
  );
  return Object.fromEntries(allowed.map(([name, value]) => [name, harmless(value)]));
}

/**
 * A graph that follows its container's width. `onReady` is called once it has something to
 * show, and `onShown` whenever it is laid out on screen.
 */
export function graph(figure, plotly, { label, onReady, onShown, onClick }) {
  const node = element("div", { className: "nbcuda-graph", role: "img", ariaLabel: label });
  let Plotly = null;
  let disposed = false;
  let width = 0;
  const resizes = new ResizeObserver(() => {
    if (node.clientWidth === 0) return; // not attached yet, or in a background tab
    if (node.clientWidth !== width) Plotly.Plots.resize(node);
    width = node.clientWidth;
    onShown?.();
  });

  async function render(library) {
    if (disposed) return;
    onReady();
    const { data, layout } = harmless(figure);
    layout.font.family = getComputedStyle(node).fontFamily || "sans-serif";
    width = node.clientWidth;
    await library.newPlot(node, data, layout, PLOT_CONFIG);
    if (disposed) return library.purge(node);
    Plotly = library;
    if (onClick) node.on("plotly_click", ({ points }) => onClick(points[0].customdata));
    resizes.observe(node);
  }

  plotly.then(render).catch((error) => {
    onReady();
    node.replaceChildren(`could not draw the ${label}: ${error}`);
  });

  return {
    node,
    /** Fade every bar but the one with this `customdata`; with null, none. */
    highlight(chosen) {
      const opacity = (bin) => (chosen === null || bin === chosen ? 1 : 0.3);
      const perTrace = () => node.data.map((trace) => trace.customdata.map(opacity));
      Plotly?.restyle(node, { "marker.opacity": perTrace() });
    },
    dispose() {
      disposed = true;
      resizes.disconnect();
      Plotly?.purge(node);
    },
  };
}
