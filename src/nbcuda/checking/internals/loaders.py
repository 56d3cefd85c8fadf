"""Learning which dataset indices each batch of a DataLoader was made from."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, dataloader

# Given the dataset, the collate function (None if torch's own), a token of the epoch, the
# sampler's item, and the batch.
OnBatch = Callable[[Any, Callable[..., Any] | None, object, Any, Any], None]

_TORCHS_OWN = (dataloader.default_collate, dataloader.default_convert)


@contextlib.contextmanager
def watching_loaders(on_batch: OnBatch) -> Iterator[None]:
    """Call `on_batch` as any loader of a map-style dataset hands over a batch."""
    base: Any = dataloader._BaseDataLoaderIter
    next_index, next_batch = base._next_index, base.__next__
    # For each iterator, the indices that are being fetched, by their number in the workers' queue.
    pending: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()
    epochs: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

    def _next_index(self: Any) -> Any:
        index = next_index(self)
        number = getattr(self, "_send_idx", 0)
        if number == 0:  # a new epoch of persistent workers abandons what was under way
            pending.pop(self, None)
        pending.setdefault(self, {})[number] = index
        return index

    def __next__(self: Any) -> Any:
        __tracebackhide__ = True
        try:
            batch = next_batch(self)
        finally:
            asked, waiting = pending.get(self, {}), getattr(self, "_task_info", ())
            done = [asked.pop(number) for number in list(asked) if number not in waiting]
        if self._num_yielded == 1:
            epochs.pop(self, None)
        if len(done) == 1 and not isinstance(self._dataset, IterableDataset):
            collate = None if self._collate_fn in _TORCHS_OWN else self._collate_fn
            on_batch(self._dataset, collate, epochs.setdefault(self, object()), done[0], batch)
        return batch

    base._next_index, base.__next__ = _next_index, __next__
    try:
        yield
    finally:
        base._next_index, base.__next__ = next_index, next_batch


def fetch_alone(dataset: Any, collate: Callable[..., Any], row: int) -> Any:
    """The batch that a loader would make of one row."""
    kind = dataloader._DatasetKind
    return kind.create_fetcher(kind.Map, dataset, True, collate, False).fetch([row])
