"""The path that most people take. `make test-colab` runs it on Colab's older packages too."""

from nbcuda.report import MIME_TYPE


def test_from_a_finding_to_a_clean_run(notebook, device):
    defined = notebook.define(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def __init__(self, rows):\n"
        "        super().__init__(); self.embed = torch.nn.Embedding(rows, 2)\n"
        "    def forward(self, ids):\n"
        "        return self.embed(ids)\n"
        f"model, ids = Model(10).to({device!r}), torch.tensor([[1, 10]], device={device!r})"
    )
    cell = notebook.check("print('before')\nmodel(ids)")
    (finding,) = cell.report.findings
    assert [(frame.file, frame.line) for frame in finding.frames if frame.notebook] == [
        (f"Cell In[{cell.count}]", 3),
        (f"Cell In[{defined.count}]", 6),
    ]
    assert (finding.module, cell.stdout, cell.stderr) == ("model.embed", "before\n", "")
    summary, widget = cell.displays
    assert "text/html" in summary
    assert {MIME_TYPE, "application/vnd.jupyter.widget-view+json"} <= set(widget)
    assert notebook.value("len(__import__('nbcuda').last_report().to_frame())") == 1
    assert notebook.value("'plotly' in __import__('nbcuda').last_report().to_html()")

    cell = notebook.check("vectors = Model(11).to(ids.device)(ids).detach()\n6 * 7", "-o vectors")
    assert (cell.ok, cell.result) == (True, "42")
    assert notebook.value("tuple(vectors.shape)") == (1, 2, 2)


def test_await_input_and_the_debugger(notebook):
    cell = notebook.check(
        "import asyncio, torch\nawait asyncio.sleep(0)\n"
        "rows = torch.tensor([int(input())])\ntorch.zeros(3)[rows]",
        "--debug",
        answers=["7", "rows * 6", "quit"],
    )
    assert cell.report.findings[0].frames[0].line == 5
    assert "----> 5" in cell.plain_stdout
    assert "tensor([42])" in cell.stdout


def test_a_replay_on_the_cpu(notebook):
    notebook.define("import asyncio, torch\nawait asyncio.sleep(0)\ntable = torch.zeros(3)")
    notebook.define("table += 2")
    cell = notebook.check("table.cuda().tolist()", "--replay --device cpu")
    assert (cell.result, cell.stderr) == ("[2.0, 2.0, 2.0]", "")
    assert "table += 2" in cell.stdout


def test_a_crash_and_an_interrupt_leave_the_notebook_alone(notebook):
    notebook.define("kept = 1")
    assert notebook.check("import ctypes; ctypes.string_at(0)").report.status == "crashed"
    cell = notebook.check("print('waiting', flush=True)\nwhile True: pass", interrupt_on="waiting")
    assert cell.report.status == "interrupted"
    assert notebook.value("kept") == 1


def test_a_crash_names_a_cell_that_ran_after_outputs_came_back(notebook):
    assert notebook.check("address = 0", "-o address").ok
    defined = notebook.define("import ctypes\ndef read():\n    ctypes.string_at(address)")
    frames = notebook.check("read()").report.error.frames
    assert (f"Cell In[{defined.count}]", 3) in [(frame.file, frame.line) for frame in frames]
