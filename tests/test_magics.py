import os
import subprocess
import sys

import pytest
from support.notebook import Notebook


@pytest.fixture(scope="module")
def notebook():
    with Notebook() as notebook:
        notebook.define("import torch")
        yield notebook


def test_a_violation_is_reported_and_fails_the_cell_in_one_line(notebook, device):
    notebook.define(
        f"embed = torch.nn.Embedding(10, 2).to({device!r})\n"
        f"tokens = torch.tensor([[1, 10, 3]], device={device!r})"
    )
    cell = notebook.check("tokens[0, 0] = 2\nvectors = embed(tokens)", "-o vectors")
    (finding,) = cell.report.findings
    assert (finding.dim_size, finding.offenders[0].value) == (10, "10")
    frame = finding.frames[0]
    assert (frame.file, frame.line) == (f"Cell In[{cell.count}]", 3)
    assert cell.tracebacks == [f"CheckFailed: {finding.message}"]
    assert f"cell {cell.count}, line 3" in cell.displays[0]["text/plain"]
    assert not cell.ok
    assert notebook.value("tokens.tolist(), 'vectors' in globals()") == ([[1, 10, 3]], False)


def test_a_clean_run_says_so_and_keeps_nothing(notebook):
    notebook.define("%reset -f\nimport torch\nweights = torch.zeros(3)")
    names = notebook.value("sorted(name for name in globals() if name[0] != '_')")
    cell = notebook.check("weights += 1\npicked = weights[torch.tensor([2])]")
    assert cell.ok
    (summary,) = cell.displays
    assert summary["text/plain"] == (
        "ok: 1 call checked, nothing out of range; "
        "the cell's assignments and training were not kept"
    )
    assert notebook.value("weights.tolist()") == [0, 0, 0]
    assert notebook.value("sorted(name for name in globals() if name[0] != '_')") == names


def test_names_go_in_and_come_back(notebook, device):
    notebook.define("hidden = 5\nuntouched = 'same'")
    cell = notebook.check(
        f"a = torch.full([2], globals()['hid' + 'den'], device={device!r})\nb = a[1:]\nc = d = 0",
        "-i hidden -o a, b -o c,untouched  # a comment",
    )
    assert cell.ok
    assert "`a`, `b`, `c`, `untouched` came back" in cell.report.notes[0]
    assert notebook.value("a.tolist(), b.tolist(), c, untouched") == ([5, 5], [5], 0, "same")
    assert notebook.value("a.device.type, 'd' in globals()") == (device, False)


def test_outputs_come_back_all_or_not_at_all(notebook):
    cell = notebook.check("first = 1\nif not first: second = 2", "-o first,second")
    assert cell.report.status == "error"
    assert "`second`" in cell.report.error.message
    assert notebook.value("'first' in globals()") is False


@pytest.mark.parametrize("code", ["x = 1\nx +* 2", "if 1:\n    x = 1\n  y = 2"])
def test_a_syntax_error_has_a_report(notebook, code):
    cell = notebook.check(code)
    assert cell.report.status == "error"
    assert cell.report.error.type in ("SyntaxError", "IndentationError")
    frame = cell.report.error.frames[-1]
    assert (frame.line, frame.source) == (code.count("\n") + 2, code.splitlines()[-1].strip())


@pytest.mark.parametrize(
    ("flags", "code", "culprit"),
    [
        ("--fast", "1", "`--fast`"),
        ("-i", "1", "-i"),
        ("-i nowhere", "1", "`nowhere`"),
        ("-i model.weight", "1", "`model.weight`"),
        ("-o reslut", "result = 1", "`reslut`"),
        ("--timeout soon", "1", "`soon`"),
        ("--fast", "1", "--timeout SECONDS, --no-raise-error, --replay"),
        ("--device tpu", "1", "`tpu`"),
        ("--yes", "1", "add --replay"),
        ("--timeout 0", "1", "`0`"),
        ("--timeout nan", "1", "`nan`"),
        ("", "", "empty"),
        ("--no-raise-error", " \n\n", "empty"),
        ("", "%%cudacheck\n1", "twice"),
    ],
)
def test_bad_usage_is_refused_in_one_line(notebook, flags, code, culprit):
    notebook.define("import nbcuda; nbcuda.report.remember(nbcuda.Report(status='ok'))")
    cell = notebook.check(code, flags)
    assert not cell.ok
    (line,) = cell.stderr.splitlines()
    assert culprit in line
    assert cell.tracebacks == []
    assert cell.report.status == "error"
    assert culprit in cell.report.error.message


def test_terminal_ipython(tmp_path):
    script = (
        "from IPython.terminal.interactiveshell import TerminalInteractiveShell\n"
        "shell = TerminalInteractiveShell.instance(simple_prompt=True, colors='nocolor')\n"
        "for cell in CELLS: shell.run_cell(cell, store_history=True)"
    )
    cells = [
        "%load_ext nbcuda",
        "%%cudacheck\nfrom tqdm.auto import tqdm\nsum(tqdm(range(int(input()))))",
        "%%cudacheck\nimport torch\ntorch.zeros(3)[torch.tensor([3])]",
    ]
    done = subprocess.run(
        [sys.executable, "-c", f"CELLS = {cells!r}\n{script}"],
        input="4\n",
        capture_output=True,
        text=True,
        env={**os.environ, "IPYTHONDIR": str(tmp_path)},
        check=True,
    )
    assert "Out[2]: 6" in done.stdout
    assert "4/4" in done.stderr
    assert "--> cell 3, line 3" in done.stdout
    assert "Traceback" not in done.stdout
