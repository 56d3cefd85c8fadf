"""Recognising a batch's tensor in an operator's argument.

Copies and moves to a device leave no trail, so this goes by the values. The looser a kind of match
is, the more of them must agree.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nbcuda import scan

WHOLE, PART, LOOSE = range(3)
_MAX_COLUMNS = 128
_ENOUGH = 16  # values whose agreeing in any order is no coincidence


@dataclass(frozen=True)
class Match:
    """The slots of a batch that hold offenders, and the slot of each in turn if that is known."""

    closeness: int
    slots: list[int]
    each: list[int] | None = None


class Argument:
    """The values at fault, scanned and moved once however many batches they are compared with."""

    def __init__(self, values: Tensor, bounds: scan.Bounds) -> None:
        self.values, self.bounds = values, bounds
        self.bad = scan.offending(values, bounds)
        self._moved: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def flat_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The values in 64 bits, and which of them offend."""
        if device not in self._moved:
            wide = torch.float64 if self.values.is_floating_point() else torch.int64
            moved = self.values.to(device, wide)
            self._moved[device] = moved.flatten(), self.bad.to(device).flatten()
        return self._moved[device]


def match(source: Tensor, argument: Argument, *, is_view: bool) -> Match | None:
    """How the values may have come from `source`, whose first dimension is the batch's.

    With `is_view` they are known to, and only the place is in question.
    """
    values, bounds, bad = argument.values, argument.bounds, argument.bad
    if not values.numel() // 2 <= source.numel() <= 4096 * values.numel():
        return _nan_rows(source, values, bad)
    ours, flags = argument.flat_on(source.device)
    # Floats are rounded as the values were.
    theirs = (source.to(values.dtype) if values.is_floating_point() else source).to(ours.dtype)
    return (
        _in_order(theirs, ours, flags, is_view)
        or _in_any_order(theirs, ours, flags, bounds, is_view)
        or _nan_rows(source, values, bad)
    )


def equal(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape hold the same values, NaN included."""
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _in_order(source: Tensor, ours: Tensor, bad: Tensor, is_view: bool) -> Match | None:
    def found(closeness: int, width: int, first: int = 0) -> Match:
        each = first + bad.nonzero()[:, 0] // width
        return Match(closeness, each.unique().tolist(), each[:100].tolist())

    parts = [part.reshape(len(part), -1) for part in _parts(source) if part.numel() == len(ours)]
    for part in parts:
        if equal(part, ours.view_as(part)):
            return found(WHOLE if len(ours) == source.numel() else PART, part.size(1))
    rows = source.reshape(len(source), -1)
    count, rest = divmod(len(ours), rows.size(1))
    if not rest and count < len(rows) and (is_view or len(ours) >= 4):  # a micro-batch
        chunks = enumerate(rows.split(count))
        starts = [n * count for n, c in chunks if len(c) == count and equal(c.flatten(), ours)]
        if len(starts) == 1:
            return found(PART, rows.size(1), starts[0])
    shifted = (part for part in parts if _is_shifted(part, ours.view_as(part)))
    return next((found(LOOSE, part.size(1)) for part in shifted), None)


def _parts(source: Tensor, columns: bool = True) -> Iterator[Tensor]:
    """The tensor, and the slices of it that training code commonly takes."""
    yield source
    if source.dim() > 1 and source.size(1) > 1:
        yield from (source[:, 1:], source[:, :-1])
        if columns:
            yield from source[:, :_MAX_COLUMNS].unbind(1)
            yield from source[..., :_MAX_COLUMNS].unbind(-1) if source.dim() > 2 else ()


def _is_shifted(part: Tensor, ours: Tensor) -> bool:
    """Equal but for an offset that is the same in every row. Any two even counts would be."""
    if ours.is_floating_point() or len(part) < 4 or len(part.diff(dim=0).unique(dim=0)) < 3:
        return False
    return bool(((ours - part).diff(dim=0) == 0).all())


def _in_any_order(
    source: Tensor, ours: Tensor, bad: Tensor, bounds: scan.Bounds, is_view: bool
) -> Match | None:
    """Transposed, shifted or selected by a mask: the same offenders, and no other new value."""
    good = ours[~bad] if bounds.ignore is None else ours[~bad & (ours != bounds.ignore)]
    # Distinct values in another order may just as well have been looked up in a table.
    if not is_view and (len(ours) < _ENOUGH or len(ours.unique()) == len(ours) == source.numel()):
        return None
    for part in _parts(source, columns=False):
        theirs = scan.offending(part, bounds)
        same = theirs.sum() == bad.sum() and equal(part[theirs].sort()[0], ours[bad].sort()[0])
        if same and _contains(part.flatten(), good):
            return Match(LOOSE, _slots(theirs).nonzero()[:, 0].tolist())
    return None


def _contains(whole: Tensor, part: Tensor) -> bool:
    """Whether `whole` has every value of `part`, as many times."""
    whole, (distinct, counts) = whole.sort()[0], part.unique(return_counts=True)
    first, end = (torch.searchsorted(whole, distinct, right=right) for right in (False, True))
    return bool((end - first >= counts).all())


def _nan_rows(source: Tensor, values: Tensor, bad: Tensor) -> Match | None:
    """NaN passes through a model in its own row: the offenders fill just the rows that had one."""
    if values.shape[:1] != source.shape[:1] or not source.is_floating_point():
        return None
    ours, theirs = _slots(bad).cpu(), _slots(source.isnan()).cpu()
    if ours.all() or not (ours.equal(theirs) and bad.equal(values.isnan())):
        return None
    return Match(LOOSE, ours.nonzero()[:, 0].tolist(), bad.nonzero()[:100, 0].tolist())


def _slots(mask: Tensor) -> Tensor:
    return mask.reshape(len(mask), -1).any(1)
