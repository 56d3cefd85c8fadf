"""A real kernel in a scratch folder, driven as a front end would drive it."""

import ast
import contextlib
import queue
import re
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from nbcuda import Report

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class Cell:
    """One execution: its reply, and everything that was published for it, in order."""

    request_id: str
    reply: dict = field(default_factory=dict)
    messages: list = field(default_factory=list)
    report: Report | None = None

    @property
    def ok(self):
        return self.reply["status"] == "ok"

    @property
    def count(self):
        return self.reply["execution_count"]

    def contents(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def stream(self, name):
        return "".join(part["text"] for part in self.contents("stream") if part["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def plain_stdout(self):
        return _COLOUR.sub("", self.stdout)

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def displays(self):
        return [content["data"] for content in self.contents("display_data")]

    @property
    def result(self):
        """The text of the last expression, or None."""
        results = self.contents("execute_result")
        return results[-1]["data"]["text/plain"] if results else None

    @property
    def tracebacks(self):
        return [_COLOUR.sub("", "\n".join(error["traceback"])) for error in self.contents("error")]


class _ThisInterpreter(KernelManager):
    @property
    def kernel_spec(self):
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, language="python")


class Notebook:
    """Use as a context manager. `arguments` go to the kernel, as in ``--CudaCheck.spare=False``."""

    def __init__(self, *arguments, env=None):
        self._options = {"extra_arguments": ["--HistoryManager.hist_file=:memory:", *arguments]}
        if env:
            self._options["env"] = env

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="notebook-"))
        self.manager = _ThisInterpreter(transport="ipc", ip=str(self.folder / ".kernel"))
        self.manager.start_kernel(cwd=self.folder, **self._options)
        self.client = self.manager.client()
        try:
            self.client.start_channels()
            self.client.wait_for_ready(timeout=120)
            self.define("%load_ext nbcuda")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, code, *, answers=None, interrupt_on=None, timeout=180):
        """Run a cell. `answers` feed `input()`; printing `interrupt_on` presses the stop button."""
        allow_stdin = answers is not None
        cell = Cell(self.client.execute(code, allow_stdin=allow_stdin, stop_on_error=False))
        answers = list(answers or ())
        deadline = time.monotonic() + timeout
        while not self._collect(cell):
            if answers:
                with contextlib.suppress(queue.Empty):
                    cell.messages.append(self.client.get_stdin_msg(timeout=0.01))
                    self.client.input(answers.pop(0))
            if interrupt_on and interrupt_on in cell.stdout:
                interrupt_on = None
                self.manager.interrupt_kernel()
            if time.monotonic() > deadline:
                raise TimeoutError(f"no reply to {code!r}; its output: {cell.stdout}{cell.stderr}")
        while not cell.reply:
            reply = self.client.get_shell_msg(timeout=timeout)
            if reply["parent_header"].get("msg_id") == cell.request_id:
                cell.reply = reply["content"]
        return cell

    def define(self, code):
        """Run a cell that must succeed."""
        cell = self.run(code)
        assert cell.ok, "\n".join([cell.stderr, *cell.tracebacks])
        return cell

    def value(self, expression):
        """The value of an expression whose repr is a literal. Leaves no trace in the notebook."""
        code = f"repr(({expression}))"
        reply = self.client.execute(
            "", silent=True, user_expressions={"value": code}, reply=True, timeout=60
        )
        outcome = reply["content"]["user_expressions"]["value"]
        assert outcome["status"] == "ok", f"{outcome['ename']}: {outcome['evalue']}"
        return ast.literal_eval(ast.literal_eval(outcome["data"]["text/plain"]))

    def check(self, code, flags="", **options):
        """Run a cell under %%cudacheck, and attach `nbcuda.last_report()` to the outcome."""
        cell = self.run(f"%%cudacheck {flags}\n{code}", **options)
        cell.report = Report.from_json(self.value("__import__('nbcuda').last_report().to_json()"))
        return cell

    def _collect(self, cell):
        """Take in one published message. True once the cell has finished."""
        try:
            message = self.client.get_iopub_msg(timeout=0.1)
        except queue.Empty:
            assert self.manager.is_alive(), "the notebook's kernel died"
            return False
        if message["parent_header"].get("msg_id") != cell.request_id:
            return False
        if message["msg_type"] == "status":
            return message["content"]["execution_state"] == "idle"
        cell.messages.append(message)
        return False
