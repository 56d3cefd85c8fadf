"""Tensor values as the report's strings."""

from __future__ import annotations

import math

import torch

from nbcuda.scan.bounds import Number
from nbcuda.scan.keys import Scale, scale_of


def format_value(value: Number, dtype: torch.dtype) -> str:
    """An integer exactly; a float as the shortest text that `dtype` reads back as that value."""
    if not isinstance(value, float):
        return str(int(value))
    if not dtype.is_floating_point or dtype is torch.float64 or not math.isfinite(value):
        return repr(value)
    scale = scale_of(dtype)
    key = scale.ceil(value)
    if scale.value(key) != value:
        return repr(value)  # A bound, say, that the dtype can't hold.
    candidates = (float(f"{value:.{digits}e}") for digits in range(17))
    return repr(next(short for short in candidates if nearest_key(scale, short) == key))


def nearest_key(scale: Scale, value: float) -> int:
    """The key of what `value` becomes in a floating dtype."""
    rounded = torch.tensor(value, dtype=scale.dtype, device="cpu").item()
    return scale.ceil(rounded)
