"""Awkward tensors and bounds for the scans' property tests, and the answers in plain Python."""

import itertools
import math

import torch
from hypothesis import strategies as st

from nbcuda.scan import Bounds

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = INTEGERS + FLOATS

_EDGES = [sign * 2**bits + step for bits in (7, 31, 63, 64) for sign in (1, -1) for step in (-1, 0)]
_BOUND = st.one_of(
    st.none(),
    st.integers(-5, 60),
    st.sampled_from([*_EDGES, 0, 1, 0.1, 2.5, 1e9, 1e-50, 1.7e308, math.inf, -math.inf]),
)
bounds = st.builds(Bounds, _BOUND, _BOUND, st.sampled_from([None, None, -100, 0, 3, 2049, 2**63]))


def _values(dtype):
    if dtype is torch.bool:
        return st.booleans()
    if dtype.is_floating_point:
        special = [math.nan, -math.nan, math.inf, -math.inf, -0.0, 0.1, 1e-40, 3.0, -100.0, 2048.0]
        return st.floats(-2, 60) | st.floats(width=32) | st.sampled_from(special)
    info = torch.iinfo(dtype)
    special = [value for value in [*_EDGES, -100, 0, 3] if info.min <= value <= info.max]
    small = st.integers(max(info.min, -5), 60)
    return small | st.integers(info.min, info.max) | st.sampled_from(special)


@st.composite
def tensors(draw, dtype, device="cpu"):
    """A non-empty tensor of up to five dimensions, each perhaps broadcast, sliced or permuted."""
    shape = draw(st.lists(st.integers(1, 4), max_size=5))
    strides = [draw(st.sampled_from([0, 1, 2, 5, 16])) for _ in shape]
    if draw(st.booleans()):
        strides = torch.empty(shape).stride()
    offset = draw(st.integers(0, 1))
    needed = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    pool = draw(st.lists(_values(dtype), min_size=1, max_size=40))
    values = list(itertools.islice(itertools.cycle(pool), needed))
    return torch.tensor(values, dtype=dtype).to(device).as_strided(shape, strides, offset)


def elements(tensor):
    """Each position and its value, in row-major order."""
    positions = itertools.product(*map(range, tensor.shape))
    return list(zip(positions, tensor.reshape(-1).tolist(), strict=True))


def role(value, bounds):
    low, high, ignore = bounds
    if value == ignore:
        return "ignored"
    inside = (low is None or low <= value) and (high is None or value <= high)
    return "valid" if inside and not math.isnan(value) else "invalid"


def offenders(tensor, bounds):
    return [pair for pair in elements(tensor) if role(pair[1], bounds) == "invalid"]


def extent(tensor, bounds):
    if offenders(tensor, bounds):
        return None
    kept = [value for _, value in elements(tensor) if value != bounds.ignore] or [bounds.ignore]
    return min(kept), max(kept)
