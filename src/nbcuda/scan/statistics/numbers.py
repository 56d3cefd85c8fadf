"""Arithmetic that neither rounds an integer nor overflows, whatever the dtype.

Integers are worked on as their int64 keys, and everything else as float64.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from nbcuda.scan.bounds import Number
from nbcuda.scan.formatting import format_value
from nbcuda.scan.keys import FloatScale, IntegerScale, Span, scale_of
from nbcuda.scan.statistics.scratch import Scratch

_LOW_BITS = 2**32 - 1
# Squares and sums of float64 values are safe while the exponent stays within this.
_SAFE_EXPONENT = 400


class Integers:
    def __init__(self, scale: IntegerScale) -> None:
        self.scale, self.scratch = scale, Scratch()

    def widen(self, piece: Tensor) -> Tensor:
        return self.scale.keys(piece)

    def key(self, wide: Number) -> int:
        return int(wide)

    def wide(self, key: int) -> Number:
        return key

    def total(self, wide: Tensor, largest: Number) -> Fraction:
        high, low = torch.stack(((wide >> 32).sum(), (wide & _LOW_BITS).sum())).tolist()
        return Fraction((high << 32) + low - self.scale.shift * wide.numel())

    def centre(self, mean: Fraction) -> Number:
        return round(mean)

    def deviations(self, wide: Tensor, centre: Number, largest: Number) -> tuple[Tensor, int]:
        """Distances from `centre` as float64, and the power of two that is their unit."""
        # In halves, since the difference of two int64 values may not be one.
        high, low = divmod(int(centre) + self.scale.shift, 2**32)
        upper = ((wide >> 32) - high).double().mul_(2.0**32)
        return upper.add_((wide & _LOW_BITS) - low), 0

    def finest_power(self, span: Span) -> int:
        return max(span.size.bit_length() - 8, 0)

    def cell(self, key: int, power: int) -> int:
        return key >> power

    def cells(self, wide: Tensor, power: int, first: int) -> Tensor:
        return (wide >> power).sub_(first)

    def cell_start(self, cell: int, power: int) -> int:
        return cell << power


class Floats:
    def __init__(self, scale: FloatScale) -> None:
        self.scale, self.scratch = scale, Scratch()

    def widen(self, piece: Tensor) -> Tensor:
        if not piece.is_complex():
            return self.scratch.copy("wide", piece, torch.float64)
        piece = piece.to(torch.complex128)
        return piece.abs().masked_fill_(piece.isnan(), math.nan)  # or |inf + nan j| would be inf

    def key(self, wide: Number) -> int:
        return self.scale.ceil(wide)

    def wide(self, key: int) -> Number:
        return self.scale.value(key)

    def total(self, wide: Tensor, largest: Number) -> Fraction:
        unit = _unit(largest)
        return (
            Fraction((_shift(self._working(wide), -unit) if unit else wide).sum().item())
            * Fraction(2) ** unit
        )

    def centre(self, mean: Fraction) -> Number:
        return float(mean)

    def deviations(self, wide: Tensor, centre: Number, largest: Number) -> tuple[Tensor, int]:
        unit = _unit(largest)
        return _shift(self._working(wide), -unit).sub_(math.ldexp(centre, -unit)), unit

    def finest_power(self, span: Span) -> int:
        low, high = map(self.scale.value, span)
        extent = max(high / 256 - low / 256, math.ulp(low), math.ulp(high))
        return math.frexp(extent)[1] - 1

    def cell(self, key: int, power: int) -> int:
        return Fraction(self.scale.value(key)) // Fraction(2) ** power

    def cells(self, wide: Tensor, power: int, first: int) -> Tensor:
        # Scaled down, a tiny negative value would underflow to zero, which is in the next cell.
        working = self._working(wide)
        scaled = _shift(working.floor_() if power >= 0 else working, -power)
        return self.scratch.copy("cells", scaled.floor_().sub_(first), torch.int64)

    def cell_start(self, cell: int, power: int) -> int:
        return self.scale.ceil(math.ldexp(cell, power))

    def _working(self, wide: Tensor) -> Tensor:
        return self.scratch.copy("working", wide, torch.float64)


Numbers = Integers | Floats
"""A cell is a bin of a grid whose width is ``2 ** power``: the one width that divides exactly."""


def numbers_of(dtype: torch.dtype) -> Numbers:
    """A complex number counts as its magnitude."""
    scale = scale_of(torch.float64 if dtype.is_complex else dtype)
    return Floats(scale) if isinstance(scale, FloatScale) else Integers(scale)


def exact_text(value: complex, dtype: torch.dtype) -> str:
    """The shortest text that reads back as an element of a tensor."""
    if dtype is torch.bool:
        return str(bool(value))
    if dtype.is_complex:
        real, imaginary = (exact_text(part, dtype.to_real()) for part in (value.real, value.imag))
        return f"{real}{'' if imaginary.startswith('-') else '+'}{imaginary}j"
    if dtype is torch.float32 or (dtype.is_floating_point and value == 0):
        # As `format_value` would, but fast enough for a screenful, and keeping a zero's sign.
        return repr(float(np.format_float_scientific(np.float32(value.real))))
    return _remembered_text(value.real, dtype)


_remembered_text = functools.lru_cache(maxsize=4096, typed=True)(format_value)


def _unit(largest: Number) -> int:
    exponent = math.frexp(largest)[1]
    return exponent if abs(exponent) > _SAFE_EXPONENT else 0


def _shift(wide: Tensor, power: int) -> Tensor:
    """Multiply in place by ``2 ** power``, even where that factor is too large for a float."""
    if abs(power) > _SAFE_EXPONENT:
        return wide.mul_(math.ldexp(1, power // 2)).mul_(math.ldexp(1, power - power // 2))
    return wide.mul_(math.ldexp(1, power)) if power else wide
