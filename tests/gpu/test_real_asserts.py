"""The table against the hardware. The CPU halves keep these tests' own code working."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.behaviour import ASSERTS, by_id
from support.guarded import finding_of, offenders

import nbcuda
from nbcuda import diagnosis

ON_CPU = [each for each in ASSERTS if each.id == "embedding"]


def why_no_assert(example):
    if example.id == "normal_std" and torch.__version__ < "2.14":
        return "a host error before torch 2.14"
    if example.id == "grouped_mm_offsets" and torch.cuda.get_device_capability()[0] not in (9, 10):
        return "this GPU takes the fallback kernel"
    return None


@pytest.mark.parametrize(
    ("device", "example"),
    [
        *(pytest.param("cpu", each, id=f"cpu-{by_id(each)}") for each in ON_CPU),
        *(pytest.param("cuda", each, id=by_id(each), marks=pytest.mark.gpu) for each in ASSERTS),
    ],
)
def test_fails_unguarded_and_is_stopped_when_guarded(device, example):
    assert finding_of(example.run, example.prepare(device), device).count
    assert torch.ones(2, device=device).sum() == 2
    if device == "cuda" and (reason := why_no_assert(example)):
        pytest.skip(reason)

    paths = [str(Path(__file__).parents[1]), *sys.path]
    result = subprocess.run(
        [sys.executable, "-m", "support.unguarded", device, example.id],
        env={**os.environ, "CUDA_LAUNCH_BLOCKING": "1", "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.count("raised ") or result.returncode, result.stdout
    report = diagnosis.with_stderr(nbcuda.Report(status="error"), result.stderr.splitlines())
    fired = diagnosis.is_device_error(result.stdout) or report.status == "device_error"
    assert fired == (device == "cuda"), result.stdout + result.stderr
    assert all(entry.ops for entry in report.device_asserts)


def test_values_are_read_on_the_stream_that_made_them(device):
    module = torch.get_device_module(device)
    table, index = torch.zeros(4, device=device), torch.zeros(1000, dtype=torch.long, device=device)
    busy = torch.ones((4096, 4096) if device == "cuda" else (2, 2), device=device)
    module.synchronize()
    with module.stream(module.Stream()):
        for _ in range(20):
            busy = busy @ busy
        index[7:8].fill_(4)  # queued behind the products
        assert offenders(finding_of(table.index_select, 0, index)) == [([7], "4")]


def test_the_last_device_is_checked_while_another_is_current(device):
    module = torch.get_device_module(device)
    if device == "cuda" and module.device_count() < 2:
        pytest.skip("needs two GPUs")
    table = torch.zeros(4, device=f"{device}:{module.device_count() - 1}")
    current = module.current_device()
    finding = finding_of(table.index_select, 0, torch.arange(1000, device=table.device))
    assert (finding.device, finding.count) == (str(table.device), 996)
    assert module.current_device() == current
    assert nbcuda.last_report().warnings == ()


@pytest.mark.gpu
def test_triton_is_the_default():
    pytest.importorskip("triton")
    with nbcuda.guard():
        torch.zeros(4, device="cuda")[torch.tensor([1], device="cuda")]
    assert nbcuda.last_report().environment.scan_backend == "triton"


@pytest.mark.gpu
def test_graph_capture_is_not_disturbed():
    table, index = torch.arange(4.0, device="cuda"), torch.tensor([3], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with nbcuda.guard(), torch.cuda.graph(graph):
        picked = table[index]
    graph.replay()
    assert picked.item() == 3
    assert "CUDA graph" in nbcuda.last_report().warnings[0]
