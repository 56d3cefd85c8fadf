"""An exact histogram in which a handful of offenders stays visible beside millions of values.

A first pass finds where the values lie, which decides the bins' edges; a second counts.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from nbcuda.report import Bin, Histogram
from nbcuda.scan.formatting import format_value, nearest_key
from nbcuda.scan.keys import KEY_MAX, KEY_MIN, FloatScale, Limits, Scale, Span
from nbcuda.scan.layout import pieces

VALID_BINS = 40
OFFENDER_BINS = 12  # On each side of the valid range.
# A bound beyond this stands for "any number": bins that reached it would show nothing.
_HUGE = 2**40

_Role = Literal["valid", "invalid", "ignored"]


class _Tally(NamedTuple):
    span: Span
    total: int
    role: _Role


@dataclass
class _Region:
    """What the first pass learns of the values in a span, leaving out the ignored one.

    Attributes:
        occupied: From the least value to the greatest; empty if there is none.
        distinct: The values, or None once there are too many to give each a bin.
    """

    span: Span
    occupied: Span = Span(KEY_MAX, KEY_MIN)  # noqa: RUF009 (a tuple)
    distinct: set[int] | None = field(default_factory=set)

    def observe(self, keys: torch.Tensor, ignore: int | None) -> None:
        inside = self.span.mask(keys)
        if ignore is not None:
            inside &= keys != ignore
        if not inside.any():
            return
        keys = keys.masked_select(inside)
        least, most = torch.stack(torch.aminmax(keys)).tolist()
        self.occupied = Span(min(self.occupied.first, least), max(self.occupied.last, most))
        if self.distinct is not None:
            self.distinct.update(keys.unique()[: OFFENDER_BINS + 1].tolist())
            if len(self.distinct) > OFFENDER_BINS:
                self.distinct = None


def histogram(tensor: torch.Tensor, limits: Limits, repeats: int) -> Histogram:
    """Bin a non-empty tensor, each of whose elements stands for `repeats` broadcast ones."""
    scale, valid, _ = limits
    below = _Region(Span(KEY_MIN, valid.first - 1).clip(scale.finite))
    above = _Region(Span(max(valid.first, valid.last + 1), KEY_MAX).clip(scale.finite))
    inside = _Region(valid.clip(scale.finite), distinct=None)
    regions = [below, above]
    if any(_is_open(scale, key) for key in inside.span.fitted()):
        regions.append(inside)
    for keys in _keys(tensor, scale):
        for region in regions:
            region.observe(keys, limits.ignore)

    shown = _shown(scale, inside)
    edges = {*_offender_edges(scale, below), *_offender_edges(scale, above)}
    edges |= {*_valid_edges(scale, shown), *_fixed_edges(limits)}
    tallies = _count(tensor, limits, sorted(key for key in edges if KEY_MIN < key <= KEY_MAX))
    tallies = [tally for tally in tallies if tally.total or shown.holds(tally.span.first)]
    for side in (below, above):
        _merge(tallies, side.span, scale)
    return Histogram(bins=tuple(_bin(tally, scale, repeats) for tally in tallies))


def _keys(tensor: torch.Tensor, scale: Scale) -> Iterator[torch.Tensor]:
    return (scale.keys(piece.contiguous().view(-1)) for piece in pieces(tensor))


def _is_open(scale: Scale, bound: int) -> bool:
    """Whether a bound is so far out that it is no limit in practice."""
    at_the_end = bound != 0 and bound in scale.finite and scale.dtype.itemsize > 1
    return at_the_end or abs(scale.value(bound)) > _HUGE


def _shown(scale: Scale, inside: _Region) -> Span:
    """The part of the valid range that gets bins, empty ones included."""
    if not inside.span.size:
        return inside.span
    first, last = (
        seen if _is_open(scale, bound) else bound
        for bound, seen in zip(inside.span, inside.occupied, strict=True)
    )
    return Span(first, last)


# An edge is the first key of a bin.


def _fixed_edges(limits: Limits) -> list[int]:
    scale, valid, ignore = limits
    edges = [valid.first, valid.last + 1]
    if isinstance(scale, FloatScale):
        edges += [-scale.infinity, scale.finite.first, scale.infinity, scale.infinity + 1]
    return edges if ignore is None else [*edges, ignore, ignore + 1]


def _valid_edges(scale: Scale, shown: Span) -> list[int]:
    return [*_even_edges(scale, shown, VALID_BINS), shown.last + 1] if shown.size else []


def _even_edges(scale: Scale, span: Span, most: int) -> list[int]:
    if span.size <= most or not isinstance(scale, FloatScale):
        return list(range(span.first, span.last + 1, -(-span.size // most)))
    low, high = map(scale.value, span)
    # Weighted, because high - low can overflow.
    cuts = (low * ((most - step) / most) + high * (step / most) for step in range(1, most))
    keys = (nearest_key(scale, float(f"{cut:.15g}")) for cut in cuts)
    return [span.first, *filter(span.holds, keys)]


def _offender_edges(scale: Scale, side: _Region) -> list[int]:
    if side.distinct is not None:
        return list(side.distinct)
    # Finer than will be shown. Doubling from both ends sets a cluster apart from far outliers.
    first, last = side.occupied
    steps = [1 << power for power in range((last - first).bit_length())]
    return [
        *_even_edges(scale, side.occupied, 4 * OFFENDER_BINS),
        *(first + step for step in steps),
        *(last + 1 - step for step in steps),
    ]


def _count(tensor: torch.Tensor, limits: Limits, edges: list[int]) -> list[_Tally]:
    """Count the values between edges. An offenders' bin shrinks to the values that are in it."""
    boundaries = torch.tensor(edges, dtype=torch.int64, device=tensor.device)
    totals, least, most = (
        boundaries.new_full((len(edges) + 1,), start) for start in (0, KEY_MAX, KEY_MIN)
    )
    for keys in _keys(tensor, limits.scale):
        bins = torch.bucketize(keys, boundaries, right=True)
        totals += torch.bincount(bins, minlength=len(edges) + 1)
        if limits.offending(keys).any():
            least.scatter_reduce_(0, bins, keys, "amin")
            most.scatter_reduce_(0, bins, keys, "amax")

    tallies = []
    rows = torch.stack((totals, least, most), dim=1).tolist()
    cuts = itertools.pairwise([KEY_MIN, *edges, KEY_MAX + 1])
    for (start, stop), (total, *occupied) in zip(cuts, rows, strict=True):
        if start == limits.ignore:
            tallies.append(_Tally(Span(start, start), total, "ignored"))
        elif not limits.valid.holds(start):
            tallies.append(_Tally(Span(*occupied), total, "invalid"))
        else:
            tallies.append(_Tally(Span(start, stop - 1), total, "valid"))
    return [tally for tally in tallies if tally.span.size]


def _merge(tallies: list[_Tally], side: Span, scale: Scale) -> None:
    """Join the closest neighbours among one side's bins until few enough are left."""

    def width(index: int) -> float:
        return scale.value(tallies[index + 1].span.last) - scale.value(tallies[index].span.first)

    while True:
        members = [
            index
            for index, tally in enumerate(tallies)
            if tally.role == "invalid" and side.holds(tally.span.first)
        ]
        if len(members) <= OFFENDER_BINS:
            return
        index = min((a for a, b in itertools.pairwise(members) if b == a + 1), key=width)
        left, right = tallies[index], tallies.pop(index + 1)
        joined = Span(left.span.first, right.span.last)
        tallies[index] = _Tally(joined, left.total + right.total, "invalid")


def _bin(tally: _Tally, scale: Scale, repeats: int) -> Bin:
    low, high = (format_value(scale.value(key), scale.dtype) for key in tally.span)
    return Bin(low=low, high=high, count=tally.total * repeats, role=tally.role)
