"""`nbcuda.guard`."""

from __future__ import annotations

import contextlib
from types import TracebackType

from nbcuda.checking import errors
from nbcuda.checking.session import Guard
from nbcuda.checking.violation import Violation
from nbcuda.report import remember


class guard(contextlib.ContextDecorator):
    """Check operators in this process, raising `Violation` in place of a device-side assert.

    The checks apply to every thread. Afterwards `nbcuda.last_report` has the block's report::

        with nbcuda.guard():
            model(batch)
    """

    def __init__(self) -> None:
        self._entered: list[Guard] = []

    def __enter__(self) -> None:
        run = Guard()
        run.start()
        self._entered.append(run)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        __tracebackhide__ = True
        run = self._entered.pop()
        run.stop()
        report = run.report(error)
        remember(report)
        if error is not None and errors.is_scripted(error) and run.finding_in(error):
            raise Violation(report).with_traceback(trace) from None
