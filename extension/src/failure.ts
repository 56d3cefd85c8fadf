/** Telling from a cell's outputs that a device-side assert stopped it. */
import type { ICodeCellModel } from "@jupyterlab/cells";

import { hasMagic } from "./magic";

// Not just "device-side assert": torch's advice under every CUDA error has those words.
const TRIGGERED = /device-side assert triggered/;
/** An exception in a chain. The source lines that a traceback quotes are indented or numbered. */
const CHAINED = /^[A-Za-z_][\w.]*: .*device-side assert triggered/m;
/** What the GPU prints. The exception that follows may be only an echo, from cuBLAS or cuDNN. */
const PRINTED = /block: \[[\d,]+\], thread: \[[\d,]+\] Assertion /;
// eslint-disable-next-line no-control-regex
const COLOURS = /\x1b\[[\d;]*m/g;

/** False for a check, whose asserts fire in a disposable kernel and are in its report. */
export function failedWithAssert({ outputs, sharedModel }: ICodeCellModel): boolean {
  const all = Array.from({ length: outputs.length }, (_, index) => outputs.get(index));
  const ofType = (type: string) => all.filter((o) => o.type === type).map((o) => o.toJSON());
  const errors = ofType("error");
  if (errors.length === 0 || errors.some(({ ename }) => ename === "CheckFailed")) return false;
  if (hasMagic(sharedModel.getSource())) return false;
  return (
    errors.some((e) => TRIGGERED.test(plain(e.evalue)) || CHAINED.test(plain(e.traceback))) ||
    ofType("stream").some(({ name, text }) => name === "stderr" && PRINTED.test(plain(text)))
  );
}

function plain(lines: unknown): string {
  return [lines].flat().join("\n").replace(COLOURS, "");
}
