"""Finding what the calling code calls a tensor, without running any of that code again."""

from __future__ import annotations

import ast
import inspect
from collections import ChainMap, UserDict
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from nbcuda.checking import frames, internals

# Methods that keep every value at its position, so that their receiver names the result too.
_CONVERSIONS = {"to", "cuda", "cpu", "long", "int", "contiguous", "clone", "detach", "type"}
_MAX_LENGTH = 80


def name_of(tensor: Tensor, stack: Sequence[FrameType], *, derived: bool) -> str | None:
    """The source text of the argument that is `tensor`, in the user's own words if possible."""
    if derived:
        return None
    callers = [frame for frame in reversed(stack) if frames.package_of(frame) != "torch"]
    own = next((frame for frame in callers if frames.is_own(frame)), None)
    inner = callers[: callers.index(own)] if own else callers
    for frame in [own, *inner] if own else inner:
        name = _name_in(
            frame, tensor, direct=frame is callers[0] and _passed_on(frame, stack, tensor)
        )
        if name:
            return name if len(name) <= _MAX_LENGTH else None
    return None


def _passed_on(frame: FrameType, stack: Sequence[FrameType], tensor: Tensor) -> bool:
    """Whether the frame called the operator itself, or gave the tensor to torch as an argument."""
    if frame is stack[-1]:
        return True
    callee = stack[stack.index(frame) + 1].f_locals
    return any(value is tensor for value in [*callee.values(), *callee.get("args", ())])


def _name_in(frame: FrameType, tensor: Tensor, *, direct: bool) -> str | None:
    scope = ChainMap(dict(frame.f_locals), frame.f_globals)
    node = frames.running_node(frame)
    unknown = []
    for operand in _operands(node):
        plain = _without_conversions(operand)
        try:
            value = _evaluate(plain, scope)
        except Exception:
            if not isinstance(plain, ast.Attribute | ast.Slice):
                unknown.append(plain)
            continue
        for name, item in [(ast.unparse(plain), value), *_entries(value)]:
            if _same(item, tensor):
                return name
        if isinstance(value, Tensor) and (value.dtype, value.numel()) == (
            tensor.dtype,
            tensor.numel(),
        ):
            direct = False  # probably this one, reshaped
    return ast.unparse(unknown[0]) if direct and len(unknown) == 1 else None


def _operands(node: ast.AST | None) -> Iterator[ast.expr]:
    """What an operation was given, with the receiver of a method last."""
    if isinstance(node, ast.Subscript):
        yield from _flattened([node.slice])
    elif isinstance(node, ast.Call):
        yield from _flattened([*node.args, *(keyword.value for keyword in node.keywords)])
        if isinstance(node.func, ast.Attribute):
            yield node.func.value


def _flattened(nodes: Sequence[ast.expr]) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.Tuple):
            yield from node.elts
        else:
            yield node.value if isinstance(node, ast.Starred) else node


def _without_conversions(node: ast.expr) -> ast.expr:
    while (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and node.func.attr in _CONVERSIONS
    ):
        node = node.func.value
    return node


def _entries(value: Any) -> list[tuple[str, Any]]:
    """The items of a batch, which may be unpacked into keyword arguments."""
    items = value.data if isinstance(value, UserDict) else value
    if not isinstance(items, dict) or len(items) > 100:
        return []
    return [(key, item) for key, item in dict.items(items) if isinstance(key, str)]


def _same(value: Any, tensor: Tensor) -> bool:
    if value is tensor:
        return True
    if not isinstance(value, Tensor) or not internals.readable(value):
        return False
    if value.shape != tensor.shape:
        return False
    # The first rows are evidence enough, and keep the comparison small.
    corner = tuple(slice(max(2, int(4096 ** (1 / tensor.dim())))) for _ in tensor.shape)
    ours = tensor[corner].cpu()
    theirs = value[corner].cpu().to(ours.dtype)
    return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())


def _evaluate(node: ast.expr | None, scope: Mapping[str, Any]) -> Any:
    """The value of a name, attribute or plain subscript. Raises for what could run user code."""
    match node:
        case None:
            return None
        case ast.Name(id=name):
            return scope[name]
        case ast.Attribute(value=owner, attr=name):
            return _attribute(_evaluate(owner, scope), name)
        case ast.Subscript(value=owner, slice=key):
            return _item(_evaluate(owner, scope), _evaluate(key, scope))
        case ast.Slice(lower=lower, upper=upper, step=step):
            return slice(*(_evaluate(part, scope) for part in (lower, upper, step)))
        case ast.Tuple(elts=items):
            return tuple(_evaluate(item, scope) for item in items)
    return ast.literal_eval(node)


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, torch.nn.Module):
        for table in ("_parameters", "_buffers", "_modules"):
            if name in vars(owner)[table]:
                return vars(owner)[table][name]
    value = inspect.getattr_static(owner, name)
    if inspect.isdatadescriptor(value):
        raise LookupError(name)
    return value


def _item(owner: Any, key: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(part, int | str | slice | None) or part is ... for part in parts):
        raise LookupError(key)
    if isinstance(owner, UserDict):
        return owner.data[key]
    if type(owner) not in (Tensor, torch.nn.Parameter, dict, list, tuple):
        raise LookupError(key)
    return owner[key]
