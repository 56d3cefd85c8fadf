"""Causes in how classes and ids are numbered."""

from __future__ import annotations

from nbcuda.diagnosis.causes.ranking import CERTAIN, FAIR, LIKELY, STRONG, WEAK, Verdict, cause
from nbcuda.diagnosis.evidence import Evidence
from nbcuda.report import wording


def _is_stray(e: Evidence) -> bool:
    """One far-off value among many good ones says nothing about the numbering."""
    return (
        e.finding.count == 1
        and e.most > 2 * e.size + 2
        and (e.pool is None or e.pool.distinct == e.size + 1)
    )


def _listed(e: Evidence) -> str:
    values = sorted(e.counts)
    shown = values if len(values) <= 6 else [*values[:3], "...", *values[-2:]]
    return ", ".join(map(str, shown))


@cause("labels_one_based")
def labels_one_based(e: Evidence) -> Verdict | None:
    """Labels run from 1 to the number of classes, and torch counts from 0."""
    if not e.too_high or e.most != e.size or e.least < 1:
        return None
    fix = f"subtract 1 from {e.name} where the data is loaded, so that they run 0 to {e.size - 1}"
    if e.pool and e.pool.least == 0:
        return None
    if e.pool and (e.pool.least, e.pool.most) == (1, e.size):
        weight = CERTAIN if e.picks_classes else LIKELY - 0.04
        return Verdict(weight, f"`{e.pool.name}` runs from 1 to {e.size}, with no 0", fix)
    chance_of_no_zero = (e.size / (e.size + 1)) ** e.samples
    if e.picks_classes:
        weight = STRONG if chance_of_no_zero < 0.3 and e.least == 1 else LIKELY + 0.05
    else:
        weight = FAIR + 0.08 if chance_of_no_zero < 0.5 or e.least == 1 else WEAK
    seen = f"the values run from {e.least} to exactly {e.size}, with no 0"
    return Verdict(weight, seen, f"if they are numbered from 1, {fix}")


@cause("labels_one_based", "value")
def binary_labels_one_based(e: Evidence) -> Verdict | None:
    """The two classes are numbered 1 and 2."""
    if e.op_is("binary_cross") and e.finding.argument == "target" and set(e.counts) == {1, 2}:
        return Verdict(STRONG + 0.02, f"{e.name} holds only 1 and 2", f"subtract 1 from {e.name}")
    return None


@cause("too_few_classes")
def too_few_classes(e: Evidence) -> Verdict | None:
    """The model has fewer outputs, or rows, than the data has classes."""
    if not e.too_high or _is_stray(e) or e.position_limit or e.most > 1_000_000:
        return None
    needed = int(max(e.most, (e.pool and e.pool.most) or 0)) + 1
    if not e.picks_classes:
        if not e.is_embedding or e.indexes_vocabulary:
            return None
        return Verdict(
            FAIR + 0.03 if len(e.finding.shape) == 1 or len(e.bad) > 1 else WEAK,
            f"{e.name} reaches {e.constant(e.most)}, and {e.table} has {e.size} rows",
            f"if that is a real class, create it with `num_embeddings={needed}`; if it was "
            "written for a larger model, derive it from this one's size",
        )
    classes = wording.counted(e.size, "class", "classes")
    seen = f"{e.name} reaches {e.most}, and there is room for only {classes}"
    weight = LIKELY + 0.02 if e.most < 3 * e.size + 5 else FAIR + 0.05
    if len(e.counts) > e.size and len(e.bad) > 1:
        weight = STRONG
        seen = f"{e.name} has {e.variety}, for {classes}"
    if e.pool and e.pool.distinct and e.pool.distinct > e.size:
        weight = STRONG + 0.02 if e.pool.distinct > 0.8 * needed else weight
        seen = f"`{e.pool.name}` has {e.pool.distinct} different values, for {classes}"
    if e.only_bad == 255 and e.size < 200:
        weight = WEAK
    if e.config.get("num_labels") == e.size:
        default = ", its default" * (e.size == 2)
        seen += f"; the model has `num_labels={e.size}`{default}"
        return Verdict(weight + 0.02, seen, f"build or load it with `num_labels={needed}` or more")
    if e.op_is("one_hot"):
        return Verdict(weight, seen, f"if these are all real classes, pass `num_classes={needed}`")
    return Verdict(weight, seen, f"if these are all real classes, give the model {needed} outputs")


