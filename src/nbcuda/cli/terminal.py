"""Printing a report, in colour on a terminal."""

from __future__ import annotations

import os
import re
from typing import TextIO

from nbcuda.report import Report
from nbcuda.views import summary

# What to colour, and the terminal's code for it.
_COLOURS = [
    (r"^error(\[[\w-]*\])?:", "1;31"),
    (r"^ok:", "1;32"),
    (r"^warning:", "1;33"),
    (r"(?<=[| ] )\^+(?= |$).*", "1;31"),
    (r"(?<= = )help:", "1;36"),
    (r"(?<= = )(note|origin):|^note:", "1"),
    (r"[█▏]+ [\d,]+ out of range$", "31"),
]


def show(
    report: Report, stream: TextIO, *, after_traceback: bool = False, prefix: str = ""
) -> None:
    text = summary.as_text(report, after_traceback=after_traceback)
    if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        for pattern, code in _COLOURS:
            text = re.sub(pattern, f"\x1b[{code}m\\g<0>\x1b[0m", text, flags=re.MULTILINE)
    write(stream, "".join(f"{prefix}{line}\n" for line in text.split("\n")))


def write(stream: TextIO, text: str) -> None:
    """Write at once, so that ranks don't interleave, and whatever the stream's encoding."""
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "replace").decode(encoding))
    stream.flush()


def discard(stream: TextIO) -> None:
    """Give up on a stream whose reader has gone. Python would complain again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
