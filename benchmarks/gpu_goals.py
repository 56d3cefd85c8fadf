"""The speed goals on a GPU. With --device cpu the same code runs, and its figures mean nothing."""

import os
import statistics
import subprocess
import sys

import harness
import torch
import workloads

import nbcuda
from nbcuda import scan
from nbcuda.scan import torch_backend

BOUNDS = scan.Bounds(0, 999)


def bandwidth(device: torch.device, quick: bool) -> None:
    index = torch.randint(1000, (100_000 if quick else 100_000_000,), device=device)
    spare = torch.empty_like(index)
    variants = {
        "copy": harness.Variant(lambda: spare.copy_(index)),
        "scan": harness.Variant(lambda: scan.extent(index, BOUNDS)),
    }
    seconds = harness.interleaved(variants, 1 if quick else 15, 10)
    share = harness.ratio(seconds["copy"], seconds["scan"]) / 2  # a copy also writes what it reads
    speed = index.nbytes / statistics.median(seconds["scan"]) / 1e9
    print(
        f"scan of {len(index):,} int64 ({scan.backend(device)}): {speed:.0f} GB/s,",
        f"{share:.0%} of copy bandwidth [at least 70%: {harness.verdict(share >= 0.7)}]",
    )


def small_check(device: torch.device, quick: bool) -> None:
    index = torch.randint(1000, (8, 64), device=device)
    variants = {
        "default": harness.Variant(lambda: scan.extent(index, BOUNDS)),
        "torch": harness.Variant(lambda: torch_backend.extent(index, BOUNDS)),
    }
    seconds = harness.interleaved(variants, *((1, 1) if quick else (25, 500)))
    cost = harness.ratio(seconds["default"], seconds["torch"])
    micros = statistics.median(seconds["default"]) * 1e6
    print(
        f"small check ({scan.backend(device)}): {micros:.0f} us,",
        f"{cost:.2f}x the torch back end [at most 1x: {harness.verdict(cost <= 1)}]",
    )


def guarded_step(device: torch.device, quick: bool) -> None:
    step = workloads.training_step(device)
    variants = {"blocking": harness.Variant(step), "guard": harness.Variant(step, nbcuda.guard)}
    seconds = harness.interleaved(variants, *((1, 1) if quick else (25, 20)))
    cost = harness.ratio(seconds["guard"], seconds["blocking"])
    print(
        f"guarded training step: {cost:.2f}x blocking launches alone",
        f"[at most 1.15x: {harness.verdict(cost <= 1.15)}]",
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--step-only", action="store_true", help="only the training step")
    arguments = parser.parse_args()
    device, quick = arguments.device, arguments.quick
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if arguments.step_only:
        guarded_step(device, quick)
        return
    print(harness.describe(device))
    bandwidth(device, quick)
    small_check(device, quick)
    if reason := scan.fallback_reason(device):
        print(reason)
    sys.stdout.flush()
    # CUDA reads this variable once, as it starts.
    blocking = {**os.environ, "CUDA_LAUNCH_BLOCKING": "1"}
    subprocess.run([sys.executable, *sys.argv, "--step-only"], env=blocking, check=True)


if __name__ == "__main__":
    main()
