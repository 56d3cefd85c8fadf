"""Causes of values outside an operator's domain."""

from __future__ import annotations

import math

from nbcuda.diagnosis.causes.ranking import CERTAIN, FAIR, LIKELY, STRONG, Verdict, cause
from nbcuda.diagnosis.evidence import Evidence

_FLOAT16_MAX = 65504


def _span(e: Evidence) -> str:
    return f"{e.name} runs from {min([*e.counts, *e.bad]):.4g} to {e.most:.4g}"


def _is_target(e: Evidence) -> bool:
    return e.finding.argument == "target"


@cause("logits_as_probabilities", "value")
def logits_as_probabilities(e: Evidence) -> Verdict | None:
    """Raw scores, or log-probabilities, are given where probabilities belong."""
    if e.finding.code != "invalid-probability" or e.finding.quantity or _is_target(e):
        return None
    if not e.bad or e.bad == [math.inf]:
        return None
    if e.op_is("binary_cross"):
        fix = "if these are logits, use `BCEWithLogitsLoss` or `binary_cross_entropy_with_logits`"
        if e.bad[0] > -1e-3 and e.bad[-1] < 1.001:
            fix = "if an epsilon or rounding pushes probabilities over the edge, work with logits"
    else:
        squash = "softmax(-1)" if e.op_is("multinomial") else "sigmoid()"
        fix = f"if these are logits, sample from `{e.code}.{squash}`"
    return Verdict(FAIR if e.has_nan else STRONG, f"{_span(e)}, as raw scores do", fix)


@cause("target_not_normalized", "value")
def target_not_normalized(e: Evidence) -> Verdict | None:
    """The targets of binary cross-entropy are on another scale than 0 to 1."""
    if not (e.op_is("binary_cross") and _is_target(e) and e.bad):
        return None
    if set(e.counts) <= {-1, 1}:
        fix = f"map -1 and 1 to 0 and 1 with `({e.code} + 1) / 2`"
    elif e.least < 0:
        fix = "use targets from before they were standardised, or a loss such as `mse_loss`"
    elif 16 < e.most <= 255:
        fix = f"if these are pixels, divide {e.name} by 255"
    else:
        fix = "scale the targets to lie from 0 to 1; if they are classes, use `cross_entropy`"
    return Verdict(STRONG, _span(e), fix)


@cause("nan_input", "value")
def nan_input(e: Evidence) -> Verdict | None:
    """NaN came from the data, an earlier operator or a training step that went wrong."""
    if not e.has_nan and math.inf not in e.bad:
        return None
    if e.broken_parameters:
        return Verdict(
            STRONG + 0.05,
            f"the weights are no longer finite, in `{e.broken_parameters[0]}` among others"
            if len(e.broken_parameters) > 1
            else f"`{e.broken_parameters[0]}` is no longer finite",
            "an earlier step applied a bad gradient: `--trace` shows the operator that made it, "
            "such as `sqrt` or `log` at 0; if none did, lower the learning rate",
        )
    fix = (
        "remove what makes the first NaN, such as 0/0 or a missing value; `--trace` shows the line"
    )
    for array in e.arrays:
        if array.has_nan and array.shape != e.finding.shape:
            return Verdict(STRONG - 0.05, f"`{array.name}` already holds NaN", fix)
    return Verdict(LIKELY, f"{e.name} is not finite, so the fault lies before this call", fix)


@cause("all_masked", "value")
def all_masked(e: Evidence) -> Verdict | None:
    """A mask or a filter hides every choice in a row."""
    if e.finding.code != "invalid-probability" or e.broken_parameters:
        return None
    rows = e.offending_rows
    fix = "leave one choice open in each row, or skip the rows that have none"
    if e.finding.quantity:
        return Verdict(STRONG, "every weight in a row is 0", fix) if e.bad == [0] else None
    if not e.has_nan or not rows:
        return None
    for array in e.arrays:
        if len(array.shape) < 2 and len(e.finding.shape) > 1:
            continue
        if array.least == -math.inf and array.blank_rows >= rows:
            what = "-inf"
        elif array.dtype in ("bool", "uint8", "int64") and array.most in (0, 1):
            same = array.shape == e.finding.shape or len(rows) < e.finding.shape[0]
            matches = rows in (array.blank_rows, array.full_rows)
            if not (same and matches and array.shape[0] == e.finding.shape[0]):
                continue
            what = "false" if rows == array.blank_rows else "true"
        else:
            continue
        seen = f"every value in `{array.name}[{min(rows)}]` is {what}"
        return Verdict(CERTAIN, f"{seen}, and a softmax over nothing is NaN", fix)
    if e.op_is("multinomial") and all(all(map(math.isnan, row)) for row in e.rows):
        some = e.finding.count < math.prod(e.finding.shape)
        return Verdict(
            LIKELY + 0.02 if some else FAIR,
            "whole rows are NaN, as after a softmax of nothing but -inf",
            f"if a mask hides all of row {min(rows)}, {fix}",
        )
    return None


@cause("fp16_overflow", "value")
def fp16_overflow(e: Evidence) -> Verdict | None:
    """A value grew past 65504, the largest in float16."""
    if not e.has_nan and math.inf not in e.bad:
        return None
    fix = "compute that part in float32, with `.float()`, or use bfloat16"
    halves = [array for array in e.arrays if array.dtype == "float16"]
    if e.finding.dtype == "float16" and not e.has_nan:
        return Verdict(CERTAIN, f"a value passed {_FLOAT16_MAX}, the largest in float16", fix)
    for array in halves:
        if array.most == math.inf:
            return Verdict(STRONG + 0.07, f"`{array.name}` has overflowed float16 to inf", fix)
    for name, divisor in e.numbers.items():
        for array in halves:
            if (
                0 < divisor < 0.01
                and array.shape == e.finding.shape
                and (array.most or 0) / divisor > _FLOAT16_MAX
            ):
                return Verdict(
                    STRONG + 0.02,
                    f"`{array.name}` is float16 and reaches {array.most:.4g}, which overflows if "
                    f"divided by `{name}`, {divisor:g}",
                    f"{fix}; to always pick the best, use `argmax`",
                )
    if halves or e.half_precision or e.finding.dtype == "float16":
        seen = f"the model computes in float16, where anything past {_FLOAT16_MAX} becomes inf"
        return Verdict(STRONG - 0.03, seen, f"if `--trace` shows an overflow, {fix}")
    return None
