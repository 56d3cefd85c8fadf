export { element, prose, styled } from "../../src/nbcuda/views/static/dom.js";
export { draw } from "../../src/nbcuda/views/static/report.js";
