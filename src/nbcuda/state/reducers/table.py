"""The table of types that pickle refuses, or copies wrongly.

Types are named, not imported, so that an entry costs nothing until its library is in use.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from nbcuda.state.transfer.packer import Packer

Reduction = Any
"""What `__reduce__` returns. From a reducer, None leaves the object to the next one."""
Reducer = Callable[["Packer", Any], Reduction]
R = TypeVar("R", bound=Reducer)

_REDUCERS: dict[str, Reducer] = {}


def reduces(*type_names: str) -> Callable[[R], R]:
    """Register a reducer for the named types and their subclasses."""

    def register(reducer: R) -> R:
        for name in type_names:
            if _REDUCERS.setdefault(name, reducer) is not reducer:
                raise ValueError(f"{name} already has a reducer")
        return reducer

    return register


def reducers_for(cls: type) -> list[Reducer]:
    """The reducers to try, from the most specific."""
    names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return [_REDUCERS[name] for name in names if name in _REDUCERS]


def by_attributes(obj: object, **replaced: object) -> Reduction:
    """Copy the instance dictionary, whatever the class's `__getstate__` would leave out."""
    return object.__new__, (type(obj),), {**vars(obj), **replaced}, None, None, set_attributes


def set_attributes(obj: object, state: Any) -> None:
    """Pickle's default way to restore state, without asking the half-built object anything."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        object.__getattribute__(obj, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
