"""A checked cell shows what the same cell would show in the notebook."""


def test_prints_displays_and_the_result_arrive_in_order(notebook):
    notebook.define("'earlier'")
    cell = notebook.check(
        "import os, subprocess, sys\n"
        "from IPython.display import HTML, clear_output\n"
        "print('one')\n"
        "handle = display(HTML('<b>two</b>'), display_id=True)\n"
        "print('three', file=sys.stderr)\n"
        "handle.update('four')\n"
        "clear_output(wait=True)\n"
        "!echo from a shell\n"
        "os.write(2, b'from C, with no newline')\n"
        "subprocess.run(['echo', 'from a child'], stdout=sys.stdout)\n"
        "6 * 7"
    )
    kinds = [message["msg_type"] for message in cell.messages[1:6]]
    assert kinds == ["stream", "display_data", "stream", "update_display_data", "clear_output"]
    first, (update,) = cell.contents("display_data")[0], cell.contents("update_display_data")
    assert first["data"]["text/html"] == "<b>two</b>"
    assert first["transient"]["display_id"] == update["transient"]["display_id"]
    assert cell.stdout.replace("\r", "") == "one\nfrom a shell\nfrom a child\n"
    assert cell.stderr == "three\nfrom C, with no newline"
    assert cell.result == "42"
    assert cell.contents("execute_result")[0]["execution_count"] == cell.count
    assert notebook.value(f"_, {cell.count} in Out") == ("earlier", False)


def test_plots_and_progress_bars(notebook):
    notebook.define("%config InlineBackend.figure_formats = ['svg']")
    cell = notebook.check(
        "import matplotlib.pyplot as plt\n"
        "from tqdm.auto import tqdm\n"
        "for _ in tqdm(range(3)): pass\n"
        "plt.plot([1, 2]);"
    )
    assert cell.ok
    assert cell.result is None
    assert any("image/svg+xml" in data for data in cell.displays)
    view = cell.displays[0]["application/vnd.jupyter.widget-view+json"]
    assert view["model_id"] in {content["comm_id"] for content in cell.contents("comm_open")}
    assert any("100%" in str(content) for content in cell.contents("comm_msg"))


def test_await_input_and_the_pager(notebook):
    cell = notebook.check(
        "import asyncio\nawait asyncio.sleep(0)\nlen?\nprint('hello', input('name? '))",
        answers=["Ada"],
    )
    assert cell.contents("input_request")[0]["prompt"] == "name? "
    assert cell.stdout == "hello Ada\n"
    assert "Return the number of items" in cell.reply["payload"][0]["data"]["text/plain"]


def test_input_fails_where_the_front_end_has_none(notebook):
    assert notebook.check("input()").report.error.type == "StdinNotImplementedError"


def test_a_traceback_has_the_editors_line_numbers(notebook):
    earlier = notebook.define("def divide(n):\n    return 1 / n")
    cell = notebook.check("\n\nzero = 0\ndivide(zero)")
    assert cell.report.status == "error"
    assert [(frame.file, frame.line, frame.source) for frame in cell.report.error.frames] == [
        (f"Cell In[{cell.count}]", 5, "divide(zero)"),
        (f"Cell In[{earlier.count}]", 2, "return 1 / n"),
    ]
    traceback, last_word = cell.tracebacks
    assert "----> 5 divide(zero)" in traceback
    assert "----> 2     return 1 / n" in traceback
    assert "worker" not in traceback
    assert last_word == "CheckFailed: ZeroDivisionError: division by zero"


def test_lines_are_numbered_through_other_cell_magics(notebook):
    cell = notebook.check("%%capture\n\n%%time\n\nimport torch\ntorch.zeros(3)[torch.tensor([3])]")
    frame = [frame for frame in cell.report.findings[0].frames if frame.notebook][-1]
    assert (frame.file, frame.line) == (f"Cell In[{cell.count}]", 7)
    assert frame.source == "torch.zeros(3)[torch.tensor([3])]"


def test_a_magic_from_an_extension_works(notebook):
    (notebook.folder / "shouting.py").write_text(
        "def shout(line): print(line.upper())\n"
        "def load_ipython_extension(shell): shell.register_magic_function(shout)\n"
    )
    notebook.define("%load_ext shouting")
    assert notebook.check("%shout hello").stdout == "HELLO\n"


def test_a_flood_of_output_is_capped_with_one_notice(notebook):
    cell = notebook.check(
        "import os\nfor _ in range(50): print('x' * 10**6); os.write(1, b'y' * 10**6)"
    )
    assert cell.ok
    assert len(cell.stdout) == 2_000_000
    assert cell.stderr.count("output is capped at 2 MB") == 1


def test_data_loader_workers_run_and_print(notebook):
    notebook.define(
        "import torch\n"
        "class Squares(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 4\n"
        "    def __getitem__(self, i): print(f'item {i}'); return i * i"
    )
    cell = notebook.check(
        "loader = torch.utils.data.DataLoader(Squares(), num_workers=1, persistent_workers=True)\n"
        "[int(batch) for batch in loader]"
    )
    assert cell.result == "[0, 1, 4, 9]"
    assert cell.stdout == "item 0\nitem 1\nitem 2\nitem 3\n"
    assert cell.ok
