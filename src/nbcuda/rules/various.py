"""Pooling, pivots, quantiles and explicit asserts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from nbcuda.rules.registry import aten
from nbcuda.rules.requirement import Requirement, Requirements, Wording, index_below
from nbcuda.scan import Bounds

_PLANE = Wording(
    "index-out-of-range", "index {value} is out of range for a plane of {size:element/elements}"
)
_PIVOT = Wording(
    "index-out-of-range",
    "pivot {value} is out of range for a matrix with {size:row/rows}",
    "valid pivots are {low} to {high}",
)
_QUANTILE = Wording(
    "value-out-of-range", "quantile {value} is out of range", "quantiles must lie from 0 to 1"
)


@aten("max_unpool2d", "max_unpool3d")
def max_unpool(self: Tensor, indices: Tensor, output_size: Sequence[int]) -> Requirements:
    """`0 <= i < n`, with `n` the number of elements in one output plane."""
    if (plane := math.prod(output_size)) > 0 and indices.shape == self.shape:
        yield index_below(indices, plane, _PLANE)


@aten("adaptive_max_pool2d_backward", "fractional_max_pool2d_backward")
def max_pool2d_backward(self: Tensor, indices: Tensor) -> Requirements:
    """`0 <= i < n`, with `n` the number of elements in one input plane."""
    yield index_below(indices, self.shape[-2:].numel(), _PLANE, self)


@aten("adaptive_max_pool3d_backward", "fractional_max_pool3d_backward")
def max_pool3d_backward(self: Tensor, indices: Tensor) -> Requirements:
    """`0 <= i < n`, with `n` the number of elements in one input volume."""
    yield index_below(indices, self.shape[-3:].numel(), _PLANE, self)


@aten("lu_unpack")
def lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_pivots: bool) -> Requirements:
    """`1 <= pivot <= rows`. CUDA would swap rows out of bounds."""
    if unpack_pivots:
        yield from lu_solve(LU_data, LU_pivots)


@aten("linalg_lu_solve")
def lu_solve(LU: Tensor, pivots: Tensor) -> Requirements:
    """`1 <= pivot <= rows`."""
    rows = LU.size(-2)
    yield Requirement(pivots, Bounds(1, rows), _PIVOT, LU, LU.dim() - 2, rows)


@aten("quantile.default", "quantile.out", "nanquantile.default", "nanquantile.out")
def quantile(q: Tensor) -> Requirements:
    """A tensor of quantiles lies from 0 to 1."""
    yield Requirement(q, Bounds(0, 1), _QUANTILE)


@aten("_assert_async")
def assert_async(self: Tensor, assert_msg: str = "") -> Requirements:
    """The one element is not zero."""
    if self.numel() == 1:
        said = assert_msg.replace("{", "{{").replace("}", "}}")
        message = f"an assertion on the device failed: {said}".removesuffix(": ")
        wording = Wording("assertion-failed", message, "it must be true", argument="self")
        yield Requirement(self != 0, Bounds(1, 1), wording)
