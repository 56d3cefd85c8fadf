"""What a check costs, from a front end's request until the notebook is idle again."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import harness
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.notebook import Notebook

TRIVIAL = "%%cudacheck\n1 + 1"
SCRIPT = f"%%script {sys.executable}\nimport torch\n1 + 1"


def kernel(notebook: Notebook) -> psutil.Process:
    return psutil.Process(notebook.manager.provisioner.pid)


def settle(notebook: Notebook) -> None:
    """Wait until the spare has warmed up, as it does while someone reads a result."""
    before, now = None, -1.0
    while now != before:
        time.sleep(0.2)
        with contextlib.suppress(psutil.Error):
            family = kernel(notebook).children()
            busy = any(process.status() == psutil.STATUS_RUNNING for process in family)
            before, now = None if busy else now, sum(sum(p.cpu_times()[:2]) for p in family)


def timed(notebook: Notebook, cells: dict[str, tuple[str, str]], rounds: int) -> dict[str, list]:
    """Seconds for each cell and round. Each comes after a cell that sets it up, and a pause."""

    def variant(setup: str, code: str) -> harness.Variant:
        @contextlib.contextmanager
        def prepared() -> Iterator[None]:
            notebook.define(setup)
            settle(notebook)
            yield

        return harness.Variant(lambda: notebook.define(code), prepared, rehearse=False)

    seconds = harness.interleaved({name: variant(*cell) for name, cell in cells.items()}, rounds)
    print(", ".join(f"{name} {statistics.median(s):.3f} s" for name, s in seconds.items()))
    return seconds


def show(measure: str, goal: str, met: bool) -> None:
    print(f"  {measure}  [goal {goal}: {harness.verdict(met)}]", flush=True)


def starting(notebook: Notebook, rounds: int) -> None:
    spare = "%config CudaCheck.spare = "
    cells = {
        "%%script": (f"{spare}False", SCRIPT),
        "cold": (f"{spare}False", TRIVIAL),
        "warm": (f"{spare}True", TRIVIAL),
    }
    seconds = timed(notebook, cells, rounds)
    warm = harness.ratio(seconds["%%script"], seconds["warm"])
    cold = harness.ratio(seconds["cold"], seconds["%%script"])
    show(f"a warm check is {warm:.1f}x as fast as %%script", "20x", warm >= 20)
    show(f"a cold check takes {cold:.2f}x as long as %%script", "1.1x", cold <= 1.1)


def moving(notebook: Notebook, rounds: int, mebibytes: int) -> None:
    notebook.define("%config CudaCheck.spare = True")
    make = f"tensors = [torch.ones({mebibytes} << 12) for _ in range(64)]"
    notebook.define(make)
    cells = {
        "clone": ("copies = None", "copies = [tensor.clone() for tensor in tensors]"),
        "move": ("copies = None", "%%cudacheck\nlen(tensors)"),
        "unreached": ("copies = None", TRIVIAL),
        "absent": ("copies = tensors = None", TRIVIAL),
    }
    ensure = f"\nif tensors is None: {make}"
    cells |= {name: (cells[name][0] + ensure, cells[name][1]) for name in list(cells)[:3]}
    seconds = timed(notebook, cells, rounds)
    notebook.define(cells["move"][0])
    with harness.extra_memory(kernel(notebook)) as peak:
        notebook.define(cells["move"][1])
    move = harness.ratio(seconds["move"], seconds["clone"])
    unreached = harness.ratio(seconds["unreached"], seconds["absent"])
    show(f"a check that moves {mebibytes} MiB takes {move:.2f}x clone()", "2x", move <= 2)
    show(f"and {peak[0]:.0f} MiB more in the notebook", "64 MiB", peak[0] <= 64)
    show(f"one that can't reach them takes {unreached:.2f}x", "1.2x", unreached <= 1.2)


def leaking(notebook: Notebook, checks: int) -> None:
    def usage() -> tuple[int, int, int, int]:
        settle(notebook)
        process = kernel(notebook)
        folders = list(Path(notebook.value("__import__('tempfile').gettempdir()")).glob("nbcuda-*"))
        return process.num_fds(), process.num_threads(), len(process.children(True)), len(folders)

    notebook.define(TRIVIAL)
    before, memory = usage(), kernel(notebook).memory_info().rss
    for _ in range(checks):
        notebook.define(TRIVIAL)
    after, growth = usage(), (kernel(notebook).memory_info().rss - memory) / 2**20
    print(f"descriptors, threads, processes and folders: {before}, then {after}")
    show(f"{checks} checks add {growth:.1f} MiB", "no leak", after == before and growth < 8)


def main() -> None:
    quick = harness.parser(__doc__).parse_args().quick
    with tempfile.TemporaryDirectory() as temporary:
        # Without the threshold, clone() reuses the pages that it has just freed.
        environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "131072", "TMPDIR": temporary}
        with Notebook(env=environment) as notebook:
            notebook.define("import torch")
            starting(notebook, 1 if quick else 7)
            moving(notebook, *((1, 16) if quick else (5, 1024)))
            leaking(notebook, 1 if quick else 50)


if __name__ == "__main__":
    main()
