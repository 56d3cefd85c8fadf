"""The report's wording, from real faults."""

import contextlib
import linecache

import pytest
import torch

import nbcuda
from nbcuda import diagnosis
from nbcuda.report import Failure, Report

CELLS = {
    "embedding": """\
embed, token_ids = torch.nn.Embedding(1000, 8), torch.arange(64).view(4, 16)
token_ids[2, 13:] = 1000
vectors = embed(token_ids)
""",
    "sampling": """\
scores = torch.zeros(4, 50)
scores[1] = -torch.inf
probs = scores.softmax(dim=-1)
token = torch.multinomial(probs, 1)
""",
    "row-sums": "token = torch.multinomial(torch.tensor([[1.0, 0], [0, 0]]), 1)\n",
    "clean": "torch.zeros(3)[torch.tensor([-1])]\n",
    "error": "total = 1 / 0\n",
}


def run_cell(source):
    """The report of the source, run as if it were a notebook's seventh cell."""
    name = f"<ipython-input-7-{abs(hash(source))}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    with contextlib.suppress(Exception), nbcuda.guard():
        exec(compile(source, name, "exec"), {"torch": torch})
    return nbcuda.last_report()


@pytest.mark.parametrize("name", CELLS)
def test_wording(name, golden):
    golden(f"{name}.txt", run_cell(CELLS[name]).to_text())


def test_a_fired_assert(golden):
    report = run_cell('raise RuntimeError("CUDA error: device-side assert triggered\\nAdvice.")\n')
    printed = "Indexing.cu:1500: indexSelectSmallIndex: block: [0,0,0], thread: [1,0,0] Assertion `srcIndex < srcSelectDimSize` failed."  # noqa: E501
    golden("device-error.txt", diagnosis.with_stderr(report, [printed] * 96).to_text())


def test_control_characters_never_reach_the_terminal():
    report = Report(
        status="error", error=Failure(type="E", message="\x1b[2J\x9b"), warnings=("a\rb\x07",)
    )
    assert all(line.isprintable() for line in report.to_text().split("\n"))
