"""Every private torch call that checking makes. Look here first when a torch release breaks it."""

from __future__ import annotations

import collections
import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nbcuda.rules.operators import Overload, has_kernel

_Key = torch._C.DispatchKey
_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(_Key.BackendSelect)
_COMPOSITE_KEYS = ("AutogradCPU", "AutogradCUDA")

# Told afterwards whether the operator succeeded.
Done = Callable[[bool], None]
# Looks at a call's arguments, and whether any is on a GPU. Raises to stop the call.
Check = Callable[[Sequence[Any], Mapping[str, Any], bool], Done | None]

# Another thread may be waiting for the GIL inside a kernel just as it is removed, and the
# dispatcher holds no reference for it. These keep the latest kernels alive.
_retired: collections.deque[list[Any]] = collections.deque(maxlen=8)


class Hooks:
    """Python kernels that run a check, and then what the dispatcher would have run."""

    def __init__(self) -> None:
        self._libraries: dict[str, torch.library.Library] = {}
        self._kernels: list[Any] = []

    def add(self, overload: Overload, check: Check) -> None:
        op = overload.op
        if op.namespace not in self._libraries:
            self._libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
        # BackendSelect is the last stop before a device's kernel, whatever came before it.
        # Outside inference mode a composite is taken apart at autograd, and never gets there.
        for key in ("BackendSelect", *_COMPOSITE_KEYS * overload.composite):
            chained = key != "BackendSelect" or has_kernel(op, key)
            proceed = torch.library.get_kernel(op, key).call_boxed if chained else None
            kernel = _kernel(op, _isolated(check) if overload.composite else check, proceed)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                self._libraries[op.namespace].impl(
                    op, kernel, key, with_keyset=True, allow_override=True
                )
            self._kernels.append(torch.library.get_kernel(op, key))

    def remove_all(self) -> None:
        if self._kernels:
            _retired.append(self._kernels)
            self._kernels = []
        while self._libraries:
            self._libraries.popitem()[1]._destroy()


def _kernel(op: Any, check: Check, chained: Callable[..., Any] | None) -> Callable[..., Any]:
    proceed = chained or op._handle.redispatch_boxed
    routes: dict[int, tuple[Any, bool, bool]] = {}  # key set arithmetic is slow from Python

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            onward, meta, cuda = routes[keys.raw_repr()]
        except KeyError:
            onward = keys if chained else keys & _BELOW_BACKEND_SELECT
            meta, cuda = keys.has(_Key.Meta), "CUDA" in str(keys)
            routes[keys.raw_repr()] = onward, meta, cuda
        done = None if meta else check(args, kwargs, cuda)
        if done is None:
            return proceed(onward, *args, **kwargs)
        try:
            result = proceed(onward, *args, **kwargs)
        except BaseException:
            done(False)
            raise
        done(True)
        return result

    return kernel


def _isolated(check: Check) -> Check:
    """Adapt a check to run above autograd, where transforms and subclasses are still in play."""

    def isolated(args: Sequence[Any], kwargs: Mapping[str, Any], cuda: bool) -> Any:
        __tracebackhide__ = True
        with unobserved():
            args = [_unwrapped(arg) for arg in args]
            if all(readable(arg) for arg in args if isinstance(arg, Tensor)):
                return check(args, kwargs, cuda)
        return None  # the operators that it is lowered to get checked instead

    return isolated


def _unwrapped(value: Any) -> Any:
    while isinstance(value, Tensor) and torch._C._functorch.is_gradtrackingtensor(value):
        value = torch._C._functorch.get_unwrapped(value)
    return value


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep our own operators from autograd, and from the user's modes and transforms."""
    with (
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
    ):
        yield


def readable(tensor: Tensor) -> bool:
    """Whether the tensor is a plain array of real numbers, rather than a wrapper or a stand-in."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    if type(tensor) is not Tensor and torch._C._dispatch_keys(tensor).has(_Key.Python):
        return False
    return bool(torch._C._has_storage(tensor)) and not tensor.is_complex()


def compile_eagerly(on_call: Callable[[], None]) -> Callable[[], None]:
    """Make compiled functions run their Python code, calling `on_call` when one does.

    `torch._dynamo` must be imported already. Returns the function that undoes this.
    """
    frames: Any = sys.modules["torch._dynamo.eval_frame"]
    stance = torch.compiler.set_stance("force_eager")
    choose_callback = frames._callback_from_stance

    def watched(callback: Any) -> Any:
        if callback:
            on_call()
        return choose_callback(callback)

    def undo() -> None:
        frames._callback_from_stance = choose_callback
        stance.__exit__(None, None, None)

    frames._callback_from_stance = watched
    return undo
