"""--debug opens the worker's debugger where the user's code failed."""

import re

import psutil


def prompts(cell):
    return [content["prompt"] for content in cell.contents("input_request")]


def test_a_violation_opens_in_the_innermost_notebook_frame(notebook, device):
    notebook.define(
        f"import torch\nembed = torch.nn.Embedding(10, 2).to({device!r})\n"
        "def look_up(ids):\n    shifted = ids + 7\n    return embed(shifted)"
    )
    cell = notebook.check(
        f"look_up(torch.tensor([1, 3], device={device!r}))",
        "--debug",
        answers=[
            "embed(shifted)",
            "shifted.tolist(), len(embed(ids))",
            "down",
            "p type(self).__name__ * 2",
            "where",
            "p 'pid', __import__('os').getpid()",
            "quit",
        ],
    )
    assert prompts(cell) == ["ipdb> "] * 7
    kinds = [message["msg_type"] for message in cell.messages]
    assert kinds.index("display_data") < kinds.index("stream")
    assert "index 10 is out of range" in cell.stdout
    assert "([8, 10], 2)" in cell.stdout
    assert "'EmbeddingEmbedding'" in cell.stdout
    assert "interception.py" not in cell.stdout
    assert (cell.report.status, len(cell.report.findings), cell.ok) == ("violation", 1, False)
    notebook.define("%config CudaCheck.spare = False\n%config CudaCheck.spare = True")
    assert not psutil.pid_exists(int(re.search(r"'pid', (\d+)", cell.stdout)[1]))


def test_any_exception_opens_it_and_the_timeout_stands_still(notebook):
    cell = notebook.check(
        "print('x' * 3 * 10**6)\nn = 0\n1 / n",
        "--debug --timeout 3 --no-raise-error",
        answers=["__import__('time').sleep(3)", "p n + 41001", "continue"],
    )
    assert cell.ok
    assert (cell.report.status, cell.report.error.type) == ("error", "ZeroDivisionError")
    assert "41001" in cell.stdout


def test_a_crash_in_the_debugger_keeps_the_report(notebook):
    cell = notebook.check("1 / 0", "--debug", answers=["__import__('os')._exit(4)"])
    assert "exited with code 4" in cell.stderr
    assert cell.report.error.type == "ZeroDivisionError"


def test_an_interrupt_quits_it(notebook):
    answers = ["__import__('os').write(1, b'lost' * 2); sum(range(10**15))"]
    cell = notebook.check("1 / 0", "--debug", answers=answers, interrupt_on="lostlost")
    assert cell.tracebacks[-1] == "CheckFailed: ZeroDivisionError: division by zero"


def test_the_report_says_why_it_did_not_open(notebook):
    assert "takes no input" in notebook.check("1 / 0", "--debug").report.notes[0]
    cell = notebook.check("1 +* 2", "--debug", answers=["quit"])
    assert prompts(cell) == []
    assert "no line of your code raised" in cell.report.notes[0]


def test_a_variable_that_was_not_copied_says_how_to_get_it(notebook):
    notebook.define("vocabulary = labels = {}")
    cell = notebook.check("1 / 0", "--debug", answers=["p vocabulary", "len(labels)", "typo", "q"])
    assert re.findall(r"add `-i (\w+)`", cell.stdout) == ["vocabulary", "labels"]
    assert "name 'typo' is not defined" in cell.stdout
