"""The latest batches that DataLoaders handed over, each with its dataset indices."""

from __future__ import annotations

import operator
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nbcuda.checking import internals
from nbcuda.checking.location import scope

# After `y = y.cuda()` the loader's tensor is gone, so the latest batches' small tensors are copied;
# a worker's own would hold on to shared memory. Large ones are held for the newest batches only.
_MAX_BATCHES = 32
_MAX_OLDER = 10_000
_MAX_BYTES = 16 * 2**20
_NEWEST = 2
_SMALL_BYTES = 2**19


@dataclass(eq=False)
class Batch:
    """What a loader handed over. Its tensors go by their paths within it.

    Attributes:
        collate: The user's own collate function, which may have reordered the rows.
        epoch: Tells one pass over a loader from another.
        rows: The dataset indices, in the order that they were asked for.
        stacked: The tensors have a first dimension for `rows`; otherwise this is one sample.
        blamed_at: The call sites whose findings have been traced to this batch.
    """

    dataset: Any
    collate: Callable[..., Any] | None
    epoch: object
    rows: list[int]
    stacked: bool
    originals: dict[str, weakref.ref[Tensor]]
    held: dict[str, Tensor]
    blamed_at: set[Hashable] = field(default_factory=set)

    def tensors(self) -> dict[str, Tensor]:
        """Those that are still to be had. An original shows changes made in place."""
        return self.held | self._alive()

    def paths_viewed_by(self, values: Tensor) -> list[str]:
        start = values.data_ptr()
        return [
            path
            for path, tensor in self._alive().items()
            if tensor.device == values.device and 0 <= start - tensor.data_ptr() < tensor.nbytes
        ]

    def _alive(self) -> dict[str, Tensor]:
        return {path: t for path, ref in self.originals.items() if (t := ref()) is not None}


class RecentBatches:
    """The latest batches, and any older one that the user's code still holds."""

    def __init__(self) -> None:
        self._latest: deque[Batch] = deque()
        self._older: list[Batch] = []
        self._prune_at = _MAX_BATCHES

    def all(self) -> list[Batch]:
        return [*filter(Batch.tensors, self._older), *self._latest]

    def clear(self) -> None:
        self._latest.clear()
        self._older.clear()

    def add(
        self, dataset: Any, collate: Callable[..., Any] | None, epoch: object, index: Any, data: Any
    ) -> None:
        stacked = isinstance(index, list | tuple) or getattr(index, "ndim", 0) > 0
        try:
            rows = [operator.index(row) for row in (index if stacked else [index])]
        except TypeError:
            return  # keys that are not row numbers
        with internals.unobserved():
            tensors = dict(tensors_in(data))
            held = {k: t.clone() if t.nbytes <= _SMALL_BYTES else t for k, t in tensors.items()}
        originals = {path: weakref.ref(tensor) for path, tensor in tensors.items()}
        self._latest.append(Batch(dataset, collate, epoch, rows, stacked, originals, held))
        self._let_go()

    def _let_go(self) -> None:
        past = list(self._latest)[:-_NEWEST]
        for batch in past[-1:]:
            batch.held = {k: t for k, t in batch.held.items() if t.nbytes <= _SMALL_BYTES}
        size = sum(tensor.nbytes for batch in past for tensor in batch.held.values())
        if size > _MAX_BYTES or len(self._latest) > _MAX_BATCHES:
            self._older.append(self._latest.popleft())
            self._older[-1].held = {}
        if len(self._older) > self._prune_at:
            self._older = list(filter(Batch.tensors, self._older))[-_MAX_OLDER:]
            self._prune_at = 2 * len(self._older) + _MAX_BATCHES


def tensors_in(data: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    if isinstance(data, Tensor):
        if internals.readable(data) and data.numel():
            yield path, data
    elif depth:
        for name, member in scope.members(path, tuple(data) if isinstance(data, tuple) else data):
            yield from tensors_in(member, name, depth - 1)
