"""The report's data model, its JSON and its text. Standard library only."""

from nbcuda.report.latest import last_report, remember
from nbcuda.report.model import (
    MIME_TYPE,
    Bin,
    Cause,
    DeviceAssert,
    Environment,
    Failure,
    Finding,
    Frame,
    Histogram,
    Offender,
    OriginStep,
    Report,
    Status,
)

__all__ = [
    "MIME_TYPE",
    "Bin",
    "Cause",
    "DeviceAssert",
    "Environment",
    "Failure",
    "Finding",
    "Frame",
    "Histogram",
    "Offender",
    "OriginStep",
    "Report",
    "Status",
    "last_report",
    "remember",
]
