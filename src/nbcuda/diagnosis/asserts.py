"""Recognising device errors, and folding the lines that an assert prints."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable

from nbcuda.diagnosis.conditions import operators_printing
from nbcuda.report import DeviceAssert, Failure, Report

_THREAD = re.compile(r"block: \[\d+,\d+,\d+\], thread: \[\d+,\d+,\d+\]:? ?")
_CONDITION = re.compile(r"Assertion (?:failed: `(.*)`|`(.*?)(?:` failed\.?)?\s*$)")
_ROCM = re.compile(r"Device-side assertion `(.*)' failed")
_ORIGIN = re.compile(r"([\w.+-]+:\d+): (?:(.*): )?$")
_MAX_LINE = 4000
_MAX_ENTRIES = 20

# Errors after which the process's CUDA context is unusable.
_STICKY = re.compile(
    r"(?:CUDA|HIP|cuda runtime|Triton|CUDA driver) ?[Ee]rror.{0,80}?"
    r"(?:illegal memory access|illegal instruction|misaligned address|unspecified launch failure"
    r"|launch timed out|hardware stack error|invalid program counter"
    r"|not supported on global/shared address space)"
    r"|device-side assert triggered|cudaError(?:Assert|IllegalAddress|LaunchFailure)\b"
    r"|CUDA_ERROR_(?:ASSERT|ILLEGAL_ADDRESS|LAUNCH_FAILED)\b|HSA_STATUS_ERROR_EXCEPTION"
)


def is_device_error(text: str) -> bool:
    """Whether an exception's text, or a line of stderr, tells of an assert or a sticky error."""
    return _STICKY.search(text) is not None


def is_assert_line(line: str) -> bool:
    """Whether a GPU thread printed this line as its assert failed."""
    return _parse(line) is not None or line.strip() == "` failed."


def with_stderr(report: Report, lines: Iterable[str]) -> Report:
    """The report, completed by what the process wrote to its standard error."""
    counts: Counter[tuple[str, str, str]] = Counter()
    sticky = None
    for line in lines:
        if entry := _parse(line):
            if entry in counts or len(counts) < _MAX_ENTRIES:
                counts[entry] += 1
        elif sticky is None and is_device_error(line[:_MAX_LINE]):
            sticky = line[:_MAX_LINE].strip()
    # A run that finished may well have printed the error's name, as a log of an earlier run does.
    if not counts and (sticky is None or report.status not in ("crashed", "error")):
        return report
    folded = tuple(
        DeviceAssert(
            ops=operators_printing(condition, kernel),
            kernel=kernel,
            condition=condition,
            location=location,
            lines=count,
        )
        for (location, kernel, condition), count in counts.items()
    )
    error = report.error
    if sticky and error and not folded and not is_device_error(error.message):
        error = Failure(type=error.type, message=f"{error.message}\n{sticky}", frames=error.frames)
    return dataclasses.replace(report, status="device_error", device_asserts=folded, error=error)


def _parse(line: str) -> tuple[str, str, str] | None:
    """The location, kernel and condition in one line."""
    if "ssertion" not in line:
        return None
    line = line[-_MAX_LINE:]
    if thread := _THREAD.search(line):
        head, match = line[: thread.start()], _CONDITION.match(line, thread.end())
    elif match := _ROCM.search(line):
        head = line[: match.start()]
    if match is None:
        return None
    condition = next(group for group in match.groups() if group is not None)
    origin = _ORIGIN.search(head)
    location, kernel = (origin[1], _kernel_name(origin[2] or "")) if origin else ("", "")
    return location, kernel, condition


def _kernel_name(signature: str) -> str:
    """``indexSelectLargeIndex`` from the whole C++ signature that old releases print."""
    if "operator()" in signature:
        return "operator()"
    name = re.search(r"(\w+)(?:<[^(]*>)?\(", signature)
    return name[1] if name else signature
