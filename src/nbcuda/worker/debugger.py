"""IPython's debugger, opened on the frames of a cell that has failed."""

from __future__ import annotations

import bdb
import contextlib
import re
import sys
from collections.abc import Collection, Iterator
from types import FrameType, TracebackType
from typing import Any

from IPython.core.debugger import Pdb

from nbcuda.diagnosis import exceptions


class PostMortem:
    """A traceback without nbcuda's or IPython's frames, and the frame to start in."""

    def __init__(self, entries: list[TracebackType], start: FrameType) -> None:
        self._start = start
        self._traceback: TracebackType | None = None
        for entry in reversed(entries):
            self._traceback = TracebackType(
                self._traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno
            )

    @classmethod
    def of(cls, error: BaseException | None) -> PostMortem | None:
        """None if no code of the user's was running, as with a syntax error."""
        from nbcuda.checking import Violation, frames

        violations = [each for each in exceptions.chain(error) if isinstance(each, Violation)]
        for each in filter(None, [*violations, error]):
            entries = [
                entry
                for entry in _entries(each.__traceback__)
                if frames.package_of(entry.tb_frame) not in ("nbcuda", "IPython", "ipykernel")
            ]
            stack = [entry.tb_frame for entry in entries]
            in_cells = [frame for frame in stack if frames.cell_label(frame.f_code.co_filename)]
            if own := in_cells or [frame for frame in stack if frames.is_own(frame)]:
                return cls(entries, own[-1])
        return None

    def interact(self, variables: Collection[str]) -> None:
        """`variables` are the notebook's, whether or not they were copied."""
        from nbcuda.checking import Guard

        debugger = _Debugger(self._start, variables)
        debugger.reset()
        # Trying the bad call again would otherwise fire the assert, and lose every tensor.
        guard = Guard()
        guard.start()
        sys.displayhook = sys.__displayhook__
        with contextlib.suppress(bdb.BdbQuit, SystemExit):
            debugger.interaction(None, self._traceback)
        guard.stop()


class _Debugger(Pdb):
    """Starts in a given frame. The library's frames below it are a `down` away."""

    def __init__(self, start: FrameType, variables: Collection[str]) -> None:
        super().__init__()
        self._start = start
        self._variables = variables

    def error(self, msg: str) -> None:
        missing = re.match(r"NameError: name '(\w+)' is not defined", msg)
        if missing and (name := missing[1]) in self._variables:
            msg = f"{missing[0]} here: the notebook's `{name}` was not copied; add `-i {name}`"
        super().error(msg)

    def get_stack(self, *args: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(*args)
        return stack, next((i for i, (frame, _) in enumerate(stack) if frame is self._start), index)


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next
