"""Running each operator's rule before the operator. This is the clean path: keep it short."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from nbcuda import rules, scan
from nbcuda.checking import internals
from nbcuda.rules.operators import Overload

_CAPTURE_WARNING = (
    "calls made while a CUDA graph was being captured were not checked, nor are its replays; "
    "run them once without the graph"
)


@dataclass(frozen=True)
class Fault:
    """A requirement that a call is about to break. `argument` is the operator's name for it."""

    op: str
    argument: str
    requirement: rules.Requirement


class Observer(Protocol):
    calls_checked: int
    checked_gpus: set[torch.device]

    def warn(self, warning: str) -> None: ...

    def reject(self, fault: Fault) -> None:
        """Raise, so that the operator is not launched."""


class _ThreadState(threading.local):
    # Inner operators fire again, reshaped: `embedding` calls a flat `index_select`.
    inside_checked_call = False


_thread = _ThreadState()
_forked = False


def _leave_checked_call(succeeded: bool) -> None:
    _thread.inside_checked_call = False


def _after_fork() -> None:
    # A DataLoader worker has nowhere to report to, and torch's CPU errors serve it well.
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Interception:
    """The checks, installed for the whole process until `close`."""

    def __init__(self, observer: Observer) -> None:
        global _forked
        _forked = False
        self.observer = observer
        self._hooks = internals.Hooks()
        rules.listeners.append(self._install)
        try:
            self._install()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        rules.listeners.remove(self._install)
        self._hooks.remove_all()

    def _install(self) -> None:
        self._hooks.remove_all()
        for rule in rules.all_rules():
            for overload in rule.overloads():
                self._hooks.add(overload, self._check_for(rule, overload))

    def _check_for(self, rule: rules.Rule, overload: Overload) -> internals.Check:
        function, bind, complete = rule.function, overload.bind, rule.complete

        def check(
            args: Sequence[Any], kwargs: Mapping[str, Any], cuda: bool
        ) -> internals.Done | None:
            __tracebackhide__ = True
            if _thread.inside_checked_call or _forked:
                return None
            if cuda and torch.cuda.is_current_stream_capturing():
                self.observer.warn(_CAPTURE_WARNING)
                return None
            _thread.inside_checked_call = True
            covered = False
            try:
                try:
                    covered, broken = self._scan(function(*bind(args, kwargs)))
                except Exception as error:
                    return self._rule_failed(overload, error)
                if broken is not None:
                    covered = False
                    argument = _argument_name(broken, overload.names, args, kwargs)
                    self.observer.reject(Fault(overload.label, argument, broken))
            finally:
                _thread.inside_checked_call = covered = covered and complete
            return _leave_checked_call if covered else None

        return check

    def _scan(
        self, requirements: Iterable[rules.Requirement] | rules.Requirement
    ) -> tuple[bool, rules.Requirement | None]:
        """Whether every requirement could be read, and the first that is broken."""
        observer, scanned, covered = self.observer, False, True
        try:
            if isinstance(requirements, rules.Requirement):
                requirements = [requirements]
            for requirement in requirements:
                values = requirement.values
                if not internals.readable(values):
                    covered = False  # the operators that it is lowered to get checked instead
                    break
                if requirement.size is not None and values.is_floating_point():
                    break  # torch rejects it as an index, on the host
                if values.numel():
                    scanned = True
                    if values.is_cuda:
                        observer.checked_gpus.add(values.device)
                    if scan.extent(values, requirement.bounds) is None:
                        return covered, requirement
            return covered, None
        finally:
            observer.calls_checked += scanned

    def _rule_failed(self, overload: Overload, error: Exception) -> internals.Done:
        """A malformed call trips its rule too; then torch's error is the one to see."""
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        warning = f"a call of `{overload.label}` was not checked, as its rule raised {problem}"

        def done(succeeded: bool) -> None:
            if succeeded:
                self.observer.warn(warning)
                warnings.warn(warning, RuntimeWarning, stacklevel=3)

        return done


def _argument_name(
    requirement: rules.Requirement,
    names: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> str:
    if requirement.wording.argument:
        return requirement.wording.argument
    # From the end: in `order[order]` the index is the later of the two.
    for name, value in reversed([*zip(names, args, strict=False), *kwargs.items()]):
        items = value if isinstance(value, list) else [value]
        if any(item is requirement.values for item in items):
            return str(name)
    return "values"
