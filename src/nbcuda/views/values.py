"""Exact arithmetic on a report's values, which are strings."""

from __future__ import annotations

import math

from nbcuda.report import Bin


def parse(value: str) -> int | float:
    """An integer stays an integer, however large. What is not a number reads as NaN."""
    for kind in (int, float):
        try:
            return kind(value)
        except ValueError:
            continue
    return math.nan


def holds(bin: Bin, value: str) -> bool:
    # NaN compares unequal to itself, so its bin is matched by spelling.
    return value == bin.low or parse(bin.low) <= parse(value) <= parse(bin.high)


def label(bin: Bin) -> str:
    return bin.low if bin.low == bin.high else f"{bin.low} to {bin.high}"
