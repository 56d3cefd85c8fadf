"""One check, from the notebook's variables to a report."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field, replace

from IPython.core.interactiveshell import InteractiveShell

from nbcuda import state
from nbcuda.kernel import endings
from nbcuda.kernel.disposable import Worker
from nbcuda.kernel.execution import Execution
from nbcuda.kernel.frontend import FrontEnd
from nbcuda.kernel.relay import Relay
from nbcuda.kernel.spare import Spare
from nbcuda.report import Report


@dataclass(frozen=True, kw_only=True)
class Job:
    """A cell and how to check it.

    Attributes:
        cell: The text below the ``%%cudacheck`` line.
        inputs: Names to send besides those that the cell is seen to need.
        outputs: Names to bring back after a clean run.
        timeout: Seconds for the cell itself, not counting the start, the copying or `input()`.
        output_limit: Bytes of output to show.
    """

    cell: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    timeout: float | None = None
    output_limit: int


@dataclass(frozen=True)
class Outcome:
    """A report, and the values of the job's outputs if its status is ``ok``."""

    report: Report
    values: dict[str, object] = field(default_factory=dict)


def run_check(shell: InteractiveShell, job: Job, spare: Spare) -> Outcome:
    """Run a job in a worker and discard the worker. Changes nothing in the notebook.

    Raises StateError, before anything runs, if the inputs can't be sent.
    """
    # An output that the cell changes without naming it, or leaves alone, has to go out as well.
    kept = [name for name in job.outputs if name in shell.user_ns and not _mentions(job.cell, name)]
    try:
        inputs = state.pack_inputs(shell, job.cell, (*job.inputs, *kept))
        outcome = _in_worker(FrontEnd(shell), job, inputs, spare)
    except KeyboardInterrupt:
        return Outcome(endings.interrupted())
    report = outcome.report
    report = replace(report, warnings=tuple(dict.fromkeys([*inputs.warnings, *report.warnings])))
    if report.status == "ok":
        return Outcome(replace(report, notes=(*report.notes, _kept(job.outputs))), outcome.values)
    if job.outputs:
        note = f"{_listed(job.outputs)} did not come back, because the run was not clean"
        report = replace(report, notes=(*report.notes, note))
    return Outcome(report)


def _in_worker(front_end: FrontEnd, job: Job, inputs: state.Parcel, spare: Spare) -> Outcome:
    assignment = {
        "count": front_end.execution_count,
        "cells": front_end.cell_counts(),
        "config": front_end.display_config(),
        "outputs": job.outputs,
        "output_limit": job.output_limit,
    }
    # A spare can still die on its way to being ready, of an import that the cell doesn't need.
    if warm := spare.take():
        with contextlib.closing(warm):
            if warm.assign(assignment):
                return _execute(warm, front_end, job, inputs)
    with contextlib.closing(spare.start_cold()) as cold:
        if cold.assign(assignment):
            return _execute(cold, front_end, job, inputs)
        report = endings.crashed(cold.child.returncode, cold.early_output)
        return Outcome(
            replace(report, notes=("this happened as it started; the cell did not run",))
        )


def _execute(worker: Worker, front_end: FrontEnd, job: Job, inputs: state.Parcel) -> Outcome:
    execution = Execution(worker, front_end, Relay(front_end, job.output_limit), job.cell)
    report = execution.run(inputs, job.timeout, wants_outputs=bool(job.outputs))
    return Outcome(report, execution.values)


def _mentions(cell: str, name: str) -> bool:
    return re.search(rf"\b{name}\b", cell) is not None


def _kept(outputs: tuple[str, ...]) -> str:
    if not outputs:
        return "the cell's assignments and training were not kept"
    return f"{_listed(outputs)} came back; the cell's other assignments and training were not kept"


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)
