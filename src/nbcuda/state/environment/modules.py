"""Which modules the worker imports, and where its imports would differ from the notebook's."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from nbcuda._paths import is_library_file
from nbcuda.state import notebook
from nbcuda.state.reach.names import nested_code

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_MAIN = ("__main__", "__mp_main__")


def is_installed(module: ModuleType) -> bool:
    """Whether a module belongs to a library, as opposed to code that the user may be editing."""
    name, file = vars(module).get("__name__", ""), vars(module).get("__file__")
    if name in _MAIN:
        return False
    if not isinstance(file, str):
        return name in sys.builtin_module_names or name.startswith("torch.")
    return name.partition(".")[0] in ("nbcuda", "torch") or is_library_file(file)


def is_importable(definition: Any) -> bool:
    """Whether another process finds this very function or class under its name."""
    module = getattr(definition, "__module__", None)
    if module in _MAIN or module not in sys.modules:
        return False
    if getattr(definition, "__globals__", {}).get("__name__") in _MAIN:
        return False  # A patch that took the name of what it wraps.
    try:
        found = functools.reduce(getattr, definition.__qualname__.split("."), sys.modules[module])
    except AttributeError:
        return False
    return found is definition


def import_from(name: str, file: str | None) -> ModuleType:
    """Import a module, if need be from its file, as for extensions built in the notebook."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        spec = importlib.util.spec_from_file_location(name, file) if file else None
        if spec is None or spec.loader is None or not name.startswith(error.name or ""):
            raise
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def submodules_named(packages: Iterable[str], identifiers: set[str]) -> Iterator[ModuleType]:
    """Loaded submodules that code can reach as attributes, which only importing them creates."""
    for package in packages:
        children = [name for word in identifiers if sys.modules.get(name := f"{package}.{word}")]
        yield from (sys.modules[name] for name in children)
        yield from submodules_named(children, identifiers)


def modules_to_preload(shell: InteractiveShell) -> list[str]:
    """The libraries behind the notebook's variables, for a spare kernel to import ahead.

    The user's own modules are left out: they may change, or touch CUDA, on import.
    """
    names: dict[str, None] = {}
    for variable, value in list(shell.user_ns.items()):
        if notebook.is_variable(shell, variable) and not notebook.is_history(variable):
            for item in (value, *_first_items(value)):
                names.update(dict.fromkeys(_defining_modules(item)))
    return [name for name in names if name in sys.modules and is_installed(sys.modules[name])]


def _first_items(value: Any) -> Iterable[object]:
    if type(value) is dict:
        return list(islice(value.values(), 8))
    return value[:8] if type(value) in (list, tuple) else ()


def _defining_modules(value: Any) -> list[str]:
    cls = type(value)
    if issubclass(cls, ModuleType):
        return [vars(value).get("__name__", "")]
    if cls is FunctionType:
        return [value.__module__]
    bases = (value if issubclass(cls, type) else cls).__mro__
    return [base.__module__ for base in bases if base.__module__ != "builtins"]


def own_modules(names: Iterable[str]) -> list[ModuleType]:
    """The user's own modules among `names`, and those that they use in turn."""
    found: dict[str, ModuleType] = {}
    pending = sorted(names)
    while pending:
        module = sys.modules.get(name := pending.pop())
        if module is None or name in found or name in _MAIN or is_installed(module):
            continue
        if str(vars(module).get("__file__")).endswith(".py"):
            found[name] = module
            pending += {n for value in vars(module).values() for n in _defining_modules(value)}
    return list(found.values())


def is_stale(module: ModuleType) -> bool:
    """Whether a module's file no longer holds the functions that were imported from it."""
    file = str(module.__file__)
    try:
        on_disk = _fingerprints(file, os.stat(file).st_mtime_ns)
    except (OSError, SyntaxError, ValueError):
        return True
    return any(
        _fingerprint(function.__code__) not in on_disk
        for function in _functions(vars(module).values(), module.__name__)
        if function.__code__.co_filename == file
    )


@functools.lru_cache(maxsize=256)
def _fingerprints(file: str, modified: int) -> set[object]:
    with open(file, "rb") as source:
        code = compile(source.read(), file, "exec", dont_inherit=True)
    return {_fingerprint(part) for part in nested_code(code)}


def _fingerprint(code: CodeType) -> object:
    """What a function does, wherever in the file it stands."""
    constants = tuple(_fingerprint(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.co_name, code.co_code, code.co_names, constants


def _functions(values: Iterable[Any], module: str, depth: int = 2) -> Iterator[FunctionType]:
    for value in list(values):
        if issubclass(type(value), type) and value.__module__ == module and depth:
            yield from _functions(vars(value).values(), module, depth - 1)
        elif type(value) in (FunctionType, staticmethod, classmethod, property):
            with suppress(ValueError):
                function = inspect.unwrap(getattr(value, "fget", value))
                if isinstance(function, FunctionType):
                    yield function
