/** The banner on a cell that failed with a device-side assert. */
import type { ISessionContext } from "@jupyterlab/apputils";
import type { Cell, CodeCell } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel } from "@jupyterlab/services";
import { PanelLayout, Widget } from "@lumino/widgets";

import { isCheckable } from "./check";
import { failedWithAssert } from "./failure";
import { contextIsDead } from "./kernel";
import { element, styled } from "./shared";

const TITLE = "A device-side assert stopped this cell";
const WHAT_HAPPENED =
  "Code on the GPU got a value that it cannot take, most often an index or a label out of range. " +
  "CUDA reports this late, so the traceback may blame the wrong line, or even the wrong cell.";
const CHECK = {
  label: "Check this cell",
  offer:
    "nbcuda can run the cell in a disposable kernel, and name the value and its line. " +
    "If this kernel has restarted since, run the cells above first.",
};
const REPLAY = {
  label: "Check with replay",
  offer:
    "This kernel's CUDA context is dead, and its GPU tensors are lost. nbcuda can rebuild them " +
    "in a disposable kernel, by replaying the cells that made them, and name the value and its line.",
};

type Check = (cell: CodeCell) => Promise<void>;

/** Keep a banner on each cell of this notebook for as long as its outputs show an assert. */
export function watchForAsserts(panel: NotebookPanel, check: Check): void {
  const watched = new WeakSet<Cell>();

  function watchNewCells() {
    for (const cell of panel.content.widgets) {
      if (!isCheckable(cell) || watched.has(cell)) continue;
      watched.add(cell);
      // A cell far from the viewport has no layout until it is ready.
      void cell.ready.then(() => cell.isDisposed || watch(cell, panel.sessionContext, check));
    }
  }

  panel.model?.cells.changed.connect(watchNewCells, panel);
  watchNewCells();
}

function watch(cell: CodeCell, context: ISessionContext, check: Check): void {
  let banner: Banner | null = null;

  function update() {
    if (!failedWithAssert(cell.model)) {
      banner?.dispose();
      banner = null;
    } else if (!banner) {
      banner = new Banner(context, () => check(cell));
      // Above the traceback, which may be several screens long.
      const layout = cell.layout as PanelLayout;
      const outputs = layout.widgets.findIndex((part) => part.contains(cell.outputArea));
      layout.insertWidget(outputs, banner);
    }
  }

  cell.model.outputs.changed.connect(update, cell);
  update();
}

class Banner extends Widget {
  private readonly offer = element("p");
  private readonly button = element("button", {
    type: "button",
    className: "jp-mod-styled jp-mod-accept",
  });

  constructor(
    private readonly context: ISessionContext,
    check: () => Promise<void>,
  ) {
    super({ node: styled("div", "banner") });
    const heading = element("strong", {}, TITLE);
    const words = element("div", {}, heading, element("p", {}, WHAT_HAPPENED), this.offer);
    Object.assign(this.node, { role: "group", ariaLabel: TITLE }).append(words, this.button);
    // Or the notebook takes Enter on the button for its own shortcut.
    this.node.dataset.lmSuppressShortcuts = "true";
    this.button.onclick = async () => {
      this.button.disabled = true;
      await check().finally(() => (this.button.disabled = false));
    };
    context.kernelChanged.connect(this.refresh, this);
    context.statusChanged.connect(this.onStatus, this);
    this.refresh();
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (status.endsWith("restarting") || status === "dead") this.propose(CHECK);
  }

  private refresh(): void {
    this.propose(CHECK);
    const kernel = this.context.session?.kernel;
    if (kernel) void contextIsDead(kernel).then((dead) => dead && this.propose(REPLAY));
  }

  private propose({ label, offer }: typeof CHECK): void {
    this.button.textContent = label;
    this.offer.textContent = offer;
  }
}
