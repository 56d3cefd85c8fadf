"""Pointing to `%%cudacheck` when an assert has fired in the notebook itself."""

from __future__ import annotations

import contextlib
import sys

from nbcuda import diagnosis, state

_AFTER_FAILURE = (
    "nbcuda: an error like this ruins the kernel's CUDA context, and often blames the wrong line.\n"
    "To find the cause, put `%%cudacheck --replay` at the top of this cell and run it again."
)
_ON_LOAD = (
    "nbcuda: an earlier error has ruined the kernel's CUDA context, and its GPU tensors are lost.\n"
    "To find the cause, put `%%cudacheck --replay` at the top of the cell that failed and run it."
)


class Hints:
    """Speaks once for each failure, however many nested cells it ends."""

    def __init__(self) -> None:
        self._last: BaseException | None = None

    def loaded(self) -> None:
        if state.context_is_dead():
            print(_ON_LOAD, file=sys.stderr)

    def cell_ended(self, error: BaseException | None) -> None:
        if error is not self._last and _is_from_device(error):
            print(_AFTER_FAILURE, file=sys.stderr)
        self._last = error


def _is_from_device(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        with contextlib.suppress(Exception):  # the user's own `__str__` may fail
            if diagnosis.is_device_error(str(error)):
                return True
        error = error.__cause__ or error.__context__
    return False
