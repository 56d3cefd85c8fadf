"""Showing a report in IPython."""

from __future__ import annotations

import json
import secrets
from typing import Any

from nbcuda.report import MIME_TYPE, Report, text
from nbcuda.views import explorer, summary

_WITHOUT_WIDGETS = "(run this cell in Jupyter to explore the offenders)"


def show(report: Report) -> None:
    """Display a report: a static summary, then a widget if there are findings to explore.

    They are separate outputs because a saved widget that has lost its kernel shows an error,
    and never falls back to the HTML beside it.
    """
    from IPython import get_ipython
    from IPython.display import display

    shell = get_ipython()
    if shell is None:
        print(summary.as_text(report, after_traceback=True))
        return
    key = secrets.token_hex(6)
    display(_static(report, key), raw=True)
    if report.findings and hasattr(shell, "kernel"):  # a terminal has no kernel, and no widgets
        data, metadata = _interactive(report, key)
        display({**data, MIME_TYPE: json.loads(report.to_json())}, metadata=metadata, raw=True)


def _static(report: Report, key: str) -> dict[str, str]:
    try:
        return {
            "text/plain": summary.as_text(report, after_traceback=True),
            "text/html": summary.as_html(report, key, after_traceback=True),
        }
    except Exception as error:  # the verdict matters more than its looks
        return {"text/plain": f"{report.to_text()}\n{_undrawn('summary', error)}"}


def _interactive(report: Report, key: str) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        from nbcuda.views.widget import ReportWidget

        view = explorer.describe(report, key)
        # The widget's own bundle has the metadata that turns on Colab's widget manager.
        data, metadata = ReportWidget(view)._repr_mimebundle_() or ({}, {})
    except Exception as error:  # a broken pandas or ipywidgets must not hide the finding
        return {"text/plain": _undrawn("interactive view", error)}, {}
    # Widget state is rarely saved. With the view here, a renderer can draw it with no kernel.
    return {**data, "text/plain": _WITHOUT_WIDGETS}, {**metadata, MIME_TYPE: {"view": view}}


def _undrawn(part: str, error: Exception) -> str:
    return text.printable(f"warning: could not draw the {part}: {type(error).__name__}: {error}")
