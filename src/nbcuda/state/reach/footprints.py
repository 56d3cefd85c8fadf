"""What a variable holds, found by following references and without reading any tensor."""

from __future__ import annotations

import enum
import gc
import logging
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from nbcuda.state import notebook
from nbcuda.state.environment.modules import is_installed
from nbcuda.state.reach.names import Usage, cell_usage, code_usage, parse
from nbcuda.state.reducers.objects import is_live

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_ATOMS = frozenset((bool, int, float, complex, str, bytes, type(None), range))
_OPAQUE = (ModuleType, CodeType, FrameType, TracebackType, enum.Enum, logging.Logger)
_CONTAINERS = (list, dict, set, bytearray)


@dataclass
class Footprint:
    """Everything that copying one value would copy."""

    mutable: set[object] = field(default_factory=set)
    """Identifies its changeable parts. Two values that share one are aliases."""
    on_gpu: dict[object, tuple[str, int]] = field(default_factory=dict)
    """The device and size of each storage that is not in host memory."""
    classes: set[type] = field(default_factory=set)
    """The notebook's classes that it is made of."""
    type_names: set[str] = field(default_factory=set)
    usages: list[Usage] = field(default_factory=list)
    requires_grad: bool = False
    has_module: bool = False


class Footprints:
    """The footprints of a notebook's variables, each taken when first asked for."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self._known: dict[str, Footprint] = {}
        self._shared = {id(shell), id(shell.user_ns), *_library_globals()}

    def __getitem__(self, name: str) -> Footprint:
        if name not in self._known:
            self._known[name] = self.of(self.shell.user_ns[name])
        return self._known[name]

    def overlap(self, first: str, second: str) -> bool:
        return not self[first].mutable.isdisjoint(self[second].mutable)

    def needed_by(self, cell: str, include: Sequence[str]) -> list[str]:
        """The variables that a cell reads, itself or through the notebook's functions."""
        usage = cell_usage(parse(notebook.to_python(self.shell, cell)))
        pending = [*include, *usage.reads, *(usage.mentions if usage.computed else ())]
        found: set[str] = set()
        while pending:
            name = pending.pop()
            if name not in found and notebook.is_variable(self.shell, name):
                found.add(name)
                pending += {n for inner in self[name].usages for n in inner.reads} - usage.writes
        return sorted(found)

    def gpu_bytes(self, names: Iterable[str]) -> dict[str, int]:
        storages = {key: entry for name in names for key, entry in self[name].on_gpu.items()}
        totals: dict[str, int] = {}
        for device, nbytes in storages.values():
            totals[device] = totals.get(device, 0) + nbytes
        return totals

    def of(self, value: object) -> Footprint:
        footprint = Footprint()
        seen: dict[int, object] = {}
        pending = [value]
        while pending:
            obj = pending.pop()
            if type(obj) not in _ATOMS and id(obj) not in seen and id(obj) not in self._shared:
                seen[id(obj)] = obj
                pending += self._parts(obj, footprint)
        return footprint

    def _parts(self, obj: Any, footprint: Footprint) -> Iterable[object]:
        cls: Any = type(obj)
        if issubclass(cls, _OPAQUE) or is_live(cls):
            return ()
        footprint.type_names.add(cls.__name__)
        footprint.has_module |= is_a(cls, "torch.nn", "Module")
        if cls is FunctionType:
            if obj.__globals__ is self.shell.user_global_ns:
                footprint.usages.append(code_usage(obj.__code__))
            defaults = (obj.__kwdefaults__ or {}).values()
            return [obj.__closure__, obj.__defaults__, *defaults, *vars(obj).values()]
        if issubclass(cls, type):
            if obj.__module__ != "__main__":
                return ()
            footprint.classes.add(obj)
            return [*obj.__bases__, *(v for k, v in vars(obj).items() if not _is_bookkeeping(k))]
        if issubclass(cls, _CONTAINERS) or cls.__dictoffset__ or is_a(cls, "torch", "Generator"):
            footprint.mutable.add(id(obj))
        return [cls, *gc.get_referents(obj), *_hidden_parts(obj, footprint)]


def _is_bookkeeping(name: str) -> bool:
    return name.startswith(("__annot", "__dataclass", "_abc_"))


def is_a(cls: type, module: str, name: str) -> bool:
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


def _hidden_parts(obj: Any, footprint: Footprint) -> Iterable[object]:
    """What the garbage collector does not see, because C++ or NumPy holds it."""
    cls = type(obj)
    if is_a(cls, "numpy", "ndarray"):
        if obj.base is None and obj.nbytes:
            footprint.mutable.add(("cpu", obj.ctypes.data))
        return [obj.base, *(obj.flat if obj.dtype == object else ())]
    if is_a(cls, "torch.jit", "ScriptModule"):
        return [*obj.parameters(), *obj.buffers()]
    if is_a(cls, "torch", "Tensor") or is_a(cls, "torch", "UntypedStorage"):
        from nbcuda.state.reducers.tensors import note_memory

        return note_memory(obj, footprint)
    return ()


def _library_globals() -> set[int]:
    """A library's own objects are the same on both sides, so holding one makes no alias."""
    found: set[int] = set()
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            found.add(id(vars(module)))
            if is_installed(module) and module.__name__ not in ("builtins", "sys"):
                found.update(map(id, list(vars(module).values())))
    return found
