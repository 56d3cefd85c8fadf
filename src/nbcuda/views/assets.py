"""The scripts and styles that the widget and the standalone page share."""

from __future__ import annotations

from importlib import resources

_IMPORT = 'import { draw } from "./report.js";'


def read(name: str) -> str:
    return (resources.files("nbcuda.views") / "static" / name).read_text(encoding="utf-8")


def module(entry: str) -> str:
    """An entry point with report.js inlined: a widget or a single page has no URL to import."""
    return read(entry).replace(_IMPORT, read("report.js"))


def plotly_js() -> str:
    """The copy of plotly.js that the plotly package ships, so that nothing is downloaded."""
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())
