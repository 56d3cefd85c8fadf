"""Tracing offenders to the dataset rows that they came from.

A tensor is recognised by its values, since copies and moves to a device leave no other trail.
Whenever two readings disagree, there is no answer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from nbcuda import scan
from nbcuda.checking.batches import Batch
from nbcuda.checking.collation import equal, rows_at
from nbcuda.report import Finding

_MAX_ELEMENTS = 2**25
_MAX_COLUMNS = 128


@dataclasses.dataclass(frozen=True)
class _Match:
    """The slots of a batch's tensor that hold offenders, and of each in turn if that is known."""

    slots: list[int]
    each: list[int] | None


def with_rows(
    finding: Finding, values: Tensor, bounds: scan.Bounds, batches: Sequence[Batch], site: Hashable
) -> Finding:
    """The finding with its dataset rows, if exactly one recent batch explains its offenders."""
    if values.numel() > _MAX_ELEMENTS:
        return finding
    readings = [(batch, r) for batch in batches for r in _readings(batch, values, bounds)]
    # A batch that has already failed here is not failing again, unless no other can be.
    fresh = [(batch, reading) for batch, reading in readings if site not in batch.blamed_at]
    readings = fresh or [(batch, reading) for batch, reading in readings if batch is batches[-1]]
    if len({(id(batch.dataset), *sorted(set(rows))) for batch, (rows, _) in readings}) != 1:
        return finding
    batch, (rows, each) = max(readings, key=lambda entry: entry[1][1] is not None)
    batch.blamed_at.add(site)
    rows = sorted(set(rows))
    each = each or rows * len(finding.offenders) * (len(rows) == 1)
    offenders = [
        dataclasses.replace(o, dataset_row=row)
        for o, row in zip(finding.offenders, each, strict=False)
    ]
    return dataclasses.replace(
        finding,
        dataset_rows=tuple(rows),
        source_rows=_in_whole_dataset(batch.dataset, rows),
        offenders=tuple(offenders) or finding.offenders,
    )


def _readings(
    batch: Batch, values: Tensor, bounds: scan.Bounds
) -> Iterator[tuple[list[int], list[int] | None]]:
    """For each tensor that the values could have come from, the rows, and each offender's."""
    for path, tensor in batch.tensors.items():
        if not batch.stacked:
            layouts = [tensor[None]]
        else:
            # Only a user's collate function can put the batch second, as `pad_sequence` does.
            dims = range(min(tensor.dim(), 2 if batch.collate else 1))
            layouts = [tensor.movedim(d, 0) for d in dims if tensor.size(d) == len(batch.rows)]
        for layout in layouts:
            match = _match(layout, values, bounds) or _match_nans(layout, values, bounds)
            rows = match and rows_at(match.slots, batch, path, layout)
            if match and rows:
                yield list(rows.values()), match.each and [rows[slot] for slot in match.each]


def _match(source: Tensor, values: Tensor, bounds: scan.Bounds) -> _Match | None:
    if not values.numel() // 2 <= source.numel() <= min(_MAX_ELEMENTS, 1024 * values.numel()):
        return None
    wide = torch.float64 if values.is_floating_point() else torch.int64
    ours = values.to(source.device, wide).flatten()
    bad = scan.offending(values, bounds).to(source.device).flatten()
    if values.is_floating_point():
        source = source.to(values.dtype)  # rounded as the values were
    theirs = source.to(wide)
    for part in _parts(theirs):
        if part.numel() == ours.numel() and _is_copy(part.reshape(len(part), -1), ours):
            each = bad.nonzero()[:, 0] // part[0].numel()
            return _Match(each.unique().tolist(), each[:100].tolist())
    # Flattened, transposed, shifted or selected by a mask: the same values, in other places.
    for part in _parts(theirs, columns=False):
        their_bad = scan.offending(part, bounds)
        same = their_bad.sum() == bad.sum() and equal(
            part[their_bad].sort()[0], ours[bad].sort()[0]
        )
        kept = ours[~bad] if bounds.ignore is None else ours[~bad & (ours != bounds.ignore)]
        if same and _contains(part.flatten(), kept):
            return _Match(their_bad.reshape(len(part), -1).any(1).nonzero()[:, 0].tolist(), None)
    return None


def _match_nans(source: Tensor, values: Tensor, bounds: scan.Bounds) -> _Match | None:
    """NaN passes through a model in its own row: the offenders fill just the rows that had one."""
    if values.shape[:1] != source.shape[:1] or not source.is_floating_point():
        return None
    bad = scan.offending(values, bounds)
    ours, theirs = (each.reshape(len(each), -1).any(1).cpu() for each in (bad, source.isnan()))
    if ours.all() or not (ours.equal(theirs) and bad.equal(values.isnan())):
        return None
    return _Match(ours.nonzero()[:, 0].tolist(), bad.nonzero()[:100, 0].tolist())


def _parts(source: Tensor, columns: bool = True) -> Iterator[Tensor]:
    """The tensor, and the slices of it that training code commonly takes."""
    yield source
    if source.dim() > 1 and source.size(1) > 1:
        yield from (source[:, 1:], source[:, :-1])
        if columns:
            yield from source[:, :_MAX_COLUMNS].unbind(1)
            yield from source[..., :_MAX_COLUMNS].unbind(-1) if source.dim() > 2 else ()


def _is_copy(part: Tensor, flat: Tensor) -> bool:
    """Equal, or equal but for an offset that is the same in every row."""
    ours = flat.view_as(part)
    if equal(ours, part):
        return True
    varied = len(part) >= 4 and len(part.unique(dim=0)) >= 4
    return varied and not ours.is_floating_point() and bool(((ours - part).diff(dim=0) == 0).all())


def _contains(whole: Tensor, part: Tensor) -> bool:
    """Whether `whole` has every value of `part`, as many times."""
    whole, (distinct, counts) = whole.sort()[0], part.unique(return_counts=True)
    available = torch.searchsorted(whole, distinct, right=True) - torch.searchsorted(
        whole, distinct
    )
    return bool((available >= counts).all())


def _in_whole_dataset(dataset: Any, rows: list[int]) -> tuple[int, ...]:
    if not isinstance(dataset, Subset):
        return ()
    while isinstance(dataset, Subset):
        dataset, rows = dataset.dataset, [int(dataset.indices[row]) for row in rows]
    return tuple(rows)
