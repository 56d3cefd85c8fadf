"""Reading a magic's line, and refusing a bad one in a sentence."""

from __future__ import annotations

import argparse
import contextlib
import keyword
import math
import re
from collections.abc import Iterable

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

# Ways to bind a name that the source doesn't spell out.
_DYNAMIC = re.compile(
    r"\b(exec|eval|globals|locals|vars|get_ipython|__main__)\b|\bimport\s*\*|^\s*%", re.MULTILINE
)


def parse(magic: str, parser: argparse.ArgumentParser, line: str) -> argparse.Namespace:
    words = re.sub(r"\s*,\s*(?!\s*-)", ",", line.partition("#")[0]).split()
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        known = ", ".join(
            f"{action.option_strings[0]} {action.metavar or ''}".rstrip()
            for action in parser._actions
            if action.option_strings
        )
        raise UsageError(f"{magic} does not take `{unknown[0]}`; it takes {known}")
    return arguments


def names(flag: str, lists: Iterable[str]) -> tuple[str, ...]:
    found = [name for listed in lists for name in listed.split(",") if name]
    for name in found:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"{flag} takes names of variables, and `{name}` is not one")
    return tuple(dict.fromkeys(found))


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"--timeout takes a number of seconds above 0, not `{text}`")


def could_hold(shell: InteractiveShell, cell: str, name: str) -> bool:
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
