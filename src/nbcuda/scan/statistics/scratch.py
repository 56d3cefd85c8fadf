"""Working memory that is used again for each piece of a tensor.

malloc tends to give a freed block of this size back to the system, and faulting it in anew for
every piece takes longer than all of the arithmetic.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


class Scratch:
    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] | None = None

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Reuse memory within this context. Outside it, each copy is a new tensor."""
        self._buffers = {}
        try:
            yield
        finally:
            self._buffers = None

    def copy(self, purpose: str, flat: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy to write to, which lasts until the next one for the same purpose."""
        buffers = {} if self._buffers is None else self._buffers
        if purpose in buffers and flat.dim() == 1 and len(flat) <= len(buffers[purpose]):
            return buffers[purpose][: len(flat)].copy_(flat)
        made = flat.to(dtype, copy=True)
        if flat.dim() == 1:
            buffers[purpose] = made
        return made
