"""The tables of rules: nbcuda's own, and those that users add for their operators."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from nbcuda.rules import operators
from nbcuda.rules.requirement import Requirement

Function = Callable[..., Iterable[Requirement] | Requirement]
F = TypeVar("F", bound=Function)


@dataclass(frozen=True)
class Rule:
    """A function that yields the requirements of one operator.

    Attributes:
        op: ``namespace::name`` for every overload, or ``namespace::name.overload``.
        complete: The rule covers all that the operator's kernel calls, which needs no check.
    """

    op: str
    function: Function
    complete: bool

    def overloads(self) -> list[operators.Overload]:
        """The overloads that have every argument which the function asks for."""
        # torch's own operators are fixed, while a notebook may define one of its own again.
        return _cached_overloads(self) if self.op.startswith("aten::") else _overloads(self)


def _overloads(rule: Rule) -> list[operators.Overload]:
    return operators.overloads(rule.op, inspect.signature(rule.function))


_cached_overloads = functools.cache(_overloads)
_builtin_rules: dict[str, Rule] = {}
user_rules: dict[str, Rule] = {}
listeners: list[Callable[[], None]] = []  # called when a user's rule is added


def all_rules() -> list[Rule]:
    return [*_builtin_rules.values(), *user_rules.values()]


def aten(*names: str) -> Callable[[F], F]:
    """Declare a built-in rule. Operators that this version of torch lacks are passed over."""

    def register(function: F) -> F:
        for op in (f"aten::{name}" for name in names):
            if op in _builtin_rules:
                raise ValueError(f"{op} has two rules")
            _builtin_rules[op] = Rule(op, function, complete=True)
        return function

    return register


def rule(*ops: Any) -> Callable[[F], F]:
    """Check the arguments of your own operator before each launch.

    The decorated function names the arguments it needs, as the operator's schema does, and
    yields what must hold of them. Defining a rule again replaces it::

        @nbcuda.rule("cloud::gather_points")
        def _(points, index):
            yield nbcuda.in_dimension(index, points, dim=0)

    Args:
        ops: Names such as ``"cloud::gather_points"``, ``torch.ops`` entries, or the results of
            `torch.library.custom_op`.
    """
    if not ops:
        raise TypeError('name the operator, as in @nbcuda.rule("mylib::my_op")')
    names = [operators.qualified_name(op) for op in ops]

    def register(function: F) -> F:
        rules = [Rule(name, function, complete=False) for name in names]
        for new in rules:
            _validate(new)
        user_rules.update((new.op, new) for new in rules)
        for listener in listeners:
            listener()
        return function

    return register


def _validate(new: Rule) -> None:
    packet = new.op.partition(".")[0]
    if any(op.partition(".")[0] == packet for op in _builtin_rules):
        raise ValueError(f"nbcuda already checks {packet}; rules are for other operators")
    existing = operators.overloads(new.op, inspect.Signature())
    if not existing:
        raise ValueError(
            f"torch has no operator {new.op}; define it, or import its library, before its rule"
        )
    if not new.overloads():
        raise TypeError(
            f"the rule's parameters {inspect.signature(new.function)} must be named after "
            f"arguments of {new.op}, which are ({', '.join(existing[0].names)})"
        )
