"""The report's data model, its JSON and its text. Standard library only."""

from nbcuda.report.finding import (
    Bin,
    Cause,
    Finding,
    Frame,
    Histogram,
    Offender,
    OffenderMap,
    OriginStep,
    Period,
    Variable,
)
from nbcuda.report.kept import KeptTensor
from nbcuda.report.latest import last_report, remember
from nbcuda.report.model import MIME_TYPE, DeviceAssert, Environment, Failure, Report, Status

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
    "KeptTensor",
    "Offender",
    "OffenderMap",
    "OriginStep",
    "Period",
    "Report",
    "Status",
    "Variable",
    "last_report",
    "remember",
]
