"""The standard error of a process that we supervise."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from nbcuda.diagnosis.logs.asserts import Folder, sightings
from nbcuda.diagnosis.logs.errors import is_device_error
from nbcuda.report import Report

_LONGEST_LINE = 1 << 16
# How long an unfinished line is held back, in case it becomes an assert's.
_HOLD_SECONDS = 0.2


class AssertSieve:
    """Lets stderr through as it arrives, but for an assert's lines, which a report will fold."""

    def __init__(self) -> None:
        self._asserts: deque[str] = deque(maxlen=200_000)
        self._others: deque[str] = deque(maxlen=200)
        self._unfinished = ""
        self._held_since = 0.0

    @property
    def lines(self) -> list[str]:
        """The asserts, and the last of the rest."""
        return [*self._asserts, *self._others]

    def sift(self, text: str = "") -> str:
        """What may be shown now. Call it with no text as time passes."""
        finished = ""
        if text:
            finished, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
            finished, self._held_since = self._without_asserts(finished + newline), time.monotonic()
        overdue = time.monotonic() - self._held_since > _HOLD_SECONDS
        if overdue or "\r" in self._unfinished or len(self._unfinished) > _LONGEST_LINE:
            return finished + self.release()
        return finished

    def release(self) -> str:
        """Stop waiting for the end of the last line."""
        text, self._unfinished = self._unfinished, ""
        return self._without_asserts(text)

    def _without_asserts(self, text: str) -> str:
        shown = []
        for line in text.splitlines(keepends=True):
            if "ssertion" in line and any(each.location for each in sightings(line)):
                self._asserts.append(line.rstrip())
            else:
                self._others.append(line.rstrip())
                shown.append(line)
        return "".join(shown)


def with_stderr(report: Report, lines: Iterable[str]) -> Report:
    """The report, completed by what the process wrote to its standard error."""
    folder, sticky = Folder(), None
    for line in lines:
        folder.feed(line)
        if sticky is None and is_device_error(line[:4000]):
            sticky = line[:4000].strip()
    folded = folder.folded()
    # A run that finished may well have printed the error's name, as a log of an earlier run does.
    if not folded and (sticky is None or report.status not in ("crashed", "error")):
        return report
    error = report.error
    if sticky and error and not folded and not is_device_error(error.message):
        error = replace(error, message=f"{error.message}\n{sticky}")
    return replace(report, status="device_error", device_asserts=folded, error=error)
