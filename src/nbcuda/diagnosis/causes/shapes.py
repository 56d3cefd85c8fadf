"""Causes in which the indices are right, and the tensor or the dimension is not."""

from __future__ import annotations

from nbcuda.diagnosis.causes.ranking import CERTAIN, FAIR, LIKELY, STRONG, WEAK, Verdict, cause
from nbcuda.diagnosis.evidence import Evidence


def _earlier_size(e: Evidence) -> int:
    return max((period.dim_size or 0 for period in e.finding.history), default=0)


@cause("empty_source")
def empty_source(e: Evidence) -> Verdict | None:
    """The indexed tensor has become empty."""
    if e.size:
        return None
    shape = f" has shape {list(e.finding.source_shape)}" if e.finding.source_shape else " is empty"
    if earlier := _earlier_size(e):
        return Verdict(
            CERTAIN,
            f"{e.table}{shape}, and had size {earlier} here before",
            "if a loop assigns a slice back to the name that it slices, give the slice a name of "
            "its own; if a filter kept nothing, handle that case first",
        )
    return Verdict(
        CERTAIN,
        f"{e.table}{shape}",
        "look for a slice past the end, a filter that kept nothing or a size of 0; "
        "`--trace` shows the line",
    )


@cause("global_index_on_slice")
def global_index_on_slice(e: Evidence) -> Verdict | None:
    """Indices into a whole tensor are applied to a slice, a filtered copy or a batch of it."""
    shape, dim = e.finding.source_shape, e.finding.dim
    if not e.too_high or e.is_loss or shape is None or dim is None:
        return None
    fix = "index the whole tensor, or compute the indices after slicing or filtering it"
    # A repeated value just past the end is a marker, rather than a position in something larger.
    doubt = 0.3 if e.only_bad == e.size and e.finding.count > 1 else 0
    doubt += 0.3 if e.is_embedding or e.picks_classes else 0
    for array in sorted(e.arrays, key=lambda array: array.shape):
        others = (array.shape[:dim], array.shape[dim + 1 :]) == (shape[:dim], shape[dim + 1 :])
        if array.name == e.finding.expression or array.shape == e.finding.shape:
            continue  # the index itself
        if others and len(array.shape) == len(shape) and array.shape[dim] > e.most:
            return Verdict(
                (STRONG + 0.02 if e.most > e.size else FAIR + 0.05) - doubt,
                f"the indices fit `{array.name}`, with size {array.shape[dim]}, but not this "
                f"tensor's {e.size}",
                f"if this is a part of `{array.name}`, {fix}",
            )
    if (earlier := _earlier_size(e)) > e.most:
        seen = f"the indices fit the size of {earlier} that this dimension had before"
        return Verdict(STRONG - 0.05 - doubt, seen, f"if this is a part of a larger tensor, {fix}")
    if e.most > e.size and not doubt and e.most < 50 * e.size:
        return Verdict(
            LIKELY if len(e.bad) > 1 else WEAK,
            f"the indices reach {e.most}, as if made for a tensor larger than {e.size}",
            f"if this is a part of a larger tensor, {fix}",
        )
    return None


@cause("wrong_dim")
def wrong_dim(e: Evidence) -> Verdict | None:
    """The indices belong to another dimension."""
    shape = e.finding.source_shape or ()
    if not e.too_high or e.is_loss or e.most == e.size or e.position_limit or e.indexes_vocabulary:
        return None
    fitting = [(size, dim) for dim, size in enumerate(shape) if size > e.most]
    if not fitting:
        return None
    size, dim = min(fitting)
    snug = size == e.most + 1 or (size <= 1.25 * e.most and len(e.bad) > 2)
    if e.is_embedding:
        weight = STRONG if snug and len(e.bad) > 2 else 0
        fix = f"if the sizes are swapped, write `Embedding({size}, {e.size})`"
    else:
        weight = STRONG + 0.05 if snug else LIKELY + 0.03 if e.size <= 4 or dim else WEAK + 0.1
        fix = f"if they are meant for it, index dimension {dim} and not {e.finding.dim}"
    seen = f"the values reach {e.most}, which fits dimension {dim} of the shape {list(shape)}"
    return Verdict(weight, seen, fix) if weight else None
