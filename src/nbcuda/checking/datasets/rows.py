"""Tracing offenders to the dataset rows that they came from. In doubt, there is no answer."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from nbcuda import scan
from nbcuda.checking.datasets import matching
from nbcuda.checking.datasets.batches import Batch
from nbcuda.checking.datasets.collation import rows_at
from nbcuda.report import Finding

_MAX_ELEMENTS = 2**25
_MAX_COMPARED = 512


@dataclasses.dataclass(frozen=True)
class _Reading:
    """One way in which the values may have come from a batch."""

    batch: Batch
    closeness: int
    rows: tuple[int, ...]
    each: list[int] | None


def with_rows(
    finding: Finding, values: Tensor, bounds: scan.Bounds, batches: Sequence[Batch], site: Hashable
) -> tuple[Finding, Any]:
    """The finding with its dataset rows, and that dataset; or as it was, and None."""
    holders = [batch for batch in batches if batch.paths_viewed_by(values)]
    candidates = holders or batches
    if values.numel() > _MAX_ELEMENTS or len(candidates) > _MAX_COMPARED:
        return finding, None
    argument = matching.Argument(values, bounds)
    readings = [each for batch in candidates for each in _readings(batch, argument)]
    reading = _choose(readings, site, candidates[-1])
    if reading is None:
        return finding, None
    reading.batch.blamed_at.add(site)
    rows, dataset = reading.rows, reading.batch.dataset
    each = reading.each or rows * len(finding.offenders) * (len(rows) == 1)
    pairs = zip(finding.offenders, each, strict=False)
    offenders = tuple(dataclasses.replace(offender, dataset_row=row) for offender, row in pairs)
    traced = dataclasses.replace(
        finding,
        dataset_rows=rows,
        source_rows=_in_whole_dataset(dataset, rows),
        offenders=offenders or finding.offenders,
    )
    return traced, dataset


def _choose(readings: list[_Reading], site: Hashable, newest: Batch) -> _Reading | None:
    closest = min((each.closeness for each in readings), default=None)
    readings = [each for each in readings if each.closeness == closest]
    # A batch that has already failed here is not failing again, unless no other can be.
    fresh = [each for each in readings if site not in each.batch.blamed_at]
    readings = fresh or [each for each in readings if each.batch is newest]
    if readings and closest == matching.WHOLE and len({id(r.batch.dataset) for r in readings}) == 1:
        # Equal batches fail alike, so of those that one pass has fetched, the first is at hand.
        first = next(r.batch for r in readings if r.batch.epoch == readings[-1].batch.epoch)
        readings = [each for each in readings if each.batch is first]
    agreed = len({(id(each.batch.dataset), each.rows) for each in readings}) == 1
    return max(readings, key=lambda each: each.each is not None) if agreed else None


def _readings(batch: Batch, argument: matching.Argument) -> Iterator[_Reading]:
    viewed = batch.paths_viewed_by(argument.values)
    for path, tensor in batch.tensors().items():
        if (viewed and path not in viewed) or tensor.numel() > _MAX_ELEMENTS:
            continue
        for layout in _layouts(batch, tensor):
            match = matching.match(layout, argument, is_view=bool(viewed))
            if match and (rows := rows_at(match.slots, batch, path, layout)):
                each = match.each and [rows[slot] for slot in match.each]
                yield _Reading(batch, match.closeness, tuple(sorted(set(rows.values()))), each)


def _layouts(batch: Batch, tensor: Tensor) -> list[Tensor]:
    """The tensor with the batch's dimension first, in each way that may be right."""
    if not batch.stacked:
        return [tensor[None]]
    # Only a user's collate function can put the batch second, as `pad_sequence` does.
    dims = range(min(tensor.dim(), 2 if batch.collate else 1))
    return [tensor.movedim(dim, 0) for dim in dims if tensor.size(dim) == len(batch.rows)]


def _in_whole_dataset(dataset: Any, rows: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(dataset, Subset):
        return ()
    while isinstance(dataset, Subset):
        dataset, rows = dataset.dataset, [int(dataset.indices[row]) for row in rows]
    return tuple(rows)
