"""The latest batches that DataLoaders handed over, each with its dataset indices."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nbcuda.checking import internals, scope

# A trainer may fetch many batches ahead. Small tensors are copied, since a worker's would hold on
# to shared memory; large ones are kept only for the newest batches, which the user holds anyway.
_MAX_BATCHES = 32
_MAX_BYTES = 16 * 2**20
_NEWEST = 2
_SMALL_BYTES = 2**19


@dataclass
class Batch:
    """A batch's tensors, by their paths within it.

    Attributes:
        rows: The dataset indices, in the order that they were asked for.
        stacked: The tensors have a first dimension for `rows`; otherwise this is one sample.
        collate: The user's own collate function, which may have reordered the rows.
        blamed_at: The call sites whose findings have been traced to this batch.
    """

    dataset: Any
    collate: Callable[..., Any] | None
    rows: list[int]
    stacked: bool
    tensors: dict[str, Tensor]
    blamed_at: set[Hashable] = field(default_factory=set)


class RecentBatches:
    def __init__(self) -> None:
        self.batches: deque[Batch] = deque(maxlen=_MAX_BATCHES)

    def add(self, dataset: Any, collate: Callable[..., Any] | None, index: Any, data: Any) -> None:
        stacked = isinstance(index, list | tuple) or getattr(index, "ndim", 0) > 0
        try:
            rows = [operator.index(row) for row in (index if stacked else [index])]
        except TypeError:
            return  # keys that are not row numbers
        with internals.unobserved():
            tensors = {
                path: tensor.clone() if tensor.nbytes <= _SMALL_BYTES else tensor.detach()
                for path, tensor in tensors_in(data)
            }
        self.batches.append(Batch(dataset, collate, rows, stacked, tensors))
        older = list(self.batches)[:-_NEWEST]
        for batch in older[-1:]:
            batch.tensors = {k: t for k, t in batch.tensors.items() if t.nbytes <= _SMALL_BYTES}
        if sum(t.nbytes for batch in older for t in batch.tensors.values()) > _MAX_BYTES:
            self.batches.popleft()


def tensors_in(data: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    if isinstance(data, Tensor):
        if internals.readable(data) and data.numel():
            yield path, data
    elif depth:
        for name, member in scope.members(path, tuple(data) if isinstance(data, tuple) else data):
            yield from tensors_in(member, name, depth - 1)
