// The Python package's drawing code, which is bundled so that a report has one implementation.
declare module "*/static/report.js" {
  export function draw(host: HTMLElement, view: unknown, plotly: Promise<unknown>): () => void;
}

declare module "*/static/dom.js" {
  type Child = Node | string | false;
  export function element<Tag extends keyof HTMLElementTagNameMap>(
    tag: Tag,
    properties?: Partial<HTMLElementTagNameMap[Tag]>,
    ...children: Child[]
  ): HTMLElementTagNameMap[Tag];
  export function styled(tag: string, classes: string, ...children: Child[]): HTMLElement;
  export function prose(sentence: string): HTMLElement;
}

declare module "plotly.js-basic-dist-min" {
  const plotly: unknown;
  export default plotly;
}
