"""Running each operator's rule before the operator. This is the clean path: keep it short."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from nbcuda import rules, scan
from nbcuda.checking import history, internals
from nbcuda.checking.internals import COVERED, UNCOVERED, Passage
from nbcuda.rules.operators import Overload

_CAPTURE_WARNING = (
    "calls made while a CUDA graph was being captured were not checked, nor are its replays; "
    "run them once without the graph"
)


@dataclass(frozen=True)
class Fault:
    """A requirement that a call is about to break.

    Attributes:
        argument: The operator's name for the argument.
        given: That argument, as it was passed. The requirement's values may be made from it.
        site: The key of its call site.
    """

    op: str
    argument: str
    given: Any
    requirement: rules.Requirement
    site: Hashable


class Observer(Protocol):
    calls_checked: int
    checked_gpus: set[torch.device]
    history: history.History

    def warn(self, warning: str) -> None: ...

    def reject(self, fault: Fault) -> Tensor:
        """Raise, so that the operator is not launched, or return valid values to launch with."""


class Interception:
    """The checks, installed for the whole process until `close`."""

    def __init__(self, observer: Observer) -> None:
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
        function, bind, label = rule.function, overload.bind, overload.label

        def check(args: Sequence[Any], kwargs: Mapping[str, Any], cuda: bool) -> Passage:
            __tracebackhide__ = True
            # A loader's worker has nowhere to report to, and torch's CPU errors serve it well.
            if get_worker_info() is not None:
                return COVERED
            if cuda and torch.cuda.is_current_stream_capturing():
                self.observer.warn(_CAPTURE_WARNING)
                return COVERED
            try:
                requirements = function(*bind(args, kwargs))
                readable, broken = self._scan(label, requirements)
            except Exception as error:
                return self._rule_failed(label, error)
            covered = readable and rule.complete
            if broken is None:
                return COVERED if covered else UNCOVERED
            swaps: list[tuple[Tensor, Tensor]] = []
            while broken is not None:
                requirement, site = broken
                named = {**dict(zip(overload.names, args, strict=False)), **kwargs}
                fault = _fault(label, named, requirement, site)
                swaps.append((requirement.values, self.observer.reject(fault)))
                args, kwargs = internals.swapped(args, kwargs, *swaps[-1])
                _, broken = self._scan(label, function(*bind(args, kwargs)), again=True)
            return Passage(covered, swaps)

        return check

    def _scan(
        self,
        op: str,
        requirements: Iterable[rules.Requirement] | rules.Requirement,
        again: bool = False,
    ) -> tuple[bool, tuple[rules.Requirement, Hashable] | None]:
        """Whether every requirement could be read, and the first that is broken with its site."""
        observer, counted = self.observer, again
        if isinstance(requirements, rules.Requirement):
            requirements = [requirements]
        for ordinal, requirement in enumerate(requirements):
            values = requirement.values
            if not internals.readable(values):
                return False, None  # the operators that it is lowered to get checked instead
            if requirement.size is not None and values.is_floating_point():
                break  # torch rejects it as an index, on the host
            if not values.numel():
                continue
            if not counted:
                counted = True
                observer.calls_checked += 1
            if values.is_cuda:
                observer.checked_gpus.add(values.device)
            site = history.site_key(op, ordinal, requirement)
            extent = scan.extent(values, requirement.bounds)
            if extent is None:
                return True, (requirement, site)
            if not again:
                observer.history.site(site).add(*extent, requirement.size)
        return True, None

    def _rule_failed(self, op: str, error: Exception) -> Passage:
        """A malformed call trips its rule too; then torch's error is the one to see."""
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        warning = f"a call of `{op}` was not checked, as its rule raised {problem}"

        def warn() -> None:
            self.observer.warn(warning)
            warnings.warn(warning, RuntimeWarning, stacklevel=3)

        return Passage(covered=False, on_success=warn)


def _fault(
    op: str, arguments: Mapping[str, Any], requirement: rules.Requirement, site: Hashable
) -> Fault:
    # From the end: in `order[order]` the index is the later of the two.
    for name, value in reversed(list(arguments.items())):
        items = value if isinstance(value, list) else [value]
        if any(item is requirement.values for item in items):
            name = requirement.wording.argument or name
            return Fault(op, name, requirement.values, requirement, site)
    name = requirement.wording.argument or "values"
    return Fault(op, name, arguments.get(name), requirement, site)
