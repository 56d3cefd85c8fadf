"""Summing up the tensors, arrays and columns around a fault, as evidence."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbcuda.checking import internals
from nbcuda.diagnosis import Array
from nbcuda.report import Finding

# Evidence is gathered once a fault has been found, on whatever memory is left.
_MAX_READ = 2**20
_MAX_LISTED = 1024
_MAX_COLUMNS = 60


def arrays_in(name: str, value: Any) -> Iterator[Array]:
    """The value as one array, or a data frame as several. Nothing for any other value."""
    kind, pandas = type(value), sys.modules.get("pandas")
    if pandas and kind is pandas.DataFrame:
        for label, column in list(value.items())[:_MAX_COLUMNS]:
            yield from arrays_in(f"{name}[{label!r}]", column)
    elif pandas and kind is pandas.Series:
        for array in arrays_in(name, value.to_numpy()):
            yield dataclasses.replace(array, tabular=True)
    elif issubclass(kind, np.ndarray) and value.dtype.kind in "biuf":
        array = Array(name=name, shape=value.shape, dtype=value.dtype.name)
        yield _measured(array, value.copy()) if 0 < value.size <= _MAX_READ else array
    elif kind is list and 1 < len(value) <= _MAX_READ and all(type(v) is int for v in value):
        yield _measured(Array(name=name, shape=(len(value),), dtype="int"), value)
    elif issubclass(kind, Tensor) and internals.readable(value):
        dtype = str(value.dtype).removeprefix("torch.")
        array = Array(name=name, shape=tuple(value.shape), dtype=dtype)
        yield _measured(array, value.detach()) if 0 < value.numel() <= _MAX_READ else array


def _measured(array: Array, data: Any) -> Array:
    # torch lacks reductions for its rarer dtypes. The shape is then all the evidence.
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        values = data if isinstance(data, Tensor) else torch.as_tensor(data, device="cpu")
        rows = values.reshape(len(values) if values.dim() else 1, -1)
        if values.is_floating_point():
            missing = values.isnan()
            least = values.masked_fill(missing, math.inf).min().item()
            most = values.masked_fill(missing, -math.inf).max().item()
            facts: dict[str, Any] = {"has_nan": bool(missing.any())}
            blank = rows == -math.inf
        else:
            distinct = values.long().unique()
            least, most = distinct[0].item(), distinct[-1].item()
            listed = values.flatten().tolist() if values.numel() <= _MAX_LISTED else []
            facts = {
                "distinct": len(distinct),
                "values": tuple(listed),
                "full_rows": _all(rows == 1),
            }
            blank = rows == 0
        return dataclasses.replace(array, least=least, most=most, blank_rows=_all(blank), **facts)
    return array


def _all(rows: Tensor) -> frozenset[int]:
    return frozenset(rows.all(1).nonzero()[:_MAX_LISTED, 0].tolist())


def value_counts(values: Tensor, finding: Finding) -> Counter[float]:
    """How often each value occurs among the first million, and which ones offend after those."""
    while values.dim() and values.numel() > _MAX_READ:
        rows = _MAX_READ // values[0].numel()
        values = values[:rows] if rows else values[0]
    wide = values.double() if values.is_floating_point() else values.long()
    distinct, counts = wide[~wide.isnan()].unique(return_counts=True)
    if len(distinct) > 2 * _MAX_LISTED:  # the ends say the most
        distinct, counts = (
            torch.cat([t[:_MAX_LISTED], t[-_MAX_LISTED:]]) for t in (distinct, counts)
        )
    found = Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
    if finding.ignored is not None:
        found.pop(int(finding.ignored), None)
    return found


def offending_rows(values: Tensor, finding: Finding) -> Sequence[Sequence[float]]:
    """The first runs along the last dimension that hold offenders, cut short if they are long."""
    starts = dict.fromkeys(each.position[:-1] for each in finding.offenders if each.position)
    return [values[start][:65536].tolist() for start in list(starts)[:4]]
