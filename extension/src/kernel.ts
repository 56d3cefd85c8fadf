/** Questions for the kernel. They leave no variable, output, history entry or traceback behind. */
import type { Kernel } from "@jupyterlab/services";

export type Readiness =
  | { state: "ready"; dead: boolean }
  | { state: "missing"; python: string }
  | { state: "failed"; reason: string };

const LOAD = `
import importlib, importlib.util, sys
from IPython import get_ipython

def answer():
    importlib.invalidate_caches()  # it may have been installed a moment ago
    spec = importlib.util.find_spec("nbcuda")
    if spec is None or spec.origin is None:  # a mere folder of that name has no origin
        return {"state": "missing", "python": sys.executable}
    get_ipython().extension_manager.load_extension("nbcuda")
    from nbcuda.state import context_is_dead
    return {"state": "ready", "dead": context_is_dead()}
`;

// This one runs unasked, so a kernel that has not imported torch imports nothing for it.
const PEEK = `
import sys

def answer():
    if "torch" not in sys.modules:
        return {"state": "ready", "dead": False}
    from nbcuda.state import context_is_dead
    return {"state": "ready", "dead": context_is_dead()}
`;

// An exception that escaped would replace the one that %debug opens.
const REPLY = `
from IPython.display import JSON
try:
    reply = JSON(answer())
except Exception as error:
    reply = JSON({"state": "failed", "reason": f"{type(error).__name__}: {error}"})
`;

/** After a cell fails, the kernel drops the requests that were waiting behind it. */
const ATTEMPTS = 4;

/** Load nbcuda's magics, unless they are loaded already. */
export function loadNbcuda(kernel: Kernel.IKernelConnection): Promise<Readiness> {
  return ask(kernel, LOAD);
}

/** False too when the kernel cannot tell. */
export async function contextIsDead(kernel: Kernel.IKernelConnection): Promise<boolean> {
  const readiness = await ask(kernel, PEEK);
  return readiness.state === "ready" && readiness.dead;
}

async function ask(kernel: Kernel.IKernelConnection, definition: string): Promise<Readiness> {
  const code = JSON.stringify(definition + REPLY);
  const reply = `(lambda ns: __import__("builtins").exec(${code}, ns) or ns["reply"])({})`;
  try {
    const language = (await kernel.info).language_info.name;
    if (language !== "python") throw new Error(`it needs a Python kernel, not one for ${language}`);
    for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
      const request = { code: "", silent: true, user_expressions: { reply } };
      const { content } = await kernel.requestExecute(request).done;
      if (content.status !== "ok") continue;
      const result = content.user_expressions.reply as { data?: Record<string, Readiness> };
      const readiness = result?.data?.["application/json"];
      if (readiness) return readiness;
    }
    throw new Error("the kernel did not answer; nbcuda needs IPython");
  } catch (error) {
    return { state: "failed", reason: error instanceof Error ? error.message : String(error) };
  }
}
