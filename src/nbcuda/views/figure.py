"""A finding's histogram against its valid range, as a plotly figure.

The x axis is a row of slots, one for each bin, and not a number line: on a number line, one value
near 2**63 would squeeze the valid range to nothing. The figure is a plain dict, because building
plotly's own classes takes longer than the rest of a report.
"""

from __future__ import annotations

import html
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbcuda.report import Bin, Finding, text, wording
from nbcuda.views import values
from nbcuda.views.palette import BLUE, GREY, RED, ROLE_COLOURS, tint

ROLE_NAMES = {"valid": "valid", "invalid": "out of range", "ignored": "ignored"}

# static/plot.js drops every attribute that it does not list.
LAYOUT = {
    "paper_bgcolor": "rgba(0,0,0,0)",
    "plot_bgcolor": "rgba(0,0,0,0)",
    "font": {"color": GREY, "size": 11},
    "barmode": "overlay",
    "dragmode": False,
    "showlegend": False,
}
AXIS = {"zeroline": False, "fixedrange": True, "automargin": True}

# Beyond this ratio of counts, the shortest bar would be a sliver on a linear axis.
_LINEAR_RATIO = 30
# Slot sizes, as fractions of a full valid range.
_LABELLED_SLOT = 0.2
_CROWDED_SLOT = 0.05
_GAP = 0.03
_MOST_LABELLED_SLOTS = 5


@dataclass(frozen=True)
class _Slot:
    """A bin's place on the axis. `index` is None for the stand-in for an empty valid range."""

    index: int | None
    bin: Bin
    left: float
    width: float
    inside: bool

    @property
    def labelled(self) -> bool:
        return not self.inside and self.width == _LABELLED_SLOT

    @property
    def centre(self) -> float:
        return round(self.left + self.width / 2, 4)

    @property
    def right(self) -> float:
        return round(self.left + self.width, 4)


def histogram(finding: Finding) -> dict[str, Any] | None:
    """The figure, or None if nothing was counted. Each bar's `customdata` is its bin's index."""
    counts = [bin.count for bin in finding.histogram.bins if bin.count > 0]
    if not counts:
        return None
    slots = _slots(finding)
    shapes, annotations = _valid_range(finding, slots)
    return {
        "data": [trace for role in ROLE_NAMES if (trace := _trace(role, slots))],
        "layout": {
            **LAYOUT,
            "height": 230,
            "margin": {"l": 8, "r": 8, "t": 24, "b": 8},
            "hovermode": "x",
            "xaxis": _value_axis(slots),
            "yaxis": _count_axis(counts),
            "shapes": shapes,
            "annotations": annotations,
        },
    }


def describe(bin: Bin) -> str:
    return f"{values.label(bin)}: {wording.counted(bin.count, 'value')}, {ROLE_NAMES[bin.role]}"


def _slots(finding: Finding) -> list[_Slot]:
    entries = _with_valid_range(finding)
    valid = [place for place, (_, bin) in enumerate(entries) if bin.role == "valid"]
    inner = range(valid[0], valid[-1] + 1) if valid else range(0)
    crowded = len(entries) - len(inner) > _MOST_LABELLED_SLOTS
    slots, left = [], 0.0
    for place, (index, bin) in enumerate(entries):
        if inner and place in (inner.start, inner.stop):
            left += _GAP
        if place in inner:
            width = min(2 * _LABELLED_SLOT, 1 / len(inner))
        else:
            width = _CROWDED_SLOT if crowded and not _stands_out(bin) else _LABELLED_SLOT
        slots.append(_Slot(index, bin, round(left, 4), width, place in inner))
        left += width
    return slots


def _stands_out(bin: Bin) -> bool:
    return bin.role == "ignored" or bin.low in ("nan", "inf", "-inf")


def _with_valid_range(finding: Finding) -> list[tuple[int | None, Bin]]:
    """The numbered bins. The valid range gets a place among them even if no value lies in it."""
    bins = finding.histogram.bins
    entries: list[tuple[int | None, Bin]] = list(enumerate(bins))
    low, high = finding.low or "-inf", finding.high or "inf"
    if all(bin.role != "valid" for bin in bins) and values.parse(low) <= values.parse(high):
        below = sum(values.parse(bin.high) <= values.parse(low) for bin in bins)
        entries.insert(below, (None, Bin(low=low, high=high, count=0, role="valid")))
    return entries


def _trace(role: str, slots: Sequence[_Slot]) -> dict[str, Any] | None:
    own = [slot for slot in slots if slot.bin.role == role and slot.bin.count > 0]
    if not own:
        return None
    marker: dict[str, Any] = {"color": ROLE_COLOURS[role]}
    if role == "invalid":  # hatched, so that colour is not the only sign
        marker["pattern"] = {"shape": "/", "fillmode": "overlay", "fgcolor": "#fff", "size": 7}
    return {
        "type": "bar",
        "name": ROLE_NAMES[role],
        "x": [slot.centre for slot in own],
        "y": [slot.bin.count for slot in own],
        "width": [round(slot.width * (0.6 if slot.labelled else 0.88), 4) for slot in own],
        "customdata": [slot.index for slot in own],
        "marker": marker,
        "text": [f"{slot.bin.count:,}" if slot.labelled else "" for slot in own],
        "textposition": "outside",
        "constraintext": "none",
        "cliponaxis": False,
        "hovertext": [literal(describe(slot.bin)) for slot in own],
        "hoverinfo": "text",
    }


