"""Whatever ends a checked cell ends the worker only, and the report says what and where."""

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


@pytest.mark.gpu
def test_a_real_assert_leaves_the_notebooks_context_alive(notebook):
    notebook.define("import torch; ones = torch.ones(3, device='cuda')")
    cell = notebook.check("torch._assert_async(ones[0] == 0)")
    assert cell.report.status == "device_error"
    assert cell.report.device_asserts
    assert line_of(cell) == (2, "torch._assert_async(ones[0] == 0)")
    assert notebook.value("ones.sum().item()") == 3


def test_a_timeout_stops_a_loop_in_c(notebook):
    cell = notebook.check("print('starting')\nsum(range(10**15))", "--timeout 1")
    assert cell.report.status == "timeout"
    assert line_of(cell) == (3, "sum(range(10**15))")
    assert cell.stdout == "starting\n"


@pytest.mark.parametrize("wait", ["time.sleep(100)", "await asyncio.sleep(100)"])
def test_an_interrupt_stops_the_cell(notebook, wait):
    cell = notebook.check(
        f"import asyncio, time\nprint('waiting'); {wait}", interrupt_on="waiting", timeout=90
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


def test_an_input_that_cannot_be_rebuilt_is_named(notebook):
    notebook.define(
        "class Fragile:\n    def __reduce__(self): return int, ('not a number',)\n"
        "fragile = Fragile()"
    )
    cell = notebook.check("fragile + 1")
    assert cell.report.status == "error"
    assert "fragile" in cell.report.error.message
