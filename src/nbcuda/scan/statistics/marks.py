"""Finding the n-th NaN, infinity or offender, however many there are."""

from __future__ import annotations

import bisect
import math
from typing import Literal

from torch import Tensor

from nbcuda.scan.keys import Span
from nbcuda.scan.statistics.numbers import Numbers
from nbcuda.scan.statistics.sources import Position, Source

Kind = Literal["offender", "nan", "inf", "-inf"]


class Marks:
    """The elements of one kind. It keeps a count for each piece, and no tensor."""

    def __init__(self, kind: Kind, numbers: Numbers, valid: Span, repeats: int) -> None:
        self._kind, self._numbers, self._valid, self._repeats = kind, numbers, valid, repeats
        self._starts = [0]  # How many stored values come before each piece,
        self._before = [0]  # and how many of them are marked.

    @property
    def count(self) -> int:
        return self._before[-1] * self._repeats

    def add_piece(self, size: int, marked: int) -> None:
        self._starts.append(self._starts[-1] + size)
        self._before.append(self._before[-1] + marked)

    def test(self, piece: Tensor) -> Tensor:
        return self.mask(self._numbers.widen(piece))

    def mask(self, wide: Tensor) -> Tensor:
        if self._kind == "offender":
            return ~within(self._numbers, wide, self._valid)
        return wide.isnan() if self._kind == "nan" else wide == float(self._kind)

    def locate(self, source: Source, ordinals: range) -> list[Position]:
        """The positions of these marks, counted from 0 in row-major order.

        Raises IndexError if the values have changed, so that there is no such mark any more.
        """
        search = _Search(self, source, self._starts, self._before)
        if source.repeats == 1:
            return [source.position(search.select(ordinal)) for ordinal in ordinals]
        return [search.among_repeats(ordinal) for ordinal in ordinals]


def within(numbers: Numbers, wide: Tensor, span: Span) -> Tensor:
    first, last = map(numbers.wide, span.fitted())
    return (wide >= first) & (wide <= last)


class _Search:
    """Goes between a mark's ordinal and its index among the stored values, reading one piece."""

    def __init__(self, marks: Marks, source: Source, starts: list[int], before: list[int]) -> None:
        self._marks, self._source, self._starts, self._before = marks, source, starts, before
        self._latest: tuple[int, Tensor] | None = None

    def select(self, ordinal: int) -> int:
        piece = bisect.bisect_right(self._before, ordinal) - 1
        return self._starts[piece] + int(self._indices(piece)[ordinal - self._before[piece]])

    def rank(self, index: int) -> int:
        """How many marks come before an index."""
        piece = bisect.bisect_right(self._starts, index) - 1
        if index == self._starts[piece]:
            return self._before[piece]
        return self._before[piece] + int((self._indices(piece) < index - self._starts[piece]).sum())

    def among_repeats(self, ordinal: int) -> Position:
        """Settle one dimension after another, narrowing the run of stored values each time."""
        stored, repeats = self._source.stored.shape, self._source.repeats
        start, position = 0, []
        for dim, size in enumerate(self._source.shape):
            stride, passed = math.prod(stored[dim + 1 :]), self.rank(start)
            if size != stored[dim]:
                repeats //= size
                index, ordinal = divmod(ordinal, (self.rank(start + stride) - passed) * repeats)
            else:
                index = (self.select(passed + ordinal // repeats) - start) // stride
                start += index * stride
                ordinal -= (self.rank(start) - passed) * repeats
            position.append(index)
        return tuple(position)

    def _indices(self, piece: int) -> Tensor:
        if self._latest is None or self._latest[0] != piece:
            self._latest = piece, self._marks.test(self._source.piece(piece)).nonzero()[:, 0]
        return self._latest[1]
