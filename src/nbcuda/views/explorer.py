"""Everything that static/report.js draws, as JSON.

Tensor values are strings and whatever is ordered is a list, because a browser that saves a
notebook rounds large integers and reorders keys.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nbcuda.report import Finding, Frame, Report, text, wording
from nbcuda.views import figure, summary, values
from nbcuda.views.offenders import offenders_frame

if TYPE_CHECKING:
    import pandas as pd


def describe(report: Report, key: str) -> dict[str, Any]:
    """The interactive part of a report. `key` names the summary that it continues."""
    frame = offenders_frame(report)
    findings = [
        _finding(finding, frame[frame["finding"] == number])
        for number, finding in enumerate(report.findings)
    ]
    return {"key": key, "findings": findings}


def _finding(finding: Finding, offenders: pd.DataFrame) -> dict[str, Any]:
    return {
        "title": text.printable(finding.message),
        "caption": text.printable(summary.caption(finding)),
        "figure": figure.histogram(finding),
        "bins": [
            {
                "label": text.printable(figure.describe(bin)),
                "count": bin.count,
                "offending": bin.role == "invalid",
            }
            for bin in finding.histogram.bins
        ],
        "count": finding.count,
        "columns": ["position", "value", "past the bound"],
        "rows": list(_rows(finding, offenders)),
        "indexed": _indexed(finding),
        "datasetRows": [str(row) for row in finding.dataset_rows],
        "stack": _stack(finding.frames),
        "origin": [_line(step.file, step.line, step.op, step.source) for step in finding.origin],
    }


def _rows(finding: Finding, offenders: pd.DataFrame) -> Iterator[dict[str, Any]]:
    bins = [(n, bin) for n, bin in enumerate(finding.histogram.bins) if bin.role == "invalid"]
    for row in offenders.itertuples():
        value = str(row.value)
        yield {
            "cells": [str(list(row.position)), value, _past(row.value, row.bound, row.distance)],
            "bin": next((n for n, bin in bins if values.holds(bin, value)), None),
        }


def _past(value: float, bound: float, distance: float) -> str:
    if isinstance(distance, float) and math.isnan(distance):
        return "n/a"
    if value == 0 < bound < 1:  # the bound is the smallest positive float
        return "not positive"
    return f"{distance} {'above' if value > bound else 'below'} {bound}"


def _indexed(finding: Finding) -> dict[str, Any] | None:
    """The indexed tensor's shape, and which of its dimensions the bound came from."""
    if not finding.source_shape:
        return None
    dim = None if finding.dim is None else finding.dim % len(finding.source_shape)
    return {"sizes": [str(size) for size in finding.source_shape], "dim": dim}


def _stack(frames: Sequence[Frame]) -> list[dict[str, Any]]:
    """Runs of the user's frames and of library frames, which are drawn folded."""
    return [
        {"folded": folded, "lines": [_line(f.file, f.line, f.function, f.source) for f in run]}
        for folded, run in itertools.groupby(frames, lambda f: f.library and not f.notebook)
    ]


def _line(file: str, line: int, name: str, source: str) -> dict[str, str]:
    place = wording.place(file, line)
    heading = place if name == "<module>" else f"{place}, in {name}"
    return {"place": text.printable(heading), "source": text.printable(source)}
