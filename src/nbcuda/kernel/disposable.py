"""One worker process, as the notebook holds it."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import sys
import time
from collections.abc import Iterable
from typing import Any

from jupyter_client.launcher import launch_kernel

from nbcuda.kernel.client import Client
from nbcuda.process import Channel, Child

# The path comes first, since the notebook may have found nbcuda or torch through an entry it added.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; del sys.argv[4:]; "
    "from nbcuda.worker.app import main; main(*sys.argv[1:])"
)
# Importing torch from a network drive can take minutes.
START_SECONDS = 600


class Worker:
    """A kernel for one cell. It starts warming up at once, in the background.

    Attributes:
        early_output: The last of what it wrote before it was ready, in case it never is.
        may_hold_gpu: False once it has reported that it never initialised CUDA.
    """

    def __init__(self, *, widgets: bool) -> None:
        self.early_output = ""
        self.may_hold_gpu = True
        with contextlib.ExitStack() as cleanup:
            self.child = cleanup.enter_context(contextlib.closing(Child()))
            self.client = cleanup.enter_context(contextlib.closing(Client(self.child.directory)))
            ours, theirs = socket.socketpair()
            self.channel = cleanup.enter_context(contextlib.closing(Channel(ours)))
            with theirs:
                theirs.settimeout(None)
                front_end = "jupyter" if widgets else "terminal"
                arguments = [self.client.connection_file, str(theirs.fileno()), front_end]
                self.child.start(
                    # -u also unbuffers C's stdio, which a crash would not flush.
                    [sys.executable, "-u", "-c", _BOOTSTRAP, *arguments, *map(str, sys.path)],
                    share=theirs,
                    launch=launch_kernel,
                    env={**os.environ, "CUDA_LAUNCH_BLOCKING": "1"},
                )
            self._cleanup = cleanup.pop_all()

    def preload(self, modules: Iterable[str]) -> None:
        """Have a spare import modules ahead of need."""
        with contextlib.suppress(ConnectionError):
            self.channel.send(preload=list(modules))

    def assign(self, job: dict[str, Any]) -> bool:
        """Wait until the worker is ready for the job's cell. False if it died, or never started."""
        if self._get_ready(job):
            return True
        self.child.wait(2)
        self._set_aside(self.child.output.read_to_end())
        return False

    def _set_aside(self, chunks: Iterable[tuple[str, str]]) -> None:
        # This is not relayed: the notebook has already shown what these imports have to say.
        self.early_output = "".join([self.early_output, *(text for _, text in chunks)])[-2000:]

    def _get_ready(self, job: dict[str, Any]) -> bool:
        deadline = time.monotonic() + START_SECONDS

        def hopeful() -> bool:
            self._set_aside(self.child.output.read())
            return self.child.returncode is None and time.monotonic() < deadline

        try:
            self.channel.send(job=job)
            while not self.has_news(0.05):
                if not hopeful():
                    return False
            self.channel.receive()
        except ConnectionError:
            return False
        self.client.connect()
        while not self.client.greet():
            if not hopeful():
                return False
        return hopeful()

    def has_news(self, seconds: float = 0) -> bool:
        """The channel holds a message, or has been closed."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.channel.socket, selectors.EVENT_READ)
            return bool(selector.select(seconds))

    def close(self) -> None:
        self.child.kill()
        self._cleanup.close()
