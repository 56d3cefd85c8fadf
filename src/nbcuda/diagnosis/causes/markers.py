"""Causes in which a value that means "nothing here" is taken for a real one."""

from __future__ import annotations

import math

from nbcuda.diagnosis.causes.ranking import CERTAIN, FAIR, LIKELY, STRONG, WEAK, Verdict, cause
from nbcuda.diagnosis.evidence import Evidence

_ROUND_MARKERS = (99, 255, 999, 9999, 65535, 99999, 2**31 - 1)


def _is_image(e: Evidence) -> bool:
    return len(e.finding.shape) > 2 or math.prod(e.finding.shape) >= 256


@cause("ignore_index_mismatch")
def ignore_index_mismatch(e: Evidence) -> Verdict | None:
    """Targets mark what to skip with a value that this call does not skip."""
    marker = e.only_bad
    if marker is None:
        return None
    if not e.is_loss:
        if marker != -100 and not (marker in (-1, 255) and e.picks_classes):
            return None
        return Verdict(
            CERTAIN if marker == -100 else LIKELY - 0.02 if marker == -1 else STRONG,
            f"every bad value is {marker}, which marks targets to skip, and only losses skip them",
            f"keep the mask `{e.code} != {marker}`, put a valid index at the other "
            "positions for this call, and leave those out of the result with the mask",
        )
    if marker < 0:
        # With no 0 beside it, -1 may be the name of a class.
        weight = FAIR - 0.05 if e.size == 2 and set(e.counts) == {-1, 1} else STRONG + 0.05
    elif marker in _ROUND_MARKERS or (marker > e.size + 1 and e.finding.count > 1 and e.least == 0):
        weight = STRONG + 0.03 if marker in _ROUND_MARKERS else FAIR + 0.05
    elif e.pads or (marker == e.size and _is_image(e) and e.least == 0):
        weight = STRONG if e.pads else FAIR + 0.1
    else:
        return None
    skipped = f"skips only {e.finding.ignored}" if e.finding.ignored else "skips no value"
    remedy = (
        f"pass `ignore_index={marker}`, or mark them with {e.finding.ignored}"
        if e.op_is("nll_loss")
        else "select the other targets before the loss"
    )
    return Verdict(
        weight,
        f"every bad target is {e.constant(marker)}, and this loss {skipped}",
        f"if it marks targets to skip, {remedy}",
    )


@cause("ignore_index_mismatch", "value")
def ignored_binary_target(e: Evidence) -> Verdict | None:
    """Binary targets mark what to skip, and this loss skips nothing."""
    marker = e.only_bad
    if e.finding.argument != "target" or marker not in (-100, -1, 255):
        return None
    return Verdict(
        STRONG + 0.05 if marker == -100 or {0, 1} <= set(e.counts) else WEAK,
        f"every bad target is {marker:g}, and binary cross-entropy has no `ignore_index`",
        f"if it marks targets to skip, select the rest with `{e.code} != {marker:g}`",
    )


@cause("negative_sentinel")
def negative_sentinel(e: Evidence) -> Verdict | None:
    """A negative value stands for padding, or for something missing."""
    marker = e.only_bad
    if marker is None or not -100_000 < marker < 0:
        return None
    if e.pads:
        seen = f"{e.constant(marker)} fills up the ends of rows, as padding does"
        fix = "pad with a valid id, such as a padding token's, and pass a mask that hides it"
    else:
        seen = (
            f"every bad value is {e.constant(marker)}, and negatives don't count from the end here"
        )
        fix = "if it stands for a missing or unknown entry, give that an id of its own, or drop it"
    if marker == -100:
        return Verdict(FAIR, seen, fix)
    return Verdict(LIKELY if e.is_loss else STRONG if marker == -1 or e.pads else LIKELY, seen, fix)


@cause("padding_sentinel")
def padding_sentinel(e: Evidence) -> Verdict | None:
    """A value past the end stands for padding, or for "not found"."""
    marker = e.only_bad
    if marker is None or not e.too_high or e.position_limit:
        return None
    if e.pads or e.config.get("pad_token_id") == marker:
        fix = "pad with a valid index, and mask those positions out of the result"
        if e.is_embedding and marker == e.size:
            fix = f"create {e.table} with `num_embeddings={e.size + 1}, padding_idx={marker}`"
        seen = (
            f"{e.constant(marker)} fills up the ends of rows, as padding does"
            if e.pads
            else f"{marker} is `pad_token_id`"
        )
        return Verdict(STRONG - 0.02, seen, fix)
    if e.finding.count < 2 and marker not in _ROUND_MARKERS:
        return None
    lookup = not (e.picks_classes or e.is_embedding)
    return Verdict(
        LIKELY + 0.08 if lookup or (marker in _ROUND_MARKERS and e.is_embedding) else WEAK + 0.08,
        f"every bad value is {e.constant(marker)}" + ", the size itself" * (marker == e.size),
        'if that means "none found", as it does in many searches, mask those entries out, or '
        "ask for no more results than exist",
    )


@cause("mask_pixel_values")
@cause("mask_pixel_values", "value")
def mask_pixel_values(e: Evidence) -> Verdict | None:
    """A mask holds the grey levels of its image file, and not class numbers."""
    if e.finding.kind == "value" and (e.finding.argument != "target" or e.has_nan):
        return None
    if (
        not _is_image(e)
        or (e.size and not e.picks_classes)
        or e.least < 0
        or not 30 <= e.most <= 255
    ):
        return None
    levels = sorted(e.counts)
    if set(levels) <= {0, 255}:
        return Verdict(
            CERTAIN if e.size <= 2 else LIKELY,
            f"{e.name} holds only {' and '.join(f'{v:g}' for v in levels)}, as a mask's file does",
            "if 255 is the foreground, turn pixels into classes where the mask is loaded: "
            f"`({e.code} > 127).{'long' if e.size else 'float'}()`",
        )
    greys = len(e.bad) > 1 and e.most >= 100 and len(e.bad) >= len(levels) / 2
    if e.finding.kind == "value":
        greys = greys and len(levels) < 16
    return Verdict(
        STRONG + 0.02 if greys else WEAK + 0.1,
        f"{e.name} holds {len(levels)} different values up to {e.most:g}, like grey levels",
        "if so, map each level to its class as the mask is loaded, and resize masks only with "
        "nearest-neighbour interpolation",
    )


@cause("empty_sequence")
def empty_sequence(e: Evidence) -> Verdict | None:
    """The last position of a sequence was computed as its length minus 1, and the length is 0."""
    if e.only_bad != -1 or e.is_loss or e.pads:
        return None
    rows = e.offending_rows
    fix = "drop empty sequences from the data, or give each at least one element"
    for array in e.arrays:
        if array.shape[:1] != e.finding.shape[:1] or array.blank_rows != rows:
            continue
        is_length = {value - 1 for value in array.values} == set(e.counts)
        if is_length or (array.shape[1:2] == (e.size,) and not e.is_embedding):
            what = "is 0" if is_length else "is empty"
            seen = f"the index is -1 exactly where `{array.name}` {what}, as in row {min(rows)}"
            return Verdict(CERTAIN, seen, fix)
    if e.op_is("gather") and e.finding.dim is not None and e.finding.shape[e.finding.dim] == 1:
        return Verdict(
            LIKELY if e.picks_classes else STRONG + 0.02,
            f"one position is picked from each row, and in row {min(rows)} it is -1",
            f"if that is a length minus 1, {fix}",
        )
    return None
