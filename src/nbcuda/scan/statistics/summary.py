"""A tensor's statistics, in two passes: where the values lie, then how they are spread."""

from __future__ import annotations

import decimal
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import torch
from torch import Tensor

from nbcuda.report import Bin, Histogram
from nbcuda.scan.bounds import Bounds, Number
from nbcuda.scan.formatting import format_value
from nbcuda.scan.keys import KEY_MAX, KEY_MIN, Span, limits_of
from nbcuda.scan.statistics.bins import Grid, Outliers
from nbcuda.scan.statistics.marks import Kind, Marks, within
from nbcuda.scan.statistics.numbers import Floats, Numbers, numbers_of
from nbcuda.scan.statistics.sources import Source

_BINS = 48
_OFFENDER_BINS = 8  # On each side of the valid range.
_NOT_FINITE: tuple[Kind, ...] = ("nan", "inf", "-inf")


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """What is known of every element. Complex numbers count as their magnitudes.

    Attributes:
        least, most, mean: Of the finite values; None if there is none. The mean of integers is
            exact, and that of floats is summed in float64.
        std: With Bessel's correction, as `torch.std` has; None for fewer than two finite values.
        marks: The kinds that occur. With bounds, NaN and the infinities are offenders too.
    """

    count: int
    finite: int
    least: Number | None
    most: Number | None
    mean: Fraction | None
    std: decimal.Decimal | None
    histogram: Histogram
    marks: Mapping[Kind, Marks]


def measure(source: Source, bounds: Bounds | None = None) -> Statistics:
    """Takes linear time in the stored values, and a few pieces' worth of memory."""
    numbers = numbers_of(source.dtype)
    with numbers.scratch.kept():
        survey = _Survey(source, numbers, bounds)
        spread = _Spread(source, survey)
    scale = numbers.scale
    least, most = map(scale.value, survey.occupied) if survey.finite else (None, None)
    return Statistics(
        count=source.count,
        finite=survey.finite,
        least=least,
        most=most,
        mean=survey.mean() if survey.finite else None,
        std=spread.std() if survey.finite > 1 else None,
        histogram=Histogram(bins=tuple(_bins(survey, spread))),
        marks={kind: marks for kind, marks in survey.marks.items() if marks.count},
    )


class _Survey:
    """The first pass: the extremes, the sum, and how many marks each piece has."""

    def __init__(self, source: Source, numbers: Numbers, bounds: Bounds | None) -> None:
        self.numbers = numbers
        everything = numbers.scale.finite
        self.bounded = bounds is not None
        self.valid = (
            limits_of(bounds, source.dtype).valid.clip(everything) if bounds else everything
        )
        kinds: list[Kind] = ["offender"] if bounds else []
        kinds += _NOT_FINITE if isinstance(numbers, Floats) else ()
        self.marks = {kind: Marks(kind, numbers, self.valid, source.repeats) for kind in kinds}
        below = Span(KEY_MIN, self.valid.first - 1)
        above = Span(max(self.valid.first, self.valid.last + 1), KEY_MAX)
        self.sides = [Outliers(numbers, s.clip(everything), _OFFENDER_BINS) for s in (below, above)]
        self.finite, self._total = source.zeros, Fraction(0)
        self.whole: list[bool] = []  # For each piece, whether all its values are finite and valid.
        self._ends = [numbers.wide(numbers.scale.ceil(0))] if source.zeros else []
        for piece in source.pieces():
            self._observe(numbers.widen(piece), source.repeats)
        ends = (min(self._ends), max(self._ends)) if self._ends else ()
        self.occupied = Span(*map(numbers.key, ends)) if ends else Span(1, 0)
        self.largest = max(map(abs, ends), default=0)

    def mean(self) -> Fraction:
        least, most = (Fraction(self.numbers.scale.value(key)) for key in self.occupied)
        return min(max(self._total / self.finite, least), most)  # a float sum can round past them

    def _observe(self, wide: Tensor, repeats: int) -> None:
        least, most = _extremes(wide)
        low, high = map(self.numbers.wide, self.valid.fitted())
        whole = low <= least and most <= high
        self.whole.append(whole)
        for marks in self.marks.values():
            marks.add_piece(wide.numel(), 0 if whole else int(marks.mask(wide).sum()))
        if not (math.isfinite(least) and math.isfinite(most)):
            wide = wide.masked_select(wide.isfinite())
            if not wide.numel():
                return
            least, most = _extremes(wide)
        self._ends += [least, most]
        self.finite += wide.numel() * repeats
        self._total += self.numbers.total(wide, max(-least, most)) * repeats
        for side in self.sides if self.bounded and not whole else ():
            side.observe(wide.masked_select(within(self.numbers, wide, side.span)), repeats)


