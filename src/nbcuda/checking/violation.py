"""The exception that takes the place of a device-side assert."""

from __future__ import annotations

from nbcuda.diagnosis import exceptions
from nbcuda.report import Report


class Violation(IndexError, RuntimeError):
    """An operator was stopped before launch, because a CUDA kernel would have failed on its input.

    torch raises either base class for such a call on the CPU, so both are caught as before.

    Attributes:
        report: What was out of range, and where.
    """

    __module__ = "nbcuda"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return self.report.to_text().partition("]: ")[2]


def is_scripted(error: BaseException) -> bool:
    """Whether TorchScript raised it, perhaps in place of a `Violation`."""
    scripted = "TorchScript interpreter" in exceptions.message(error)
    return scripted and not isinstance(error, Violation)
