"""A guarded run: the checks switched on, and what they saw gathered into a report."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch

from nbcuda import diagnosis, scan
from nbcuda.checking import errors, findings, frames
from nbcuda.checking.installation import observing
from nbcuda.checking.interception import Fault
from nbcuda.checking.violation import Violation
from nbcuda.report import Environment, Failure, Finding, Report, Status, wording

_MAX_KEPT = 50


class Guard:
    """The checks, for every thread of this process, from `start` to `stop`."""

    def __init__(self) -> None:
        self.calls_checked = 0
        self.checked_gpus: set[torch.device] = set()
        self._warnings: dict[str, None] = {}
        self._raised: dict[tuple[Any, ...], Finding] = {}  # the latest at each call site
        self._ended_threads: list[Finding] = []
        self._cleanup = contextlib.ExitStack()

    def start(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(observing(self))
            # CUDA's backward would run on a thread that has none of the user's frames.
            cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))
            self._cleanup = cleanup.pop_all()

    def stop(self) -> None:
        self._cleanup.close()

    def warn(self, warning: str) -> None:
        if len(self._warnings) < _MAX_KEPT:
            self._warnings[warning] = None

    def reject(self, fault: Fault) -> None:
        __tracebackhide__ = True
        finding = findings.describe(fault)
        # Recorded as well as raised: TorchScript keeps only the text of an exception.
        self._record(finding)
        raise Violation(self._report("violation", (finding,)))

    def finding_in(self, error: BaseException | None) -> Finding | None:
        """The finding that `error` is, wraps, or was raised while handling."""
        for each in errors.chain(error):
            if isinstance(each, Violation):
                return each.report.findings[0]
            if errors.is_scripted(each):
                for finding in reversed(self._raised.values()):
                    if finding.message in str(each):
                        stack = finding.frames + frames.scripted_frames(str(each))
                        return dataclasses.replace(finding, frames=stack, expression=None)
        return None

    def report(self, error: BaseException | None) -> Report:
        """The report of a run that ended with `error`, or cleanly."""
        finding = self.finding_in(error)
        found = (*self._ended_threads, *([finding] if finding else []))
        failure = None
        if error is not None and not (
            finding and (isinstance(error, Violation) or errors.is_scripted(error))
        ):
            stack = frames.frames_of(error.__traceback__)
            failure = Failure(
                type=type(error).__name__, message=errors.message(error)[:10_000], frames=stack
            )
        status: Status = "error" if failure else "ok"
        if any(diagnosis.is_device_error(errors.message(each)) for each in errors.chain(error)):
            status = "device_error"
        elif found:
            status = "violation"
        elif isinstance(error, KeyboardInterrupt):
            status = "interrupted"
        report = self._report(status, found, failure)
        caught = [_swallowed(each) for each in self._raised.values() if not _among(each, found)]
        return dataclasses.replace(report, warnings=(*caught, *report.warnings))

    def _record(self, finding: Finding) -> None:
        frame = wording.own_frame(finding.frames)
        site = (finding.op, finding.argument, frame and (frame.file, frame.line))
        self._raised.pop(site, None)
        self._raised[site] = finding
        if len(self._raised) > _MAX_KEPT:
            del self._raised[next(iter(self._raised))]

    def thread_ended(self, error: BaseException | None) -> None:
        if (finding := self.finding_in(error)) and len(self._ended_threads) < _MAX_KEPT:
            self._ended_threads.append(finding)

    def absorb(self, inner: Guard) -> None:
        """Count what a nested guard saw as seen by this one too."""
        self.calls_checked += inner.calls_checked
        self.checked_gpus |= inner.checked_gpus
        self._warnings.update(inner._warnings)
        self._ended_threads += inner._ended_threads
        for finding in inner._raised.values():
            self._record(finding)

    def _report(
        self, status: Status, found: tuple[Finding, ...], failure: Failure | None = None
    ) -> Report:
        gpus = list(self.checked_gpus)
        fallbacks = dict.fromkeys(filter(None, map(scan.fallback_reason, gpus)))
        backend = "triton" if any(scan.backend(gpu) == "triton" for gpu in gpus) else "torch"
        return Report(
            status=status,
            findings=found,
            error=failure,
            warnings=(*self._warnings, *fallbacks),
            environment=Environment(
                torch=torch.__version__.partition("+")[0], scan_backend=backend
            ),
            calls_checked=self.calls_checked,
        )


def _among(recorded: Finding, found: tuple[Finding, ...]) -> bool:
    depth = len(recorded.frames)
    return any(each.op == recorded.op and each.frames[:depth] == recorded.frames for each in found)


def _swallowed(finding: Finding) -> str:
    frame = wording.own_frame(finding.frames)
    where = f" at {wording.place(frame.file, frame.line)}" if frame else ""
    return (
        f"the code caught an error{where} and went on: {finding.message}; "
        "on a GPU it can't be caught, and may end the CUDA context"
    )
