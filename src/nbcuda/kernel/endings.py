"""Reports for a worker that could not write its own."""

from __future__ import annotations

import linecache
import re
from pathlib import Path

from nbcuda import state
from nbcuda.kernel.frontend import FrontEnd
from nbcuda.process import Child, describe_exit, stacks
from nbcuda.report import Failure, Frame, Report

_LAST_LINES = 5
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_MACHINERY = re.compile(r"[\\/](IPython|nbcuda[\\/](checking|rules|scan|worker))[\\/]")


def crashed(returncode: int | None, output: str, frames: tuple[Frame, ...] = ()) -> Report:
    """The report of a worker that died, or that stopped answering if there is no `returncode`."""
    ending = "stopped answering" if returncode is None else describe_exit(returncode)
    lines = [line for line in _COLOUR.sub("", output).splitlines() if line.strip()]
    message = [f"the disposable kernel {ending}"]
    message += [f"last output: {line[-300:]}" for line in lines[-_LAST_LINES:]]
    failure = Failure(type="Crash", message="\n".join(message), frames=frames)
    return Report(status="crashed", error=failure)


def timed_out(seconds: float, frames: tuple[Frame, ...]) -> Report:
    message = f"the cell was stopped at its timeout of {seconds:g} s"
    return Report(status="timeout", error=Failure(type="Timeout", message=message, frames=frames))


def interrupted(frames: tuple[Frame, ...] = ()) -> Report:
    failure = Failure(type="KeyboardInterrupt", message="the check was interrupted", frames=frames)
    return Report(status="interrupted", error=failure)


def last_frames(child: Child, front_end: FrontEnd, cell: str) -> tuple[Frame, ...]:
    """The user's stack as the worker last dumped it, from the first notebook line inwards."""
    counts = state.cell_counts(front_end.shell)
    lines = dict(enumerate(cell.splitlines(), start=2))

    def describe(call: stacks.Call) -> Frame:
        folder = Path(call.file).parent
        if folder.parent == child.directory and folder.name.isdigit():  # a replayed cell
            count = int(folder.name)
            return _frame(call, count, front_end.source_line(count, call.line))
        if folder == child.directory:
            return _frame(call, front_end.execution_count, lines.get(call.line, ""))
        return _frame(call, counts.get(call.file), linecache.getline(call.file, call.line))

    for calls in stacks.read(child):
        frames = [describe(call) for call in calls if not _MACHINERY.search(call.file)]
        for index, frame in enumerate(frames):
            if frame.notebook:
                return tuple(frames[index:])
    return ()


def _frame(call: stacks.Call, count: int | None, source: str) -> Frame:
    label = None if count is None else f"Cell In[{count}]"
    return Frame(
        file=label or call.file,
        line=call.line,
        function=call.function,
        source=source.strip(),
        notebook=label is not None,
        library=label is None and call.is_installed,
    )
