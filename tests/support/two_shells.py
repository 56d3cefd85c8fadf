"""Run a cell both ways: in a notebook process, and in a worker process fed by nbcuda.state.

Both are forked from a server that has only imported libraries, so each starts clean and at once.
"""

import multiprocessing
import os
import socket
import traceback
from dataclasses import dataclass, field

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "torch._dynamo", "pandas", "IPython.core.interactiveshell", "nbcuda.state", __name__]
)


@dataclass
class Outcome:
    """`here` and `there` are the repr of the cell's last expression, or its error."""

    here: str = ""
    there: str = ""
    after: str = ""
    names: tuple = ()
    nbytes: int = 0
    warnings: list = field(default_factory=list)


def new_shell():
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.showtraceback = lambda *args, **kwargs: None
    return shell


def _run(shell, cell):
    result = shell.run_cell(cell, store_history=True)
    error = result.error_before_exec or result.error_in_exec
    return repr(result.result) if error is None else f"{type(error).__name__}: {error}"


def _notebook(connection, setup, cell, include, outputs, after):
    from nbcuda import state

    shell = new_shell()
    for source in setup:
        shell.run_cell(source, store_history=True).raise_error()
    try:
        parcel = state.pack_inputs(shell, cell, include)
    except state.StateError as error:
        return {"there": f"StateError: {error}"}
    parcel.send(connection)
    facts = {"names": parcel.names, "nbytes": parcel.nbytes, "warnings": list(parcel.warnings)}
    if not outputs:
        return {**facts, "here": _run(shell, cell)}
    if connection.recv(1, socket.MSG_PEEK):
        shell.user_ns.update(state.unpack_outputs(shell, connection))
    return {**facts, "after": _run(shell, after)}


def _worker(connection, cell, outputs):
    from nbcuda import state

    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    shell = new_shell()
    if not connection.recv(1, socket.MSG_PEEK):
        return {}
    try:
        warnings = list(state.unpack_inputs(shell, connection))
        there = _run(shell, cell)
        if outputs:
            state.pack_outputs(shell, outputs).send(connection)
    except state.StateError as error:
        return {"there": f"StateError: {error}"}
    return {"there": there, "warnings": warnings}


def _main(results, directory, side, connection, *args):
    os.chdir(directory)
    multiprocessing.set_start_method(None, force=True)
    try:
        with connection:
            results.send(side(connection, *args))
    except BaseException:
        results.send(traceback.format_exc())


def both_ways(directory, setup, cell, *, include=(), outputs=(), after="None"):
    """Run `setup` in a notebook, then `cell` there and in a worker.

    With `outputs`, the notebook takes those from the worker and runs `after` instead.
    """
    setup = [setup] if isinstance(setup, str) else setup
    sides = ((_notebook, setup, cell, include, outputs, after), (_worker, cell, outputs))
    running = []
    for (side, *args), connection in zip(sides, socket.socketpair(), strict=True):
        reader, writer = _context.Pipe(duplex=False)
        with connection, writer:
            process = _context.Process(
                target=_main, args=(writer, directory, side, connection, *args)
            )
            process.start()
        running.append((process, reader))
    outcome = Outcome()
    try:
        for _, reader in running:
            facts = reader.recv()
            assert isinstance(facts, dict), facts
            outcome.warnings += facts.pop("warnings", [])
            vars(outcome).update(facts)
    finally:
        for process, reader in running:
            process.kill()
            process.join()
            reader.close()
    return outcome
