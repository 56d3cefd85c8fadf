"""Following one cell in a worker, from its request to its end."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbcuda import state
from nbcuda.kernel import endings, progress
from nbcuda.kernel.client import Message
from nbcuda.kernel.disposable import Worker
from nbcuda.kernel.frontend import FrontEnd
from nbcuda.kernel.relay import Relay
from nbcuda.process import stacks
from nbcuda.report import Failure, Frame, Report, kept, wording

_POLL_SECONDS = 0.02
# How long an interrupted cell has to unwind and report, before it is killed.
_GRACE_SECONDS = 1.0
# How long output may still be on its way after the report.
_FLUSH_SECONDS = 10.0


class Execution:
    """One cell in a worker that is ready for it.

    Attributes:
        values: The outputs, once they have all arrived.
        can_debug: The cell has failed, and the worker lives on with its frames.
    """

    def __init__(self, worker: Worker, front_end: FrontEnd, relay: Relay, cell: str) -> None:
        self.values: dict[str, object] = {}
        self.can_debug = False
        self._worker = worker
        self._front_end = front_end
        self._relay = relay
        self._cell = cell
        self._request = ""
        self._report: Report | None = None
        self._channel_open = True
        self._running = False
        self._idle = False
        self._replied = False
        self._waited_for_user = 0.0

    def run(self, inputs: state.Parcel, timeout: float | None, wants_outputs: bool) -> Report:
        """Run the cell to whatever end, and leave the worker dead unless it `can_debug`."""
        child = self._worker.child
        try:
            self._submit(inputs)
            self._follow(lambda: self._running or self._report is not None)
            if self._follow(lambda: self._report is not None, timeout or math.inf):
                report = self._conclude(wants_outputs)
            elif timeout and child.returncode is None and self._channel_open:
                report = self._stop(lambda frames: endings.timed_out(timeout, frames))
            else:
                report = None
        except KeyboardInterrupt:
            report = self._stop(endings.interrupted)
        self.can_debug &= self._idle and self._replied
        # A process closes its sockets a moment before it has an exit status.
        returncode = child.wait(2) if report is None else None
        self._drain(ended=report is not None and self._idle)
        report = report or endings.crashed(returncode, self._relay.tail, self._last_frames())
        return self._relay.complete(report)

    def debug(self) -> None:
        """Relay the worker's debugger, until the user quits it or interrupts."""
        self._idle = self._replied = False
        self._relay.start_afresh()
        with contextlib.suppress(KeyboardInterrupt):
            self._request_execution("")
            if not self._follow(lambda: self._idle and self._replied):
                ending = endings.crashed(self._worker.child.wait(2), "")
                self._front_end.write("stderr", f"nbcuda: {wording.headline(ending)}\n")
        self.can_debug = False
        self._drain(ended=self._idle)

    def _request_execution(self, code: str) -> None:
        content = {
            "code": code,
            "silent": False,
            "allow_stdin": self._front_end.allows_input,
            # Or the request for the debugger would be dropped, as a queued cell is.
            "stop_on_error": False,
        }
        self._request = self._worker.client.send(
            "shell", "execute_request", content, self._front_end.request_id
        )

    def _submit(self, inputs: state.Parcel) -> None:
        self._request_execution(self._cell)
        # If the worker stops reading, its report or its exit status will say why.
        with (
            contextlib.suppress(ConnectionError),
            progress.copying(self._front_end, inputs.nbytes) as show,
        ):
            inputs.send(self._worker.channel.socket, show)

    def _conclude(self, wants_outputs: bool) -> Report | None:
        """Take in what follows the report. None if the worker died before its outputs were here."""
        report = self._report
        assert report
        # The outputs come with a second report, which says whether they could be moved.
        expected = wants_outputs and report.status == "ok"
        if expected and not self._follow(lambda: self._report is not report):
            return None
        self._follow(lambda: self._idle and self._replied, _FLUSH_SECONDS)
        return self._report

    def _stop(self, ending: Callable[[tuple[Frame, ...]], Report]) -> Report:
        """Interrupt the cell, and give `ending`'s report with whatever the worker adds in time."""
        self.values = {}
        if self._running and self._report is None:
            # A second interrupt skips the wait.
            with contextlib.suppress(KeyboardInterrupt):
                stacks.request(self._worker.child)
                self._worker.child.interrupt()
                self._follow(lambda: self._report is not None, _GRACE_SECONDS, stopping=True)
        self.can_debug = False
        own = self._report
        if own is None:
            return ending(self._last_frames())
        if own.status in ("violation", "device_error"):
            return own
        unwound = own.error.frames if own.error and own.status == "interrupted" else ()
        stopped = ending(unwound or self._last_frames() or (own.error.frames if own.error else ()))
        return replace(own, status=stopped.status, error=stopped.error)

    def _follow(
        self, until: Callable[[], bool], seconds: float = math.inf, *, stopping: bool = False
    ) -> bool:
        """Relay until a condition holds. False if time ran out or the worker went first."""
        worker = self._worker
        deadline = time.monotonic() - self._waited_for_user + seconds
        while not until():
            if time.monotonic() - self._waited_for_user > deadline:
                return False
            if self._channel_open and worker.has_news():
                self._read_channel()
                continue
            if worker.child.returncode is not None or not (self._channel_open or self._report):
                return False
            worker.client.wait(_POLL_SECONDS, worker.channel.socket if self._channel_open else None)
            self._read_output()
            for request in worker.client.receive("stdin"):
                if not stopping:
                    self._answer(request)
        return True

    def _read_channel(self) -> None:
        try:
            news = self._worker.channel.receive()
            if "running" in news:
                self._running = True
            elif "report" in news:
                self._report = kept.attach(
                    Report.from_json(news["report"]), news.get("tensors", ())
                )
                self.can_debug = news.get("can_debug", False)
                self._worker.may_hold_gpu = news.get("may_hold_gpu", True)
            else:
                self._receive_outputs(news)
        except (ConnectionError, EOFError):
            self._channel_open = False

    def _receive_outputs(self, news: dict[str, Any]) -> None:
        report = self._report
        assert report
        try:
            self.values = state.unpack_outputs(self._front_end.shell, self._worker.channel.socket)
        except (ConnectionError, EOFError):
            raise
        except Exception as error:
            # Such as the GPU having no room for them. The rest of their bytes are of no use.
            self._channel_open = False
            self._worker.channel.close()
            failure = Failure(type=type(error).__name__, message=str(error))
            self._report = replace(report, status="error", error=failure)
        else:
            self._report = replace(report, warnings=(*report.warnings, *news["warnings"]))

    def _read_output(self) -> None:
        client = self._worker.client
        for message in filter(self._is_ours, client.receive("iopub")):
            if message["msg_type"] == "status":
                self._idle = message["content"]["execution_state"] == "idle"
            else:
                self._relay.message(message)
        self._relay.descriptors(self._worker.child.output.read())
        for reply in filter(self._is_ours, client.receive("shell")):
            self._replied = True
            self._front_end.page(reply["content"].get("payload", []))

    def _answer(self, request: Message) -> None:
        # What was printed before the prompt comes by another socket, and may lag behind.
        if self._worker.client.wait(_POLL_SECONDS):
            self._read_output()
        asked = time.monotonic()
        answer = self._front_end.ask(request["content"]["prompt"], request["content"]["password"])
        if self.can_debug:
            self._relay.start_afresh()
        self._waited_for_user += time.monotonic() - asked
        self._worker.client.send("stdin", "input_reply", {"value": answer})

    def _drain(self, *, ended: bool) -> None:
        """Kill the worker unless it `can_debug`, and relay what is in transit.

        A cell that has `ended` has sent everything, so its worker's death need not be waited for.
        """
        child = self._worker.child
        if not self.can_debug:
            child.kill(wait=not ended)
        deadline = time.monotonic() + _GRACE_SECONDS / 2
        while not self._idle and time.monotonic() < deadline:
            if not self._worker.client.wait(_POLL_SECONDS):
                break
            self._read_output()
        if not self.can_debug:
            self._relay.unsent(child.directory)
        output = child.output
        self._relay.descriptors(output.read_written() if ended else output.read_to_end())
        self._relay.release()

    def _is_ours(self, message: Message) -> bool:
        return bool(message["parent_header"].get("msg_id") == self._request)

    def _last_frames(self) -> tuple[Frame, ...]:
        return endings.last_frames(self._worker.child, self._front_end, self._cell)
