"""What the notebook has changed in imported modules and their classes.

Looking through every attribute of every module takes longer than a whole check, so the source
of the earlier cells says where to look.
"""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from nbcuda.state.modules import is_importable
from nbcuda.state.names import parse

Patch = tuple[Any, str, Any]
"""A module or class, one of its attributes, and the value."""

_ASSIGNS_ATTRIBUTE = re.compile(r"\.\w+\s*(,.*|[-+*/|]?)=(?!=)")
_PATCHES_BY_NAME = re.compile(r"\bsetattr\(\s*(?!self\b)|@patch|\bpatch(_to|\.object)?\(")
_UNPATCHED = ("__main__", "__mp_main__", "sys")
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MISSING = object()


def find_patches(namespace: dict[str, Any], sources: Iterable[str]) -> list[Patch]:
    patches: list[Patch] = []
    unexplained: set[str] = set()
    anywhere = False
    for source in sources:
        paths, by_name = _assignments(source)
        anywhere |= by_name
        for *route, attribute in paths:
            owner = _resolve(namespace, route)
            if owner is _MISSING:
                unexplained.add(attribute)
            elif _is_patchable(owner):
                unexplained.add(attribute)  # A loop may have patched others too.
                if (value := _own_attribute(owner, attribute)) is not _MISSING:
                    patches.append((owner, attribute, value))
    if anywhere or unexplained:
        patches += _scan(namespace, None if anywhere else unexplained)
    return list({(id(patch[0]), patch[1]): patch for patch in patches}.values())


@functools.lru_cache(maxsize=4096)
def _assignments(source: str) -> tuple[set[tuple[str, ...]], bool]:
    """The dotted names that a cell assigns to, and whether it also patches by computed names."""
    nodes = ast.walk(parse(source)) if _ASSIGNS_ATTRIBUTE.search(source) else ()
    targets = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    paths = {tuple(ast.unparse(target).split(".")) for target in targets}
    return {path for path in paths if path[0] != "self"}, bool(_PATCHES_BY_NAME.search(source))


def _resolve(namespace: dict[str, Any], route: list[str]) -> object:
    found = namespace.get(route[0], _MISSING)
    for name in route[1:]:
        if issubclass(type(found), ModuleType | type):
            found = _own_attribute(found, name)
    return found


def _own_attribute(owner: Any, name: str) -> object:
    if name in vars(owner) or not issubclass(type(owner), ModuleType):
        return vars(owner).get(name, _MISSING)
    with suppress(Exception):  # Lazy modules and configuration modules compute theirs.
        return getattr(owner, name)
    return _MISSING


def _is_patchable(owner: Any) -> bool:
    if issubclass(type(owner), ModuleType):
        name = owner.__name__
        return name not in _UNPATCHED and name in sys.modules and "torch.backends" not in name
    return issubclass(type(owner), type) and is_importable(owner)


def _scan(namespace: dict[str, Any], names: set[str] | None) -> Iterator[Patch]:
    """Notebook functions held by modules and library classes, under `names` or any name."""
    modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    for owner in (*modules, *_classes()):
        attributes = owner.__dict__
        for name in list(attributes) if names is None else attributes.keys() & names:
            value = function = attributes[name]
            if type(value) is not FunctionType:
                if type(value) not in (staticmethod, classmethod, property):
                    continue
                function = value.fget if type(value) is property else value.__func__
            if getattr(function, "__globals__", None) is namespace and _is_patchable(owner):
                yield owner, name, value


def _classes() -> Iterable[type]:
    found: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) not in found:
                found[id(cls)] = cls
                pending.append(cls)
    return found.values()


def module_data(module: ModuleType) -> list[Patch]:
    """The plain data in one of the user's own modules, which an import would reset."""
    return [
        (module, name, value)
        for name, value in vars(module).items()
        if not name.startswith("__") and _is_plain(value, module.__name__)
    ]


def _is_plain(value: Any, module: str, depth: int = 4) -> bool:
    cls = type(value)
    if cls in _SCALARS:
        return True
    if cls in (list, tuple, set, frozenset):
        items = value
    elif cls is dict:
        items = [*value, *value.values()]
    elif cls.__module__ in (module, "argparse") or cls.__name__ == "SimpleNamespace":
        items = getattr(value, "__dict__", {"": _MISSING}).values()
    else:
        return False
    return depth > 0 and all(_is_plain(item, module, depth - 1) for item in items)
