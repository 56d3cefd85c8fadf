"""Seeing every operator, for tracing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under a guard, and skipping would import the compiler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@dataclass(frozen=True)
class Operator:
    """What a schema says of an operator.

    Attributes:
        run: Calls it, with no Python frame between.
        written: The position and name of each argument that it writes to.
    """

    label: str
    run: Callable[..., Any]
    is_view: bool
    written: tuple[tuple[int, str], ...]


@functools.lru_cache(maxsize=4096)
def operator_of(op: Any) -> Operator:
    if not isinstance(op, torch._ops.OpOverload):
        return Operator(op.name(), op, is_view=False, written=())
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    label = str(op.overloadpacket)
    if label == "aten.lift_fresh":  # declared a view, it announces a tensor made from Python data
        return Operator("torch.tensor", op._op, is_view=False, written=())
    return Operator(label, op._op, op.is_view, written)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def latest_node() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch.autograd._get_sequence_nr()) - 1


def backward_node() -> int | None:
    """The number of the autograd node whose gradient is being computed."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
