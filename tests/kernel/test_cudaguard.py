"""%cudaguard checks cells in the notebook's own process."""

import pytest
from support.notebook import Notebook

from nbcuda.report import MIME_TYPE


@pytest.fixture(scope="module")
def shared():
    with Notebook("--CudaCheck.spare=False") as notebook:
        notebook.define("import nbcuda, torch\ntable, bad = torch.zeros(4), torch.tensor([1, 4])")
        yield notebook


@pytest.fixture
def notebook(shared):
    shared.define("%cudaguard on")
    return shared


def test_a_finding_is_shown_and_can_be_debugged(notebook):
    notebook.define("def look_up(rows):\n    return table[rows]")
    cell = notebook.run("kept = 1\nlook_up(bad)")
    assert cell.tracebacks == ["Violation: index 4 is out of range for dimension 0 with size 4"]
    assert cell.displays[1][MIME_TYPE]["findings"][0]["frames"][-1]["function"] == "look_up"
    assert "[1, 4]" in notebook.run("%debug", answers=["p rows.tolist()", "q"]).stdout
    notebook.define("nbcuda.last_report().status")
    assert notebook.value("(kept, nbcuda.last_report().status)") == (1, "violation")


def test_other_cells_are_as_they_were(notebook):
    cell = notebook.define("table[bad[:1]]")
    assert (cell.displays, cell.stdout, cell.result) == ([], "", "tensor([0.])")
    assert notebook.value("nbcuda.last_report().calls_checked") == 1
    assert notebook.run("1 / 0").displays == notebook.run("1 +").displays == []
    assert notebook.define("").displays == []


@pytest.mark.parametrize(
    "code", ["%%capture\npass", "%%time\npass", "import asyncio\nawait asyncio.sleep(0)"]
)
def test_nested_and_awaiting_cells(notebook, code):
    notebook.run(f"{code}\ntable.gather(0, bad)")
    assert notebook.run(f"{code}\ntable[bad]").tracebacks != []
    assert notebook.value("nbcuda.last_report().findings[0].op") == "aten.index"


def test_cudacheck_still_works(notebook):
    cell = notebook.check("table.take(bad)")
    assert (cell.report.findings[0].op, len(cell.displays)) == ("aten.take", 2)


@pytest.mark.parametrize("switch", ["%cudaguard off", "%reload_ext nbcuda"])
def test_off(notebook, switch):
    notebook.define(switch)
    assert notebook.run("table[bad]").reply["ename"] == "IndexError"
    assert "takes on or off, not `maybe`" in notebook.run("%cudaguard maybe").stderr
