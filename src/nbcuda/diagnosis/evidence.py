"""What a cause is judged from: plain facts about a fault and its surroundings, with no tensors.

Names are here so that a fix can use them. No cause may be inferred from one.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from nbcuda.report import Finding, wording

Number = int | float

_POSITION_LIMITS = (
    "max_position_embeddings",
    "n_positions",
    "max_source_positions",
    "max_target_positions",
    "block_size",
    "max_seq_len",
)


@dataclass(frozen=True, kw_only=True)
class Array:
    """A tensor, NumPy array, column or list of numbers that the user's code can see.

    Attributes:
        least, most: Its extremes, NaN aside; None if it was too large to read.
        distinct: How many different values it has, if they are integers.
        values: All of them, if they are few.
        blank_rows: Indices along its first dimension at which it is wholly 0, false or -inf.
        full_rows: For a mask, those at which it is wholly true.
        tabular: It is a column of a data frame.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    least: Number | None = None
    most: Number | None = None
    has_nan: bool = False
    distinct: int | None = None
    values: tuple[Number, ...] = ()
    blank_rows: frozenset[int] = frozenset()
    full_rows: frozenset[int] = frozenset()
    tabular: bool = False


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """A tokenizer, a dict from words to ids, or an encoder of categories.

    Attributes:
        size: One more than its greatest id.
        base_size: The size before any token was added.
        tokens: What the offending ids stand for.
    """

    name: str
    kind: str  # "tokenizer", "dict" or "encoder"
    size: int
    base_size: int
    first_id: int = 0
    tokens: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """A finding, and what could be seen around it.

    Attributes:
        counts: How often each value of the argument occurs, NaN and the ignored value aside.
            Only some are here if the argument is huge.
        rows: Some of the argument's runs along its last dimension that hold offenders.
        config: The integer settings of the innermost running model that has a config.
        model: The name of the outermost running module.
        numbers: The user's variables that hold a single number.
        broken_parameters: The running model's parameters that hold NaN or an infinity.
        half_precision: The running model has float16 parameters, or autocasts to float16.
        training: Gradients are being recorded.
    """

    finding: Finding
    counts: Mapping[Number, int]
    rows: Sequence[Sequence[Number]] = ()
    arrays: Sequence[Array] = ()
    vocabularies: Sequence[Vocabulary] = ()
    config: Mapping[str, int] = field(default_factory=dict)
    model: str | None = None
    numbers: Mapping[str, Number] = field(default_factory=dict)
    broken_parameters: Sequence[str] = ()
    half_precision: bool = False
    training: bool = True

    @property
    def name(self) -> str:
        """The user's expression for the argument, in backticks, or else a description."""
        if self.finding.expression:
            return f"`{self.finding.expression}`"
        if self.finding.argument in ("target", "targets"):
            return "the target"
        return "the index" if self.finding.kind == "index" else "the input"

    @property
    def code(self) -> str:
        """The argument, to stand in a piece of code."""
        subject = wording.subject(self.finding)
        return f"({subject})" if re.search(r" [-+*/%&|<>=]+ ", subject) else subject

    @property
    def variety(self) -> str:
        return wording.counted(len(self.counts), "different value")

    @property
    def size(self) -> int:
        return self.finding.dim_size or 0

    @cached_property
    def bad(self) -> list[Number]:
        """The different offending values, in order, NaN aside."""
        low = -math.inf if self.finding.low is None else number(self.finding.low)
        high = math.inf if self.finding.high is None else number(self.finding.high)
        listed = {number(each.value) for each in self.finding.offenders if each.value != "nan"}
        counted = {value for value in self.counts if not low <= value <= high}
        return sorted(counted or listed)

    @property
    def only_bad(self) -> Number | None:
        """The offending value, if there is just one."""
        return self.bad[0] if len(self.bad) == 1 and not self.has_nan else None

    @property
    def has_nan(self) -> bool:
        return any(bin.low == "nan" and bin.count for bin in self.finding.histogram.bins)

    @cached_property
    def least(self) -> Number:
        """The least value, in this call and the earlier ones at its line."""
        earlier = [number(period.low) for period in self.finding.history]
        ignored = self.finding.ignored
        return min([*self.counts, *self.bad, *(v for v in earlier if str(v) != ignored)], default=0)

    @cached_property
    def most(self) -> Number:
        return max([*self.counts, *self.bad], default=0)

    @property
    def samples(self) -> int:
        """About how many values this call and the earlier ones have shown."""
        return math.prod(self.finding.shape) * self.finding.call

    @property
    def too_high(self) -> bool:
        """Every offender lies past the end of a dimension that is not empty."""
        return self.size > 0 and bool(self.bad) and self.bad[0] >= self.size

    def op_is(self, pattern: str) -> bool:
        return re.search(pattern, self.finding.op) is not None

    @property
    def is_loss(self) -> bool:
        return self.op_is("nll_loss|margin_loss|ctc_loss")

    @property
    def is_embedding(self) -> bool:
        return self.op_is("embedding")

    @property
    def picks_classes(self) -> bool:
        """The values are class labels: a loss's targets, or picks from a row of scores."""
        if self.is_loss or self.op_is("one_hot"):
            return True
        shape, dim = self.finding.source_shape or (), self.finding.dim
        if self.op_is(r"scatter_?$") and dim == 1:
            return True
        return not self.is_embedding and len(shape) > 1 and dim == len(shape) - 1

    @property
    def table(self) -> str:
        """What was indexed, for use in a sentence."""
        if self.is_embedding and self.finding.module:
            return f"`{self.finding.module}`"
        return "the embedding" if self.is_embedding else "the indexed tensor"

    @property
    def position_limit(self) -> str | None:
        """The model's setting that gives its number of positions, if that is what was indexed."""
        if self.config.get("vocab_size") == self.size and not self.counts_up:
            return None
        return position_setting(self.config, self.size)

    @property
    def indexes_vocabulary(self) -> bool:
        return self.config.get("vocab_size") == self.size and not self.position_limit

    @cached_property
    def counts_up(self) -> bool:
        """The offenders continue a run of consecutive numbers, as positions do."""
        for row in self.rows[:1]:
            first = next((i for i, value in enumerate(row) if value >= self.size), 0)
            run = row[max(first - 7, 0) : first + 1]
            restarts = row[first + 1 : first + 3] == row[:2] and not self.config  # as labels may
            return (
                not restarts
                and len(run) >= 4
                and list(run) == [run[0] + step for step in range(len(run))]
            )
        return False

    @cached_property
    def pads(self) -> bool:
        """One offending value fills the start or the end of its rows, and appears nowhere else."""
        if self.only_bad is None or len(self.finding.shape) < 2 or self.finding.count < 2:
            return False
        marks = ["".join("x" if v == self.only_bad else "." for v in row) for row in self.rows]
        return any(
            marks and all(re.fullmatch(side, each) for each in marks)
            for side in (r"\.+x+", r"x+\.+")
        )

    @cached_property
    def pool(self) -> Array | None:
        """The largest array that the values may have been drawn from, such as all the labels."""
        fitting = [
            array
            for array in self.arrays
            if array.distinct
            and array.least is not None
            and array.most is not None
            and array.least <= self.least
            and self.most <= array.most <= max(self.most * 2, self.most + 10)
            and math.prod(array.shape) > math.prod(self.finding.shape)
            and len(array.shape) <= max(len(self.finding.shape), 1)
            and array.distinct < math.prod(array.shape)
        ]
        return max(fitting, key=lambda array: math.prod(array.shape), default=None)

    @property
    def offending_rows(self) -> set[int]:
        return {each.position[0] for each in self.finding.offenders if each.position}

    def constant(self, value: Number) -> str:
        """The value, with the user's name for it, unless it is small enough to be a coincidence."""
        names = [name for name, each in self.numbers.items() if each == value]
        return f"{value} (`{names[0]}`)" if len(names) == 1 and abs(value) > 9 else str(value)


def number(text: str) -> Number:
    try:
        return int(text)
    except ValueError:
        return float(text)


def position_setting(config: Mapping[str, int], size: int) -> str | None:
    """The setting by which a model has `size` positions. Some keep two more rows for padding."""
    return next((key for key in _POSITION_LIMITS if size - config.get(key, -9) in (0, 2)), None)
