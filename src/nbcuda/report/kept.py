"""An offending tensor's bytes. They travel beside the report, and are never saved with it."""

from __future__ import annotations

import base64
import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbcuda.report import Report

MAX_BYTES = 32 * 2**20


@dataclass(frozen=True)
class KeptTensor:
    data: bytes | bytearray
    dtype: str
    shape: tuple[int, ...]

    def to_torch(self) -> Any:
        """A new tensor each time, so that the report stays as it was."""
        torch = importlib.import_module("torch")  # only now: a report is readable without it
        flat = torch.frombuffer(bytearray(self.data), dtype=getattr(torch, self.dtype))
        return flat.reshape(self.shape)


def pack(report: Report) -> list[str | None]:
    """Each finding's tensor as text, to send to another process with the report's JSON."""
    return [base64.b64encode(f.kept.data).decode() if f.kept else None for f in report.findings]


def attach(report: Report, packed: Sequence[str | None]) -> Report:
    """The report, with the tensors that `pack` took from it."""
    findings = list(report.findings)
    for index, (finding, text) in enumerate(zip(findings, packed, strict=False)):
        if text:
            tensor = KeptTensor(base64.b64decode(text), finding.dtype, finding.shape)
            findings[index] = replace(finding, kept=tensor)
    return replace(report, findings=tuple(findings))
