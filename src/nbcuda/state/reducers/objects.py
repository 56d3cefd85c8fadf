"""Ordinary instances, and the standard library's objects that pickle refuses."""

from __future__ import annotations

import functools
import io
import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any

from nbcuda.state.errors import Unmovable
from nbcuda.state.reducers.table import Reduction, reduces, set_attributes
from nbcuda.state.transfer import loading

if TYPE_CHECKING:
    from nbcuda.state.transfer.packer import Packer

_LIVE = {
    "builtins.generator": "a generator",
    "builtins.coroutine": "a coroutine",
    "builtins.async_generator": "a generator",
    "threading.Thread": "a thread",
    "multiprocessing.process.BaseProcess": "a process",
    "subprocess.Popen": "a process",
    "_socket.socket": "a socket",
    "asyncio.events.AbstractEventLoop": "an event loop",
    "tqdm.std.tqdm": "a progress bar",
    "ipywidgets.widgets.widget.Widget": "a widget",
    "torch.utils.data.dataloader._BaseDataLoaderIter": "a running DataLoader iterator",
    "nbcuda.state.errors.Placeholder": "an object that stayed in the notebook",
}


@functools.lru_cache(maxsize=1024)
def is_live(cls: type) -> bool:
    """Whether instances belong to their process, and are never copied."""
    return any(f"{base.__module__}.{base.__qualname__}" in _LIVE for base in cls.__mro__)


def _refuse(type_name: str, what: str) -> None:
    @reduces(type_name)
    def refuse(packer: Packer, obj: object) -> Reduction:
        raise Unmovable(what)


for _entry in _LIVE.items():
    _refuse(*_entry)


def reduce_instance(obj: Any) -> Reduction:
    cls: Any = type(obj)
    reduction = cls.__reduce_ex__(obj, 5)
    if isinstance(reduction, str):
        if getattr(obj, "__module__", None) == "__main__":
            raise Unmovable(f"an object of type `{cls.__name__}`")
        return reduction
    build, args, state, items, pairs, setter = (*reduction, None, None, None, None)[:6]
    if setter is None and not hasattr(cls, "__setstate__"):
        if isinstance(obj, dict) and getattr(obj, "__dict__", None) is obj:
            state, setter = (), _use_as_attributes
        elif hasattr(cls, "__getattr__"):
            # Pickle would ask the empty instance for `__setstate__`, and wrappers then recurse.
            setter = set_attributes
    return build, args, state, items, pairs, setter


def _use_as_attributes(mapping: Any, state: object) -> None:
    object.__setattr__(mapping, "__dict__", mapping)


@reduces("IPython.core.interactiveshell.InteractiveShell")
def _reduce_shell(packer: Packer, shell: object) -> Reduction:
    return loading.current_shell, ()


@reduces("builtins.BaseException")
def _reduce_exception(packer: Packer, error: Any) -> Reduction:
    """Pickle would call `__init__` with `args`, which few exception classes are written for."""
    cls: Any = type(error)
    if cls.__module__ != "__main__" or cls.__reduce__ is not BaseException.__reduce__:
        return None
    return cls.__new__, (cls, *error.args), vars(error)


@reduces("_thread.lock")
def _reduce_lock(packer: Packer, lock: object) -> Reduction:
    return threading.Lock, ()


@reduces("_thread.RLock")
def _reduce_reentrant_lock(packer: Packer, lock: object) -> Reduction:
    return threading.RLock, ()


@reduces("_thread._local")
def _reduce_thread_local(packer: Packer, local: Any) -> Reduction:
    if type(local) is not threading.local:
        return None
    return threading.local, (), dict(vars(local))


@reduces("_io._IOBase")
def _reduce_file(packer: Packer, file: Any) -> Reduction:
    for name in ("stdin", "stdout", "stderr", "__stdout__", "__stderr__"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    if type(file) not in (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.FileIO):
        return None
    if file.closed or file.writable():
        raise Unmovable("a closed file" if file.closed else "a file open for writing")
    raw = getattr(file, "buffer", file)
    if type(raw) not in (io.BufferedReader, io.FileIO) or not _is_at(raw, raw.name):
        raise Unmovable("a stream that cannot be reopened")
    text = {"encoding": file.encoding, "errors": file.errors} if raw is not file else {"mode": "rb"}
    try:
        return _reopen, (raw.name, file.tell(), text)
    except OSError:
        raise Unmovable("a file partly read by iteration") from None


def _is_at(file: Any, path: object) -> bool:
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        return False
    return os.path.samestat(os.stat(path), os.fstat(file.fileno()))


def _reopen(path: str, position: int, options: dict[str, Any]) -> object:
    file = open(path, **options)  # noqa: SIM115
    file.seek(position)
    return file


@reduces("weakref.ReferenceType", "builtins.weakref")
def _reduce_weak_reference(packer: Packer, reference: Any) -> Reduction:
    target = reference()
    if target is None:
        return weakref.ref, (set(),)  # Dies as soon as loading is over.
    return (weakref.WeakMethod if type(reference) is weakref.WeakMethod else weakref.ref), (target,)


@reduces(*(f"{cls.__module__}.{cls.__qualname__}" for cls in weakref.ProxyTypes))
def _reduce_weak_proxy(packer: Packer, proxy: Any) -> Reduction:
    return weakref.proxy, (proxy.__repr__.__self__,)


@reduces("weakref.WeakKeyDictionary", "weakref.WeakValueDictionary")
def _reduce_weak_dictionary(packer: Packer, mapping: Any) -> Reduction:
    return type(mapping), (), None, None, iter(list(mapping.items()))


@reduces("typing.NewType")
def _reduce_new_type(packer: Packer, new_type: Any) -> Reduction:
    if new_type.__module__ != "__main__":
        return None
    return type(new_type), (new_type.__name__, new_type.__supertype__)
