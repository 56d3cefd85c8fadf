"""What the GPU can still do: whether the notebook's context lives, and whether a copy fits."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from nbcuda.report.wording import byte_size
from nbcuda.state.errors import summarize

_ELSEWHERE = "add `--device cpu` to check on the CPU"
_IN_PLACE = "use `with nbcuda.guard():` to check in the notebook itself, without copies"
_RESTART = "restart the kernel, which frees the memory that its dead CUDA context still holds"
_FREE = "free memory with `del` and `torch.cuda.empty_cache()`"


def context_is_dead() -> bool:
    """Whether an error has ended CUDA for this process. Never starts CUDA, on any device."""
    torch = sys.modules.get("torch")
    cuda = getattr(torch, "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return False
    # An error that leaves the context usable is reported once only.
    return any(_fails(cuda, device) and _fails(cuda, device) for device in _started(torch))


def _started(torch: Any) -> list[tuple[int, ...]]:
    """The arguments that select each device with a context. Waiting for another would make one."""
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    if has_context is None or not (count := torch.cuda.device_count()):
        return [()]
    return [(index,) for index in range(count) if has_context(index)]


def _fails(cuda: Any, device: tuple[int, ...]) -> bool:
    try:
        cuda.synchronize(*device)
    except RuntimeError as error:
        return not any(word in str(error) for word in ("captur", "out of memory", "forked"))
    return False


def memory_problem(gpu_bytes: Mapping[str, int], *, context_dead: bool) -> str | None:
    """Why this process cannot hold so many bytes on each device, if it cannot."""
    devices = {name: size for name, size in gpu_bytes.items() if name.startswith("cuda")}
    if not devices:
        return None
    import torch

    ways = [_ELSEWHERE, _RESTART] if context_dead else [_ELSEWHERE, _IN_PLACE]
    for device, needed in devices.items():
        try:
            free, total = torch.cuda.mem_get_info(device)
        except (RuntimeError, AssertionError) as error:
            return f"{_refusal(device, needed, error)}; {', or '.join(ways)}"
        if needed > free:
            subject = "rebuilding" if context_dead else "copying"
            return (
                f"{subject} the cell's variables needs {byte_size(needed)} on {device}, but only "
                f"{byte_size(free)} of its {byte_size(total)} is free; "
                + ", or ".join(ways if context_dead else [*ways, _FREE])
            )
    return None


def _refusal(device: str, needed: int, error: Exception) -> str:
    if "busy or unavailable" in str(error) or "exclusive" in str(error):
        return f"{device} admits no second process, as happens in exclusive mode"
    if "out of memory" in str(error):
        return (
            f"the cell's variables need {byte_size(needed)} on {device}, which has too little free "
            "memory even to start CUDA in a second process"
        )
    return f"the checking kernel cannot use {device} ({summarize(error)})"