@cause("labels_not_contiguous")
def labels_not_contiguous(e: Evidence) -> Verdict | None:
    """There are few enough classes, but their ids have gaps."""
    if not (e.too_high and e.picks_classes) or _is_stray(e):
        return None
    fix = f"map each id to a class from 0 to {e.size - 1}, with one table for all the data"
    pool = e.pool
    if pool and pool.distinct and pool.least is not None and pool.most is not None:
        has_gaps = pool.most - pool.least >= pool.distinct
        if pool.distinct <= e.size and (has_gaps or pool.least > 1):
            seen = (
                f"`{pool.name}` has only {pool.distinct} different values, but reaches {pool.most}"
            )
            return Verdict(STRONG + (0.05 if has_gaps else -0.03), seen, fix)
        if not has_gaps:
            return None
    span = e.most - min(e.counts, default=e.most) + 1
    if len(e.counts) > e.size or (span == len(e.counts) and e.least <= 1):
        return None
    repeated = sum(e.counts.values()) >= 3 * len(e.counts) and len(e.counts) > 1
    return Verdict(
        STRONG - 0.05 if repeated else LIKELY - 0.05,
        f"{e.name} holds {_listed(e)}: few enough for {e.size} classes, but not numbered from 0",
        f"if these are the dataset's own ids, {fix}",
    )


@cause("labels_not_contiguous")
def signed_labels(e: Evidence) -> Verdict | None:
    """The two classes are numbered -1 and 1."""
    if e.picks_classes and e.size == 2 and set(e.counts) == {-1, 1} and not e.finding.history:
        seen = f"{e.name} holds only -1 and 1, for two classes"
        return Verdict(CERTAIN, seen, f"map them to 0 and 1 with `({e.code} + 1) // 2`")
    return None


@cause("ids_not_remapped")
def ids_not_remapped(e: Evidence) -> Verdict | None:
    """The values are ids from the data, and not positions in the tensor."""
    if not e.too_high or _is_stray(e) or e.position_limit:
        return None
    if e.least > 1 and e.most - e.least < e.size and e.most > e.size and len(e.counts) > 2:
        snug = e.most - e.least >= 0.7 * (e.size - 1)
        return Verdict(
            LIKELY if e.is_loss or not snug else STRONG + 0.03,
            f"the values run from {e.least} to {e.most}, which would fit in {e.size} if they "
            "started at 0",
            f"if {e.least} is the lowest there is, subtract it from {e.name}",
        )
    if e.is_loss or e.most == e.size or len(e.counts) > 2 * e.size:
        return None
    scattered = len(e.bad) > 1 and e.most > 2 * e.size and len(e.counts) <= e.size
    if e.pool and e.pool.distinct == e.size:
        scattered = True
    return Verdict(
        STRONG - 0.04 if scattered and not e.indexes_vocabulary else WEAK + 0.05,
        f"{e.name} has {e.variety}, but reaches {e.most}, against a size of {e.size}",
        f"if they are ids from the data, map them to 0 to {e.size - 1}, as "
        "`pandas.Index(all_ids).get_indexer(ids)` does",
    )


@cause("off_by_one")
def off_by_one(e: Evidence) -> Verdict | None:
    """A size was used as an index, or the greatest index as a size."""
    if e.only_bad == -1 and e.most < e.size - 1:
        return Verdict(
            WEAK + 0.1,
            f"the values run from -1 to {e.most}",
            f"if 1 is subtracted from {e.name} though it already starts at 0, remove that",
        )
    if not e.too_high or e.only_bad != e.size:
        return None
    seen = f"the only bad value is {e.size}, the size itself"
    if e.is_embedding or e.picks_classes:
        fix = f"if the size came from the greatest id, add 1 to make it {e.size + 1}"
    else:
        fix = (
            f"if {e.name} comes from rounding, a count or a range that includes its end, "
            f"make that end at {e.size - 1}"
        )
    return Verdict(LIKELY - 0.02 if e.picks_classes else LIKELY, seen, fix)
