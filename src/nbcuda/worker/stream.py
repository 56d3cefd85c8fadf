"""The worker's `sys.stdout` and `sys.stderr`."""

from __future__ import annotations

import os
from typing import Any

from ipykernel.iostream import OutStream

from nbcuda.process.journal import Journal


class Stream(OutStream):
    """Keeps a journal, because ipykernel holds text back for a moment and a crash would lose it."""

    journal: Journal | None = None
    muted = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._owner = os.getpid()

    def fileno(self) -> int:
        return 1 if self.name == "stdout" else 2

    def write(self, string: str) -> int:
        if not isinstance(string, str):
            raise TypeError(f"write() argument must be str, not {type(string).__name__}")
        if self.muted:
            return len(string)
        if os.getpid() != self._owner:
            # A fork, such as a DataLoader's worker, can reach the notebook directly.
            with open(self.fileno(), "wb", closefd=False) as pipe:
                pipe.write(string.encode("utf-8", "replace"))
            return len(string)
        if self.journal:
            self.journal.write(string)
        super().write(string)
        return len(string)

    def flush(self) -> None:
        if os.getpid() == self._owner:
            super().flush()
