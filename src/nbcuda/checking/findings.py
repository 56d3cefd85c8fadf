"""Turning a broken requirement into a finding."""

from __future__ import annotations

import dataclasses
import math
import string
import sys
from typing import Any

import torch

from nbcuda import scan
from nbcuda.checking import expressions, frames, internals, modules
from nbcuda.checking.interception import Fault
from nbcuda.report import Finding


def describe(fault: Fault) -> Finding:
    """Examine the values and the stack of the call that is under way."""
    requirement = fault.requirement
    values, bounds, wording = requirement.values, requirement.bounds, requirement.wording
    stack = frames.live_stack(sys._getframe())
    with internals.unobserved():
        evidence = scan.examine(values, bounds)
        expression = expressions.name_of(values, stack, derived=wording.quantity is not None)
    finding = Finding(
        kind="value" if requirement.size is None else "index",
        code=wording.code,
        op=fault.op,
        argument=fault.argument,
        expression=expression,
        quantity=wording.quantity,
        shape=tuple(values.shape),
        dtype=str(values.dtype).removeprefix("torch."),
        device=str(values.device),
        dim=requirement.dim,
        dim_size=requirement.size,
        source_shape=None if requirement.source is None else tuple(requirement.source.shape),
        low=_bound(bounds.low, values.dtype),
        high=_bound(bounds.high, values.dtype),
        ignored=None if bounds.ignore is None else str(bounds.ignore),
        count=evidence.count,
        offenders=evidence.offenders,
        histogram=evidence.histogram,
        frames=frames.describe_stack(stack),
        module=modules.running_module(stack),
    )
    return dataclasses.replace(
        finding,
        message=_fill(wording.message, finding),
        requirement=_valid(wording.valid, finding),
    )


def _bound(bound: float | None, dtype: torch.dtype) -> str | None:
    if bound is None or (isinstance(bound, float) and math.isinf(bound)):
        return None
    if isinstance(bound, float) and dtype.is_floating_point:
        exact = torch.tensor(bound, dtype=dtype, device="cpu").item() == bound
        return scan.format_value(bound, dtype) if exact else repr(bound)
    return str(bound)


def _valid(template: str, finding: Finding) -> str:
    if finding.dim_size == 0:
        template = "the dimension is empty, so nothing is valid"
    elif not template:
        what = "indices" if finding.kind == "index" else "values"
        limits = {
            (True, True): "{low} to {high}",
            (True, False): "{low} or more",
            (False, True): "{high} or less",
            (False, False): "not NaN",
        }[finding.low is not None, finding.high is not None]
        template = f"valid {what} are {limits}"
    exempt = "" if finding.ignored is None else f", and {finding.ignored} is ignored"
    return _fill(template, finding) + exempt


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        singular, slash, plural = format_spec.partition("/")
        return f"{value} {singular if str(value) == '1' else plural}" if slash else str(value)


def _fill(template: str, finding: Finding) -> str:
    return _Formatter().format(
        template,
        value=finding.offenders[0].value.replace("nan", "NaN"),
        low=finding.low,
        high=finding.high,
        size=finding.dim_size,
        dim=finding.dim,
        op=finding.op,
        argument=finding.argument,
    )
