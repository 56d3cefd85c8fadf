"""Walks a tensor of any strides without copying it whole or repeating what it broadcasts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

PIECE = 2**19
"""Elements handled at once. At 4 MiB of keys, a scan's temporaries stay well below 64 MiB."""


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a non-empty tensor in which each broadcast dimension has size 1."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of at most `PIECE` elements that cover a tensor in row-major order."""
    if tensor.numel() <= PIECE:
        yield tensor
        return
    rows = tensor.shape[0]
    step = PIECE // (tensor.numel() // rows)
    if step:
        for start in range(0, rows, step):
            yield tensor.narrow(0, start, min(step, rows - start))
    else:
        for row in range(rows):
            yield from pieces(tensor.select(0, row))


def coalesce(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs that give the same elements in order, innermost first."""
    dims: list[tuple[int, int]] = []
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if size == 1:
            continue
        if dims and stride == dims[-1][0] * dims[-1][1]:
            dims[-1] = (dims[-1][0] * size, dims[-1][1])
        else:
            dims.append((size, stride))
    return dims


def unravel(index: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The position of the element that has a row-major index."""
    position = []
    for size in reversed(shape):
        index, coordinate = divmod(index, size)
        position.append(coordinate)
    return tuple(reversed(position))
