"""Causes that show in an index's bits."""

from __future__ import annotations

import math
import struct

from nbcuda.diagnosis.causes.ranking import CERTAIN, FAIR, LIKELY, STRONG, Verdict, cause
from nbcuda.diagnosis.evidence import Evidence


def _farthest(e: Evidence) -> int:
    return int(max(e.bad, key=abs, default=0))


def _is_cast_nan(value: int) -> bool:
    """NaN and the infinities cast to an integer type's extremes, give or take a later offset."""
    return any(abs(abs(value) - 2**bits) <= 2**16 for bits in (31, 63)) and value != 2**31 - 1


def _is_ordinary(value: float) -> bool:
    return value == 0 or not math.isfinite(value) or 1e-12 < abs(value) < 1e8


def _read_as_something_else(value: int) -> str | None:
    """What the bits look like, if they look like anything."""
    raw = (value % 2**64).to_bytes(8, "little")
    if abs(value) < 2**31:
        raw = raw[:4]
    if len(set(raw)) == 1 or raw[:4] in (b"\xef\xbe\xad\xde", b"\x0d\xf0\xad\xba"):
        return f"the fill pattern 0x{raw[::-1].hex()}"
    singles = struct.unpack(f"<{len(raw) // 4}f", raw)
    if all(map(math.isnan, singles)) and len(singles) == 2:
        return "two float32 NaNs"
    if all(map(_is_ordinary, singles)) and singles[0]:
        return f"the float32 value{'s' * (len(singles) - 1)} " + " and ".join(
            f"{v:.4g}" for v in singles
        )
    if len(raw) == 8 and _is_ordinary(double := struct.unpack("<d", raw)[0]):
        return f"the float64 value {double:.4g}"
    if value >> 40 in (0x55, 0x56, 0x7E, 0x7F) and value % 8 == 0:
        return "a memory address"
    return None


@cause("garbage_index")
def garbage_index(e: Evidence) -> Verdict | None:
    """The index holds stale memory, or NaN that was cast to an integer."""
    value = _farthest(e)
    if abs(value) < 2**29:
        return None
    fix = (
        f"find what leaves part of {e.name} unwritten, such as `torch.empty`, or a top-k, sort or "
        "custom kernel that met NaN; `--trace` shows where it was made"
    )
    if _is_cast_nan(value):
        return Verdict(
            CERTAIN,
            f"{value} is what NaN or an infinity becomes when cast to an integer",
            f"find the missing value or the division that feeds {e.name}; `--trace` shows the line",
        )
    if looks := _read_as_something_else(value):
        return Verdict(
            CERTAIN if abs(value) >= 2**31 else STRONG - 0.05,
            f"the bits of {value} are {looks}",
            fix,
        )
    return Verdict(
        STRONG if abs(value) > 2**44 else FAIR, f"{value} is far beyond any real index", fix
    )


@cause("nan_input")
def nan_cast_to_integer(e: Evidence) -> Verdict | None:
    """A missing value in the data was cast to an integer."""
    value = _farthest(e)
    if not _is_cast_nan(value):
        return None
    holder = next((array.name for array in e.arrays if array.has_nan), None)
    return Verdict(
        STRONG if holder else FAIR,
        f"`{holder}` holds NaN" if holder else "the cast may have been given NaN from the data",
        "drop or fill the missing values before they are turned into indices",
    )


@cause("integer_overflow")
def integer_overflow(e: Evidence) -> Verdict | None:
    """The values passed through an integer type too narrow for them, and wrapped."""
    negative = [int(value) for value in e.bad if value < 0]
    if not negative or _is_cast_nan(negative[0]):
        return None
    for bits in (8, 16, 32):
        if negative[0] < -(2 ** (bits - 1)):
            continue
        narrow = next((a.name for a in e.arrays if a.dtype == f"int{bits}"), None)
        fits = negative[-1] + 2**bits < e.size
        is_marker = negative in ([-1], [-100], [-999])
        if fits and (narrow or not is_marker):
            weight = CERTAIN if narrow or bits > 8 else LIKELY + 0.02
        elif (narrow or bits == 32) and negative[0] < -(2 ** (bits - 2)) and not is_marker:
            weight = STRONG
        else:
            continue
        return Verdict(
            weight,
            f"{negative[0]} is what {negative[0] + 2**bits} becomes in int{bits}"
            + (f", the type of `{narrow}`" if narrow else ""),
            f"store and compute the values as int{max(2 * bits, 32)}, starting again from the "
            "original data",
        )
    return None
