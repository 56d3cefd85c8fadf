"""The scripts and styles that the widget and the standalone page share."""

from __future__ import annotations

import re
from importlib import resources

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w./-]+)";$', re.MULTILINE)


def read(name: str) -> str:
    return (resources.files("nbcuda.views") / "static" / name).read_text(encoding="utf-8")


def module(entry: str) -> str:
    """An entry point with its imports inlined: a widget or a page has no URL to import from.

    The files then share one scope, so their top-level names must differ.
    """
    seen = set()

    def inline(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return _IMPORT.sub(lambda match: inline(match[1]), read(name))

    return inline(entry)


def plotly_js() -> str:
    """The copy of plotly.js that the plotly package ships, so that nothing is downloaded."""
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())
