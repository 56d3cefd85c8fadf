"""The range of a call site's values against its bound, call by call, as a plotly figure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbcuda.report import Finding, Period
from nbcuda.views import figure, values
from nbcuda.views.palette import BLUE, RED

# How far past the valid range an offender is drawn, as fractions of that range: far enough to
# see when it is 1 too many, and not so far that 2**63 flattens the rest. Its label is exact.
_NEAREST, _FARTHEST = 0.12, 0.5
_THINNEST = 0.02


class _Window(NamedTuple):
    """The heights that the clean calls and the bounds take up."""

    low: float
    high: float

    @property
    def span(self) -> float:
        return self.high - self.low or 1


def ranges(finding: Finding) -> dict[str, Any] | None:
    """The figure, or None if no clean call came before the failing one."""
    periods = [period for period in finding.history if _drawable(period.low, period.high)]
    if not periods:
        return None
    bounds = _bounds(finding, periods)
    heights = [float(value) for period in periods for value in (period.low, period.high)]
    heights += [height for line in bounds.values() for height in line]
    window = _Window(min(heights), max(heights))
    marks = _offenders(finding, bounds, window)
    reach = [window.low, window.high, *(height for height, _ in marks)]
    failing = len(periods) + 1
    pad = 0.1 * window.span
    return {
        "data": [
            _clean_calls(periods, window),
            *(_bound_line(line) for line in bounds.values()),
            *_failing_call(finding, failing, marks, window),
        ],
        "layout": {
            **figure.LAYOUT,
            "height": 150,
            "margin": {"l": 8, "r": 8, "t": 4, "b": 8},
            "hovermode": "closest",
            "xaxis": _call_axis(finding, periods),
            "yaxis": {
                **figure.AXIS,
                "showgrid": False,
                "range": [min(reach) - pad, max(reach) + pad],
                **_value_ticks(window, bounds),
            },
        },
    }


def _drawable(*texts: str | None) -> bool:
    # A larger bound is the dtype's own limit.
    return all(text is not None and abs(values.parse(text)) < 1e18 for text in texts)


def _bounds(finding: Finding, periods: Sequence[Period]) -> dict[str, list[float]]:
    """Each bound's height in each period, and then in the failing call."""
    lines = {}
    if finding.low is not None and _drawable(finding.low):
        lines["low"] = [float(finding.low)] * (len(periods) + 1)
    if finding.high is not None and _drawable(finding.high):
        size = finding.dim_size or 0
        sizes = [size if period.dim_size is None else period.dim_size for period in periods]
        lines["high"] = [float(finding.high) + each - size for each in (*sizes, size)]
    return lines


def _offenders(
    finding: Finding, bounds: dict[str, list[float]], window: _Window
) -> list[tuple[float, str]]:
    """The height and the value of the farthest offender on each side."""
    bad = [bin for bin in finding.histogram.bins if bin.role == "invalid" and bin.count]
    numbers = [bin for bin in bad if not math.isnan(values.parse(bin.low))]
    low = bounds.get("low", [window.low])[-1]
    high = bounds.get("high", [window.high])[-1]

    def past(distance: float) -> float:
        return min(max(distance, _NEAREST * window.span), _FARTHEST * window.span)

    marks = []
    if numbers and (least := values.parse(numbers[0].low)) <= low:
        marks.append((low - past(low - least), numbers[0].low))
    if numbers and (most := values.parse(numbers[-1].high)) > max(high, low):
        marks.append((high + past(most - high), numbers[-1].high))
    if len(numbers) < len(bad):  # NaN has no height, so it goes above everything
        top = max([window.high, *(height for height, _ in marks)])
        marks.append((top + 0.3 * window.span, "nan"))
    return marks


def _clean_calls(periods: Sequence[Period], window: _Window) -> dict[str, Any]:
    extents = [(float(period.low), float(period.high)) for period in periods]
    thick = [max(high - low, _THINNEST * window.span) for low, high in extents]
    return {
        "type": "bar",
        "x": list(range(1, len(periods) + 1)),
        "base": [high - each for (_, high), each in zip(extents, thick, strict=True)],
        "y": thick,
        "width": 0.7 if len(periods) > 6 else 0.3,
        "marker": {"color": BLUE},
        "hovertext": [figure.literal(_describe(period)) for period in periods],
        "hoverinfo": "text",
    }


def _describe(period: Period) -> str:
    first, last = period.first_call, period.last_call
    calls = f"call {first:,}" if first == last else f"calls {first:,} to {last:,}"
    size = "" if period.dim_size is None else f", size {period.dim_size}"
    return f"{calls}: {period.low} to {period.high}{size}"


def _bound_line(heights: Sequence[float]) -> dict[str, Any]:
    # Points only where the bound moves.
    steps = [(n + 0.5, y) for n, y in enumerate(heights) if n == 0 or y != heights[n - 1]]
    steps.append((len(heights) + 0.5, heights[-1]))
    return {
        "type": "scatter",
        "mode": "lines",
        "x": [x for x, _ in steps],
        "y": [y for _, y in steps],
        "line": {"color": RED, "width": 1.5, "dash": "dash", "shape": "hv"},
        "hoverinfo": "skip",
    }


def _failing_call(
    finding: Finding, slot: int, marks: Sequence[tuple[float, str]], window: _Window
) -> list[dict[str, Any]]:
    """A cross at each offender, on a stem that spans the rest of the call's values."""
    valid = [bin for bin in finding.histogram.bins if bin.role == "valid" and bin.count]
    ends = [valid[0].low, valid[-1].high] if valid else []
    stem = [min(max(float(end), window.low), window.high) for end in ends if _drawable(end)]
    stem += [height for height, _ in marks]
    line = {"mode": "lines", "line": {"color": RED, "width": 3}, "hoverinfo": "skip"}
    crosses = {
        "mode": "markers+text",
        "x": [slot] * len(marks),
        "y": [height for height, _ in marks],
        "marker": {"color": RED, "symbol": "x", "size": 11},
        "text": [f"<b>{figure.short(value)}</b>" for _, value in marks],
        "textposition": "middle right",
        "cliponaxis": False,
        "hovertext": [figure.literal(f"out of range: {value}") for _, value in marks],
        "hoverinfo": "text",
    }
    return [
        {"type": "scatter", "x": [slot] * len(stem), "y": stem, **line},
        {"type": "scatter", **crosses},
    ]


def _call_axis(finding: Finding, periods: Sequence[Period]) -> dict[str, Any]:
    count = len(periods)
    named = range(count) if count <= 3 else [0, count // 2]
    failed = f"call {finding.call:,}{' on' * (finding.failed_calls > 1)}"
    return {
        **figure.AXIS,
        "showgrid": False,
        "range": [0.4, 1.2 * count + 1.5],  # with room for the offender's label
        "tickvals": [*(n + 1 for n in named), count + 1],
        "ticktext": [*(f"call {periods[n].first_call:,}" for n in named), f"<b>{failed}</b>"],
        "tickangle": 0,
    }


def _value_ticks(window: _Window, bounds: dict[str, list[float]]) -> dict[str, Any]:
    """The failing call's bounds, and the window's ends. What lies beyond is not to scale."""
    ends: list[float] = []
    for height in (*(line[-1] for line in reversed(bounds.values())), *window):
        if all(abs(height - other) > 0.15 * window.span for other in ends):
            ends.append(height)
    labels = [str(int(end)) if end.is_integer() else str(end) for end in ends]
    return {"tickvals": ends, "ticktext": [figure.short(label) for label in labels]}
