"""Whatever ends a checked cell ends the worker only, and the report says what and where."""

import sys

import pytest

from nbcuda.report import wording

ASSERTS = r"""import ctypes, os
for thread in range(300):
    os.write(2, (
        "/pytorch/aten/src/ATen/native/cuda/Indexing.cu:1553: indexSelectLargeIndex: "
        f"block: [4,0,0], thread: [{thread},0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
    ).encode())
os.write(2, b"a word from the driver\n")
"""

# On the CPU, Triton's interpreter runs the same kernel. Its own `device_assert` does nothing there.
TRITON_KERNEL = """import os
os.environ["TRITON_INTERPRET"] = "{interpret}"
import triton, triton.language as tl

@triton.jit(debug=True)
def below(values, limit):
    assert tl.load(values) < limit, "too large"
"""


@pytest.fixture(autouse=True)
def state_survives(notebook):
    notebook.define("kept = [1]")
    yield
    assert notebook.value("kept") == [1]


def line_of(cell):
    frame = wording.own_frame(cell.report.error.frames)
    assert frame.file == f"Cell In[{cell.count}]"
    return frame.line, frame.source


def test_a_segfault_keeps_its_line_and_the_last_print(notebook):
    cell = notebook.check(
        "import ctypes\nkept.append(2)\nprint('sent', flush=True)\nprint('last words')\n"
        "ctypes.string_at(0)",
        "-o kept",
    )
    assert cell.report.status == "crashed"
    assert "SIGSEGV" in cell.report.error.message
    assert "last output: last words" in cell.report.error.message
    assert cell.stdout == "sent\nlast words\n"
    assert line_of(cell) == (6, "ctypes.string_at(0)")
    assert not cell.ok


def test_a_hard_exit_gives_its_code(notebook):
    cell = notebook.check("import os; os._exit(3)", "--no-raise-error")
    assert wording.headline(cell.report) == "the disposable kernel exited with code 3"
    assert cell.ok


def test_a_kill_is_reported_and_the_next_check_works(notebook):
    cell = notebook.check("import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    assert cell.report.status == "crashed"
    assert "SIGKILL" in cell.report.error.message
    assert notebook.check("kept").result == "[1]"


def test_exit_ends_the_cell_and_not_the_notebook(notebook):
    cell = notebook.check("exit()\nprint('unreachable')")
    assert (cell.report.status, cell.report.error.type) == ("error", "SystemExit")
    assert (cell.stdout, cell.stderr) == ("", "")


@pytest.mark.parametrize(
    "ending", ["raise RuntimeError('CUDA error: device-side assert triggered')", "os.abort()"]
)
def test_a_fired_assert_is_folded_into_one_entry(notebook, ending):
    cell = notebook.check(ASSERTS + ending)
    assert cell.report.status == "device_error"
    (entry,) = cell.report.device_asserts
    assert (entry.condition, entry.lines) == ("srcIndex < srcSelectDimSize", 300)
    assert line_of(cell) == (9, ending)
    assert cell.stderr == "a word from the driver\n"


def test_a_custom_kernels_assert_leaves_the_notebook_usable(notebook, device):
    pytest.importorskip("triton")
    (notebook.folder / f"kernels_{device}.py").write_text(
        TRITON_KERNEL.format(interpret=int(device == "cpu"))
    )
    notebook.define(f"import torch; ones = torch.ones(4, device={device!r})")
    cell = notebook.check(f"from kernels_{device} import below\nbelow[(1,)](ones, 0.5)")
    assert cell.report.status == {"cpu": "error", "cuda": "device_error"}[device]
    assert "too large" in cell.report.to_text()
    assert cell.report.error.frames[0].line == 3
    assert notebook.value("(ones + 1).sum().item()") == 8


def test_a_timeout_stops_a_loop_in_c(notebook):
    cell = notebook.check("print('starting')\nsum(range(10**15))", "--timeout 1")
    assert cell.report.status == "timeout"
    assert line_of(cell) == (3, "sum(range(10**15))")
    assert cell.stdout == "starting\n"


@pytest.mark.parametrize(
    "wait", ["time.sleep(100)", "await asyncio.sleep(100)", "sum(range(10**15))"]
)
def test_an_interrupt_stops_the_cell(notebook, wait):
    cell = notebook.check(
        f"import asyncio, os, time\nos.write(1, b'waiting'); {wait}",
        interrupt_on="waiting",
        timeout=90,
    )
    assert cell.report.status == "interrupted"
    assert line_of(cell)[0] == 3
    assert cell.tracebacks == ["CheckFailed: the check was interrupted"]


def test_a_violation_after_an_await_is_reported(notebook):
    cell = notebook.check(
        "import asyncio, torch\nawait asyncio.sleep(0)\ntorch.zeros(3)[torch.tensor([3])]"
    )
    assert cell.report.findings[0].frames[0].line == 4
    assert cell.stderr == ""


def test_a_violation_in_a_thread_is_the_cells(notebook):
    cell = notebook.check(
        "import threading, torch\n"
        "for work in (lambda: 1 / 0, lambda: torch.zeros(3)[torch.tensor([3])]):\n"
        "    thread = threading.Thread(target=work); thread.start(); thread.join()"
    )
    assert cell.report.status == "violation"
    assert "ZeroDivisionError" in cell.stderr
    assert "Violation" not in cell.stderr
    assert any("a thread ended with ZeroDivisionError" in text for text in cell.report.warnings)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
def test_tensors_move_without_shared_memory(notebook):
    notebook.define("import torch; large = torch.ones(80 << 20, dtype=torch.uint8)")
    cell = notebook.check(
        "import os, psutil\n"
        "both = psutil.Process(), psutil.Process(os.getppid())\n"
        "files = [f.path for p in both for f in [*p.open_files(), *p.memory_maps()]]\n"
        "int(large[-1]), [path for path in files if path.startswith('/dev/shm')]"
    )
    notebook.define("del large")
    assert cell.result == "(1, [])"


def test_an_input_that_cannot_be_rebuilt_is_named(notebook):
    notebook.define(
        "class Fragile:\n    def __reduce__(self): return int, ('not a number',)\n"
        "fragile = Fragile()"
    )
    cell = notebook.check("fragile + 1")
    assert cell.report.status == "error"
    assert "fragile" in cell.report.error.message