def _value_axis(slots: Sequence[_Slot]) -> dict[str, Any]:
    runs = itertools.groupby(slots, lambda slot: (slot.inside, slot.labelled))
    ticks = [tick for _, run in runs for tick in _ticks(list(run))]
    return {
        "range": [-_GAP, round(slots[-1].right + _GAP, 4)],
        "tickvals": [place for place, _ in ticks],
        "ticktext": [label for _, label in ticks],
        "autotickangles": [0, 90],
        "ticklabeloverflow": "allow",
        "showgrid": False,
        **AXIS,
    }


def _ticks(run: Sequence[_Slot]) -> list[tuple[float, str]]:
    """Places and labels for a run of like slots: one for each, where there is room."""
    first, middle, last = run[0], run[len(run) // 2], run[-1]
    few_classes = len(run) <= 12 and all(slot.bin.low == slot.bin.high for slot in run)
    if first.labelled or (first.inside and (few_classes or len(run) <= 3)):
        return [(slot.centre, _tick(slot.bin)) for slot in run if slot.index is not None]
    if not first.inside:
        span = replace(first.bin, high=last.bin.high)
        return [((first.left + last.right) / 2, _tick(span))]
    return [
        (first.centre, short(first.bin.low)),
        (middle.left, short(middle.bin.low)),
        (last.centre, short(last.bin.high)),
    ]


def _count_axis(counts: Sequence[int]) -> dict[str, Any]:
    tallest = max(counts)
    axis = {**AXIS, "gridcolor": tint(GREY, 0.2)}
    if tallest <= _LINEAR_RATIO * min(counts):
        steps = {"dtick": 1} if tallest < 6 else {"nticks": 6}
        return {**axis, **steps, "title": {"text": "count"}, "range": [0, tallest * 1.15]}
    decades = math.log10(tallest)
    return {
        **axis,
        "title": {"text": "count (log scale)"},
        "type": "log",
        # Starting below 1 gives a count of 1 a bar of some height.
        "range": [-0.15 * decades, 1.12 * decades],
        "tickvals": [10**power for power in range(0, int(decades) + 1, 1 + int(decades) // 6)],
    }


def _valid_range(
    finding: Finding, slots: Sequence[_Slot]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A shaded, named band, and a dashed line at each bound that has bars beyond it."""
    inner = [slot for slot in slots if slot.inside]
    above = {"yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False}
    if not inner:
        return [], [{**above, "xref": "paper", "x": 0.5, "text": "no value is valid"}]
    left, right = inner[0].left - _GAP / 2, inner[-1].right + _GAP / 2
    tall = {"yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    band = {"type": "rect", "x0": left, "x1": right, "fillcolor": tint(BLUE, 0.12)}
    dashed = {"type": "line", "line": {"color": RED, "width": 1.5, "dash": "dash"}}
    shapes = [{**tall, **band, "line": {"width": 0}}]
    annotations = [{**above, "x": (left + right) / 2, "text": _range_name(finding)}]
    if not slots[0].inside:
        shapes.append({**tall, **dashed, "x0": left, "x1": left})
    if not slots[-1].inside:
        shapes.append({**tall, **dashed, "x0": right, "x1": right})
        if finding.dim_size is not None:
            beside = {"x": right, "xanchor": "left"}
            annotations.append({**above, **beside, "text": f"<b>size {finding.dim_size}</b>"})
    return shapes, annotations


def _range_name(finding: Finding) -> str:
    # A bound with an exponent is the dtype's own limit, and stands for "positive" or "finite".
    if finding.low is None or finding.high is None or "e" in finding.low + finding.high:
        return "valid"
    return f"valid: {short(finding.low)} to {short(finding.high)}"


def _tick(bin: Bin) -> str:
    low, high = short(bin.low), short(bin.high)
    label = low if low == high else f"{low} to<br>{high}"
    return f"{label}<br>ignored" if bin.role == "ignored" else label


def short(value: str) -> str:
    """A value short enough for an axis. Hovering shows it in full."""
    number = values.parse(value)
    if len(value) <= (9 if isinstance(number, int) else 6) or not abs(number) < 1e308:
        return literal(value)
    return re.sub(r"e\+?(-?)0*", r"e\1", f"≈{number:.3g}")


def literal(label: str) -> str:
    """plotly reads a subset of HTML, links included, in every label."""
    return html.escape(text.printable(label), quote=False)
