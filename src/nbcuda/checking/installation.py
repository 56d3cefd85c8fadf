"""The changes to the process that guards share, since there is one dispatcher."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nbcuda._imports import when_imported
from nbcuda.checking import internals
from nbcuda.checking.interception import Interception

if TYPE_CHECKING:
    from nbcuda.checking.session import Guard

_COMPILE_WARNING = (
    "functions under `torch.compile` ran eagerly so that they could be checked; "
    "the compiled kernels were not tested"
)


class _Installation:
    """In place from the first guard's start to the last one's stop. The newest observes."""

    def __init__(self, first: Guard) -> None:
        self.guards = [first]
        with contextlib.ExitStack() as cleanup:
            self.interception = cleanup.enter_context(contextlib.closing(Interception(first)))
            cleanup.enter_context(self._watching_threads())
            cleanup.enter_context(self._compiling_eagerly())
            cleanup.enter_context(internals.watching_loaders(self._batch_loaded))
            self.close = cleanup.pop_all().close

    def _batch_loaded(self, *batch: Any) -> None:
        for newest in self.guards[-1:]:
            newest.recent.add(*batch)

    @contextlib.contextmanager
    def _watching_threads(self) -> Iterator[None]:
        previous = threading.excepthook

        def hook(arguments: threading.ExceptHookArgs) -> None:
            for newest in self.guards[-1:]:
                newest.thread_ended(arguments.exc_value)
            previous(arguments)

        threading.excepthook = hook
        try:
            yield
        finally:
            if threading.excepthook is hook:
                threading.excepthook = previous

    @contextlib.contextmanager
    def _compiling_eagerly(self) -> Iterator[None]:
        def note() -> None:
            self.interception.observer.warn(_COMPILE_WARNING)

        # Importing the compiler takes seconds, which a run that has no use for it is spared.
        with (
            contextlib.ExitStack() as undo,
            when_imported("torch._dynamo", lambda: undo.callback(internals.compile_eagerly(note))),
        ):
            yield


_lock = threading.Lock()
_installation: _Installation | None = None


@contextlib.contextmanager
def observing(guard: Guard) -> Iterator[None]:
    """Send what the checks see to `guard`, installing them if need be."""
    global _installation
    with _lock:
        if _installation is None:
            _installation = _Installation(guard)
        else:
            _installation.guards.append(guard)
            _installation.interception.observer = guard
        shared = _installation
    try:
        yield
    finally:
        with _lock:
            shared.guards.remove(guard)
            if shared.guards:
                shared.interception.observer = shared.guards[-1]
                shared.guards[-1].absorb(guard)
            else:
                _installation = None
                shared.close()