class _Spread:
    """The second pass: deviations from the mean, and the counts in each bin."""

    def __init__(self, source: Source, survey: _Survey) -> None:
        self._survey = survey
        numbers = survey.numbers
        shown = survey.valid if survey.bounded else survey.occupied
        self.inside = Grid(numbers, shown, _BINS) if shown.size else None
        self.sides = [side.grid() for side in survey.sides]
        if not survey.finite:
            return
        self._centre = numbers.centre(survey.mean())
        self._sum = -Fraction(self._centre) * source.zeros
        self._squares = Fraction(self._centre) ** 2 * source.zeros
        if source.zeros and self.inside:
            self.inside.add_zeros(source.zeros)
        for piece, whole in zip(source.pieces(), survey.whole, strict=True):
            wide = numbers.widen(piece)
            if not whole:
                wide = wide.masked_select(wide.isfinite())
            self._deviate(wide, source.repeats)
            self._count(wide, source.repeats, whole or not survey.bounded)

    def std(self) -> decimal.Decimal:
        count = self._survey.finite
        variance = max(self._squares - self._sum**2 / count, Fraction(0)) / (count - 1)
        # A decimal, since that of float64 values can be too large for a float.
        context = decimal.Context(prec=17)
        return context.sqrt(context.divide(variance.numerator, variance.denominator))

    def _deviate(self, wide: Tensor, repeats: int) -> None:
        survey = self._survey
        away, power = survey.numbers.deviations(wide, self._centre, survey.largest)
        total, squares = torch.stack((away.sum(), away.dot(away))).tolist()
        unit = Fraction(2) ** power
        self._sum += Fraction(total) * unit * repeats
        self._squares += Fraction(squares) * unit**2 * repeats

    def _count(self, wide: Tensor, repeats: int, all_valid: bool) -> None:
        survey = self._survey
        if all_valid and self.inside:
            self.inside.add(wide, repeats)
            return
        spans = [survey.valid, *(side.span for side in survey.sides)]
        for grid, span in zip([self.inside, *self.sides], spans, strict=True):
            if grid:
                grid.add(wide.masked_select(within(survey.numbers, wide, span)), repeats)


def _extremes(wide: Tensor) -> tuple[Number, Number]:
    least, most = torch.stack(torch.aminmax(wide)).tolist()
    return least, most


def _bins(survey: _Survey, spread: _Spread) -> Iterator[Bin]:
    scale = survey.numbers.scale

    def finite(part: Grid | Outliers | None, role: Literal["valid", "invalid"]) -> Iterator[Bin]:
        for span, count in part.tallies() if part else ():
            if count or role == "valid":
                low, high = (format_value(scale.value(key), scale.dtype) for key in span)
                yield Bin(low=low, high=high, count=count, role=role)

    def special(*kinds: Kind) -> Iterator[Bin]:
        for kind in kinds:
            if kind in survey.marks and (count := survey.marks[kind].count):
                yield Bin(low=kind, high=kind, count=count, role="invalid")

    below, above = (grid or side for grid, side in zip(spread.sides, survey.sides, strict=True))
    yield from special("-inf")
    yield from finite(below, "invalid")
    yield from finite(spread.inside, "valid")
    yield from finite(above, "invalid")
    yield from special("inf", "nan")
