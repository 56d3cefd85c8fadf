"""What the notebook should know about the variables that `-o` replaces."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from nbcuda.state import notebook
from nbcuda.state.errors import StateError, listed
from nbcuda.state.reach.footprints import Footprints, is_a
from nbcuda.state.reach.names import cell_usage, parse

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

# Objects to look at in an output, and in each other variable. An optimizer keeps its
# parameters near the surface, so a glance finds them and a huge dataset costs no more.
_THOROUGH, _GLANCE = 200_000, 1000
_ATOMS = frozenset((bool, int, float, complex, str, bytes, type(None)))


def dead_context_notice(shell: InteractiveShell, cell: str, names: Sequence[str]) -> str:
    """What to say before running for `-o` on the GPU. Raises StateError if it is bound to fail."""
    usage = cell_usage(parse(notebook.to_python(shell, cell)))
    footprints = Footprints(shell)
    unassigned = [name for name in names if name in shell.user_ns and name not in usage.writes]
    cause = "this notebook's CUDA context is dead and can take no GPU tensors"
    way_out = "add `--device cpu`, or end the cell by moving the results with `.cpu()`"
    lost = [name for name in unassigned if footprints[name].on_gpu]
    if lost and "cpu" not in usage.identifiers:
        raise StateError(
            f"nothing was run: {listed(lost)} could not come back, because {cause}; {way_out}"
        )
    return f"{cause}, so `-o` will fail if there are any in {listed(names)}; if so, {way_out}"


def cpu_warnings(values: Mapping[str, object]) -> Iterator[str]:
    """For outputs that were made under `--device cpu`."""
    if names := [n for n, v in values.items() if any(map(_is_tensor, _within(v, _GLANCE)))]:
        yield (
            f"{listed(names)} came back on the CPU, because of `--device cpu`; use `.to(device)` "
            "before mixing with GPU tensors"
        )


def alias_warnings(
    shell: InteractiveShell, outputs: Sequence[str], copied: Iterable[str]
) -> Iterator[str]:
    """Call before the outputs are bound. Only those `copied` to the worker had aliases to lose."""
    namespace = shell.user_ns
    replaced = {name: _identity(namespace[name]) for name in set(outputs) & set(copied)}
    if not any(replaced.values()):
        return
    holders: dict[str, list[str]] = {name: [] for name in sorted(replaced)}
    for other in (name for name in notebook.variable_names(shell) if name not in outputs):
        value = namespace[other]
        held = {id(obj) for obj in _within(value, _GLANCE)}
        for name, identity in replaced.items():
            # A lone parameter is most often what a loop left behind.
            is_leftover = _is_tensor(value) and value is not namespace[name]
            if not is_leftover and not held.isdisjoint(identity):
                holders[name].append(other)
    flag = ",".join(dict.fromkeys(chain(outputs, *holders.values())))
    for name, others in holders.items():
        if others:
            verb = "refers" if len(others) == 1 else "refer"
            yield f"{listed(others)} still {verb} to the old `{name}`; use `-o {flag}`"


def _identity(value: object) -> set[int]:
    """The objects by which another variable follows changes to this one."""
    if type(value) in _ATOMS or issubclass(type(value), type | ModuleType | FunctionType):
        return set()
    parts = _within(value, _THOROUGH)
    parameters = {id(obj) for obj in parts if is_a(type(obj), "torch.nn", "Parameter")}
    return parameters if type(value) in (tuple, frozenset) else parameters | {id(value)}


def _is_tensor(obj: object) -> bool:
    return is_a(type(obj), "torch", "Tensor")


def _within(value: object, limit: int) -> Iterator[object]:
    """The value and up to `limit` objects in it, nearest first."""
    seen = {id(value)}
    pending = deque([value])
    width = limit // 5
    while pending:
        yield (obj := pending.popleft())
        for part in islice(_parts(obj), width if limit > 0 else 0):
            limit -= 1
            if type(part) not in _ATOMS and id(part) not in seen:
                seen.add(id(part))
                pending.append(part)


def _parts(obj: Any) -> Iterator[object]:
    """Found without running any of the user's code."""
    cls: Any = type(obj)
    if issubclass(cls, dict):
        yield from chain.from_iterable(dict.items(obj))
    for container in (list, tuple, set):
        if issubclass(cls, container):
            yield from container.__iter__(obj)
    if cls is MethodType:
        yield obj.__self__
    elif cls.__dictoffset__ and not issubclass(cls, type | ModuleType):
        try:
            yield from list(object.__getattribute__(obj, "__dict__").values())
        except (AttributeError, TypeError):
            return
