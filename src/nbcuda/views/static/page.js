// The standalone page's entry point. plotly.js is already on the page.
import { draw } from "./report.js";

draw(
  document.getElementById("explorer"),
  JSON.parse(document.getElementById("view").textContent),
  Promise.resolve(globalThis.Plotly),
);
