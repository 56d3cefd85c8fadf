"""DistributedDataParallel over gloo, on loopback."""

import os
import subprocess
import sys

import pytest
from support.command import nbcuda, script

from nbcuda import Report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")

TRAIN = """
    import sys, torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(10, 2))
    try:
        for step in range(5):
            bad = step == 3 and str(dist.get_rank()) in sys.argv[1]
            model(torch.tensor([1, 10 if bad else 2])).sum().backward()
    finally:
        if "stuck" in sys.argv[1]:
            dist.recv(torch.zeros(1), src=1 - dist.get_rank())
"""


def torchrun(folder, failing):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ours = ["-m", "nbcuda", "run", "--report-dir", folder / "out", script(folder, TRAIN), failing]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*launcher, *loopback, *ours], capture_output=True, text=True, timeout=200, env=environment
    )
    reports = [Report.load(path) for path in sorted((folder / "out").iterdir())]
    assert [report.environment.rank for report in reports] == [0, 1], result.stderr
    return result, reports


def test_a_failing_rank_ends_the_job_even_if_its_clean_up_hangs(tmp_path):
    (tmp_path / "out").mkdir()
    Report(status="ok").save(tmp_path / "out" / "rank-2.json")  # of an earlier, larger job
    result, reports = torchrun(tmp_path, "1 stuck")
    assert result.returncode != 0
    assert "[rank1]: error[index-out-of-range]" in result.stderr
    assert (reports[1].status, reports[0].findings) == ("violation", ())
    assert "rank 1 failed first" in nbcuda("show", tmp_path / "out").stdout


def test_identical_findings_are_folded(tmp_path):
    torchrun(tmp_path, "0,1")
    shown = nbcuda("show", tmp_path / "out").stdout
    assert shown.count("error[") == 1
    assert "ranks 0, 1: index 10 is out of range" in shown
