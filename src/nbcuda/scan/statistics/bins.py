"""An exact histogram of the values in one span of keys."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nbcuda.scan.keys import KEY_MAX, KEY_MIN, Span
from nbcuda.scan.statistics.numbers import Numbers


class Grid:
    """At most `most` bins over a non-empty span, equally wide but for the two at its ends."""

    def __init__(self, numbers: Numbers, span: Span, most: int) -> None:
        self._numbers, self._span, self._most = numbers, span, most
        for power in itertools.count(numbers.finest_power(span)):
            first, last = (numbers.cell(key, power) for key in span)
            if last - first < most:
                break
        self._power, self._first = power, first
        self._counts = [0] * (last - first + 1)

    def add(self, wide: Tensor, repeats: int) -> None:
        counts = _occurrences(self._numbers.cells(wide, self._power, self._first), self._most)
        self._counts = [a + int(b) * repeats for a, b in zip(self._counts, counts, strict=False)]

    def add_zeros(self, count: int) -> None:
        zero = self._numbers.scale.ceil(0)
        self._counts[self._numbers.cell(zero, self._power) - self._first] += count

    def tallies(self) -> Iterator[tuple[Span, int]]:
        cells = range(self._first + 1, self._first + len(self._counts))
        starts = [self._numbers.cell_start(cell, self._power) for cell in cells]
        cuts = itertools.pairwise([self._span.first, *starts, self._span.last + 1])
        for (start, stop), count in zip(cuts, self._counts, strict=True):
            if start < stop:  # a narrow float has no value in some cells
                yield Span(start, stop - 1), count


class Outliers:
    """The values on one side of a valid range. Each gets a bin of its own while they are few."""

    def __init__(self, numbers: Numbers, span: Span, most: int) -> None:
        self.span = span
        self._numbers, self._most = numbers, most
        self._occupied = Span(KEY_MAX, KEY_MIN)
        self._distinct: Counter[int] | None = Counter()

    def observe(self, wide: Tensor, repeats: int) -> None:
        if not wide.numel():
            return
        least, most = map(self._numbers.key, torch.stack(torch.aminmax(wide)).tolist())
        self._occupied = Span(min(self._occupied.first, least), max(self._occupied.last, most))
        if self._distinct is None:
            return
        values, counts = (
            part[: self._most + 1].tolist() for part in wide.unique(return_counts=True)
        )
        for value, count in zip(values, counts, strict=True):
            self._distinct[self._numbers.key(value)] += count * repeats
        if len(self._distinct) > self._most:
            self._distinct = None

    def grid(self) -> Grid | None:
        """What to count them in, if there proved to be too many for `tallies`."""
        return Grid(self._numbers, self._occupied, self._most) if self._distinct is None else None

    def tallies(self) -> Iterator[tuple[Span, int]]:
        return ((Span(key, key), count) for key, count in sorted((self._distinct or {}).items()))


def _occurrences(cells: Tensor, limit: int) -> list[float]:
    """How often each whole number below `limit` occurs. A guard would check `torch.bincount`."""
    if cells.is_cpu and type(cells) is Tensor:
        return list(np.bincount(cells.numpy(), minlength=limit))  # thrice histc's speed
    # Each value is at the start of a bin of width 1, where `histc` has nothing to round. CUDA's
    # refuses floats when it has to be deterministic, and other devices' take nothing else.
    bins = 1 << limit.bit_length()
    return torch.histc(cells if cells.is_cuda else cells.float(), bins, 0, bins).tolist()
