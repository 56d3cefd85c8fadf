"""The most recent report in this process."""

from __future__ import annotations

from nbcuda.report.model import Report

_latest: Report | None = None


def remember(report: Report) -> None:
    global _latest
    _latest = report


def last_report() -> Report:
    """The report of the most recent checked cell or `guard` block."""
    if _latest is None:
        raise LookupError("there is no report yet; run a cell that starts with %%cudacheck first")
    return _latest
