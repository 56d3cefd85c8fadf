"""The report: one immutable value that every view displays.

Tensor values are strings throughout, because a browser rounds large integers when it saves a
notebook. A field may be added with a default; none may change its meaning.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from nbcuda.report import codec, files, text, wording

if TYPE_CHECKING:
    import pandas as pd

MIME_TYPE = "application/vnd.nbcuda.report+json"
SCHEMA_VERSION = 1

Status = Literal["ok", "violation", "device_error", "error", "crashed", "timeout", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class Offender:
    """One value that is out of range, at its position in the argument as it was passed."""

    position: tuple[int, ...]
    value: str


@dataclass(frozen=True, kw_only=True)
class Bin:
    """An exact count of the values from `low` to `high`, both included.

    No bin straddles a bound. NaN, each infinity and an ignored value have bins of their own,
    in which `low` equals `high`.
    """

    low: str
    high: str
    count: int
    role: Literal["valid", "invalid", "ignored"]


@dataclass(frozen=True, kw_only=True)
class Histogram:
    """Every value of an argument, in bins that ascend, with NaN last. Widths may differ."""

    bins: tuple[Bin, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One call on the stack.

    Attributes:
        file: A path, or a label such as ``Cell In[4]``.
        source: The line as written, without its indentation.
        notebook: The line is in a notebook cell.
        library: The line is in an installed package or the standard library.
        span: Start and end, within `source`, of the expression that was running, if known.
    """

    file: str
    line: int
    function: str
    source: str
    notebook: bool
    library: bool = False
    span: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class Cause:
    """A likely reason for a finding: what was seen, and what to change."""

    id: str
    evidence: str
    fix: str


@dataclass(frozen=True, kw_only=True)
class OriginStep:
    """An operator that had a part in making the bad value or the bound."""

    op: str
    file: str
    line: int
    source: str


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One argument of one call that a CUDA kernel would have asserted on.

    Attributes:
        kind: ``index`` for a value outside a dimension, ``value`` for one outside the operator's
            domain.
        code: A stable name for this sort of fault, such as ``index-out-of-range``.
        message: What is wrong, in a sentence that makes sense alone. Code is in backticks.
        requirement: What would have been valid, such as ``valid indices are 0 to 9``.
        argument: The operator's name for the argument.
        expression: The calling code's name for it, or None if that is not known.
        quantity: What was scanned if not the argument itself, such as ``row sums``. The shape,
            offenders and histogram then describe that quantity.
        dim, dim_size: The dimension that was indexed. `dim` is None for a flat index, and both
            are None for kind ``value``.
        source_shape: The shape of the tensor that was indexed.
        low, high: The valid range, both ends included; None where there is no limit.
        ignored: A value that is exempt, such as a loss's ``ignore_index``.
        count: The exact number of offenders.
        offenders: The first 100 of them, in row-major order.
        frames: The stack, outermost first.
        module: The innermost running module, named from the user's variable where one holds it.
    """

    kind: Literal["index", "value"]
    code: str = ""
    message: str = ""
    requirement: str = ""
    op: str
    argument: str
    expression: str | None = None
    quantity: str | None = None
    shape: tuple[int, ...]
    dtype: str
    device: str
    dim: int | None = None
    dim_size: int | None = None
    source_shape: tuple[int, ...] | None = None
    low: str | None = None
    high: str | None = None
    ignored: str | None = None
    count: int
    offenders: tuple[Offender, ...] = ()
    histogram: Histogram = field(default_factory=Histogram)
    frames: tuple[Frame, ...] = ()
    module: str | None = None
    causes: tuple[Cause, ...] = ()
    dataset_rows: tuple[int, ...] = ()
    origin: tuple[OriginStep, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DeviceAssert:
    """An assert that really fired, with its repeats (one `line` for each GPU thread) folded.

    Attributes:
        ops: The operators known to print this condition; empty for an unknown kernel.
        location: The kernel's ``file:line``.
    """

    ops: tuple[str, ...] = ()
    kernel: str
    condition: str
    location: str = ""
    lines: int


@dataclass(frozen=True, kw_only=True)
class Failure:
    """The exception, signal or timeout that ended a run, and its stack where that is known."""

    type: str
    message: str
    frames: tuple[Frame, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Where the checks ran. `scan_backend` is ``triton`` or ``torch``."""

    torch: str | None = None
    scan_backend: str | None = None
    rank: int | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The outcome of a checked run.

    Attributes:
        error: What ended the run, unless that was a finding.
        warnings: Whatever went unchecked, or may differ from the notebook.
        calls_checked: How many operator calls had their arguments checked.
        notes: Plain facts about the run, such as which of its results were kept.
    """

    schema_version: int = SCHEMA_VERSION
    status: Status
    findings: tuple[Finding, ...] = ()
    device_asserts: tuple[DeviceAssert, ...] = ()
    error: Failure | None = None
    warnings: tuple[str, ...] = ()
    environment: Environment = field(default_factory=Environment)
    calls_checked: int = 0
    notes: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, text: str) -> Report:
        """Read a report from `to_json`'s text. Raises ValueError if it is not one."""
        return codec.decode(cls, text, SCHEMA_VERSION)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a report that `save` wrote. Raises ValueError if the file is not one."""
        try:
            return cls.from_json(files.read(path))
        except ValueError as error:
            raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON, atomically. It holds values from your tensors."""
        files.write(path, self.to_json() + "\n")

    def to_json(self) -> str:
        """The report as JSON text."""
        return codec.encode(self)

    def to_text(self) -> str:
        """The report as a compiler would print it."""
        return text.render(self)

    def to_html(self) -> str:
        """The report as one self-contained HTML page."""
        from nbcuda import views

        return views.page(self)

    def to_frame(self) -> pd.DataFrame:
        """The listed offenders, one to a row."""
        from nbcuda import views

        return views.offenders_frame(self)

    def _ipython_display_(self) -> None:
        from nbcuda import views

        views.show(self)

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<nbcuda.Report {self.status}: {wording.headline(self)}>"
