"""Running code that was written for a GPU on the CPU."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_host_storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_host_memory(storage: Any) -> None:
    """Remember a storage that would be in host memory even if there were a GPU."""
    _host_storages[id(storage)] = storage


def is_host_memory(storage: Any) -> bool:
    return id(storage) in _host_storages or not storage.resizable()  # The latter is NumPy's.


@contextmanager
def redirect_to_cpu() -> Iterator[None]:
    """Send whatever asks for a CUDA device to the CPU, in this thread and those it starts."""
    from nbcuda.state.cpu.mode import Redirection
    from nbcuda.state.cpu.substitutes import substituted

    Redirection.default_was_gpu = False
    with substituted(), Redirection():
        yield
