"""A copy on disk of text that a child buffers, for the supervisor to read after a crash."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


class Journal:
    """The first `limit` characters of one stream. Each write reaches the system at once."""

    def __init__(self, directory: Path, name: str, limit: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
        self._descriptor = os.open(directory / name, flags, 0o600)
        self._room = limit

    def write(self, text: str) -> None:
        if self._room > 0:
            # A full disk should not make `print` fail.
            with contextlib.suppress(OSError):
                os.write(self._descriptor, text[: self._room].encode("utf-8", "replace"))
            self._room -= len(text)


def read(directory: Path, name: str) -> str:
    try:
        return (directory / name).read_bytes().decode("utf-8", "replace")
    except OSError:
        return ""
