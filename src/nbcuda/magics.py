"""The ``%%cudacheck`` magic."""

from __future__ import annotations

import atexit
import contextlib
import keyword
import math
import re
from collections.abc import Iterable

from IPython.core import magic_arguments
from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class
from traitlets import Bool, Int, observe

from nbcuda import state, views
from nbcuda.kernel import Job, Spare, run_check
from nbcuda.report import Failure, Report, remember, wording

# Ways to bind a name that the source doesn't spell out.
_DYNAMIC = re.compile(
    r"\b(exec|eval|globals|locals|vars|get_ipython|__main__)\b|\bimport\s*\*|^\s*%", re.MULTILINE
)


class CheckFailed(Exception):
    """Stops Run All at a cell whose report is not ``ok``."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


@magics_class
class CudaCheck(Magics):
    """Runs cells under nbcuda's checks, in a kernel that is then thrown away."""

    spare = Bool(True, help="Keep a kernel warm for the next check. It holds no GPU memory.").tag(
        config=True
    )
    output_limit = Int(
        2_000_000, min=0, help="How many bytes of a checked cell's output to show."
    ).tag(config=True)

    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        self._spare = Spare(widgets=hasattr(shell, "kernel"))
        super().__init__(shell)

    @magic_arguments.magic_arguments()
    @magic_arguments.argument(
        "-i",
        dest="inputs",
        action="append",
        default=[],
        metavar="NAMES",
        help="Also send these variables, separated by commas. Those the cell names go anyway.",
    )
    @magic_arguments.argument(
        "-o",
        dest="outputs",
        action="append",
        default=[],
        metavar="NAMES",
        help="Bring these variables back to the notebook after a clean run.",
    )
    @magic_arguments.argument(
        "--timeout", metavar="SECONDS", help="Stop the cell when it has run for this long."
    )
    @magic_arguments.argument(
        "--no-raise-error",
        dest="raise_error",
        action="store_false",
        help="Let Run All go on whatever the report says.",
    )
    @cell_magic
    def cudacheck(self, line: str, cell: str) -> None:
        """Run the cell in a disposable kernel, checking each index before it reaches the GPU.

        The notebook's variables and CUDA context stay as they are, but files that the cell writes
        are real. `nbcuda.last_report()` returns the report.
        """
        try:
            job, raise_error = self._parse(line, cell)
            outcome = run_check(self.shell, job, self._spare)
        except BaseException as error:
            refusal = UsageError(str(error)) if isinstance(error, state.StateError) else error
            _remember_refusal(refusal)
            if refusal is error:
                raise
            raise refusal from None
        remember(outcome.report)
        self.shell.push(outcome.values)
        views.show(outcome.report)
        self._warm()
        if raise_error and outcome.report.status != "ok":
            raise CheckFailed(wording.headline(outcome.report))

    def _parse(self, line: str, cell: str) -> tuple[Job, bool]:
        words = re.sub(r"\s*,\s*(?!\s*-)", ",", line.partition("#")[0]).split()
        arguments, unknown = self.cudacheck.parser.parse_known_args(words)
        if unknown:
            raise UsageError(
                f"%%cudacheck does not take `{unknown[0]}`; "
                "it takes -i NAMES, -o NAMES, --timeout SECONDS and --no-raise-error"
            )
        if not cell.strip():
            raise UsageError("the cell is empty; put the code to check below the %%cudacheck line")
        if cell.lstrip().startswith("%%cudacheck"):
            raise UsageError("the cell starts with %%cudacheck twice; remove one")
        job = Job(
            cell=cell,
            inputs=_names("-i", arguments.inputs),
            outputs=_names("-o", arguments.outputs),
            timeout=None if arguments.timeout is None else _seconds(arguments.timeout),
            output_limit=self.output_limit,
        )
        for name in job.outputs:
            if not _could_hold(self.shell, cell, name):
                raise UsageError(f"-o: neither the cell nor the notebook defines `{name}`")
        return job, arguments.raise_error

    def _after_cell(self, result: ExecutionResult | None) -> None:
        # IPython refuses a magic with no body before calling it.
        if result and isinstance(result.error_in_exec, UsageError):
            source = result.info.raw_cell if result.info else None
            if source and source.lstrip().startswith("%%cudacheck"):
                _remember_refusal(result.error_in_exec)
        self._warm()

    def _warm(self) -> None:
        # A check's own worker has no use for a spare.
        if self.spare and not getattr(self.shell, "disposable", False):
            # If no process can be started now, the next check will try again and say why.
            with contextlib.suppress(OSError):
                self._spare.warm(state.modules_to_preload(self.shell))

    @observe("spare")
    def _spare_changed(self, change: object) -> None:
        if not self.spare:
            self._spare.close()


def load_ipython_extension(shell: InteractiveShell) -> None:
    unload_ipython_extension(shell)
    magics = CudaCheck(shell)
    shell.register_magics(magics)
    shell.events.register("post_run_cell", magics._after_cell)
    atexit.register(magics._spare.close)
    magics._warm()


def unload_ipython_extension(shell: InteractiveShell) -> None:
    assert shell.magics_manager
    magics = shell.magics_manager.registry.pop(CudaCheck.__name__, None)
    if magics is not None:
        shell.magics_manager.magics["cell"].pop("cudacheck", None)
        shell.configurables.remove(magics)
        shell.events.unregister("post_run_cell", magics._after_cell)
        atexit.unregister(magics._spare.close)
        magics._spare.close()


def _names(flag: str, lists: Iterable[str]) -> tuple[str, ...]:
    names = [name for names in lists for name in names.split(",") if name]
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"{flag} takes names of variables, and `{name}` is not one")
    return tuple(dict.fromkeys(names))


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"--timeout takes a number of seconds above 0, not `{text}`")


def _could_hold(shell: InteractiveShell, cell: str, name: str) -> bool:
    """False only if `name` is sure to be unbound when the cell has run."""
    if name in shell.user_ns or re.search(rf"\b{name}\b", cell) or _DYNAMIC.search(cell):
        return True
    # The cell may call a function of the notebook's that binds it.
    binds = re.compile(rf"\bglobal\b.*\b{name}\b|\b(exec|globals)\(")
    assert shell.history_manager
    history = shell.history_manager.input_hist_raw
    return any(
        binds.search(source) and re.search(r"\b(def|lambda)\b", source) for source in history
    )


def _remember_refusal(error: BaseException) -> None:
    """Replace the last report, which would otherwise pass for this check's."""
    failure = Failure(type=type(error).__name__, message=str(error))
    remember(Report(status="error", error=failure, notes=("the cell was not checked",)))
