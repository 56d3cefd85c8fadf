/** The renderer of reports: the live widget while its kernel has it, and else the saved view. */
import type { ISessionContext } from "@jupyterlab/apputils";
import type { IRenderMime, IRenderMimeRegistry } from "@jupyterlab/rendermime";
import type { Kernel, KernelMessage } from "@jupyterlab/services";
import { Panel, Widget } from "@lumino/widgets";

import { drawSaved } from "./saved";

const REPORT = "application/vnd.nbcuda.report+json";
const WIDGET = "application/vnd.jupyter.widget-view+json";

interface Notebook {
  rendermime: IRenderMimeRegistry;
  sessionContext: ISessionContext;
}

export function reportFactory(notebook: Notebook | null): IRenderMime.IRendererFactory {
  return {
    mimeTypes: [REPORT],
    // The lowest rank wins. That of widgets is -10, and one with no kernel shows only an error.
    defaultRank: -20,
    // So it gets the outputs of untrusted notebooks too.
    safe: true,
    createRenderer: () => new ReportRenderer(notebook),
  };
}

class ReportRenderer extends Panel implements IRenderMime.IRenderer {
  constructor(private readonly notebook: Notebook | null) {
    super();
  }

  /** Called again when a display is updated. */
  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.widgets[0]?.dispose();
    this.addWidget(new ReportView(model, this.notebook));
    return Promise.resolve();
  }
}

class ReportView extends Panel {
  private readonly saved = new Widget();
  private readonly commId: string | undefined;
  private eraseSaved: (() => void) | null = null;
  private live: IRenderMime.IRenderer | null = null;
  private readonly liveChanges = new MutationObserver(() => this.showLiveOnceDrawn());

  constructor(
    private readonly model: IRenderMime.IMimeModel,
    notebook: Notebook | null,
  ) {
    super();
    this.saved.addClass("nbcuda-saved");
    this.addWidget(this.saved);
    this.commId = (model.data[WIDGET] as { model_id?: string } | undefined)?.model_id;
    if (this.commId && model.trusted && notebook?.rendermime.getFactory(WIDGET)) {
      this.handOver(notebook, this.commId).catch(() => this.takeBack());
    } else {
      this.showSaved();
    }
  }

  override dispose(): void {
    this.liveChanges.disconnect();
    this.eraseSaved?.();
    this.eraseSaved = null;
    super.dispose();
  }

  private async handOver({ rendermime, sessionContext }: Notebook, id: string): Promise<void> {
    if (!sessionContext.session?.kernel?.hasComm(id)) {
      this.showSaved();
      if (!(await kernelHasWidget(sessionContext, id)) || this.isDisposed) return;
    }
    sessionContext.kernelChanged.connect(this.takeBack, this);
    sessionContext.statusChanged.connect(this.onStatus, this);
    sessionContext.iopubMessage.connect(this.onMessage, this);

    // It stays hidden until it has drawn, which it never does if the server lacks anywidget.
    const live = (this.live = rendermime.createRenderer(WIDGET));
    live.hide();
    this.addWidget(live);
    this.liveChanges.observe(live.node, { childList: true, subtree: true });
    await live.renderModel(this.model);
    this.showLiveOnceDrawn();
    if (live.isHidden) this.showSaved();
  }

  private showLiveOnceDrawn(): void {
    if (!this.live?.node.querySelector(".nbcuda-explorer")) return;
    this.liveChanges.disconnect();
    this.eraseSaved?.();
    this.eraseSaved = null;
    this.live.show();
  }

  private showSaved(): void {
    if (this.isDisposed) return;
    const { data, metadata } = this.model;
    this.eraseSaved ??= drawSaved(this.saved.node, data[REPORT], metadata[REPORT]);
  }

  private takeBack(): void {
    this.live?.dispose();
    this.live = null;
    this.showSaved();
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (status.endsWith("restarting") || status === "dead") this.takeBack();
  }

  private onMessage(_: unknown, { header, content }: KernelMessage.IMessage): void {
    const closed = header.msg_type === "comm_close" && "comm_id" in content && content.comm_id;
    if (closed === this.commId) this.takeBack();
  }
}

/** After a page reload, the kernel may hold a widget that the page has not heard of yet. */
async function kernelHasWidget(context: ISessionContext, id: string): Promise<boolean> {
  await context.ready;
  const reply = await context.session?.kernel?.requestCommInfo({ target_name: "jupyter.widget" });
  return reply?.content.status === "ok" && Object.hasOwn(reply.content.comms, id);
}
