import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import reports

from nbcuda import views
from nbcuda.report import MIME_TYPE, Report
from nbcuda.views import explorer, summary

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture
def shell(monkeypatch):
    shell = SimpleNamespace(kernel=object())
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    return shell


@pytest.fixture
def shown(shell, monkeypatch):
    """Show a report, and return the outputs that it publishes."""
    outputs = []

    def display(data, metadata=None, raw=False):
        outputs.append({"data": data, "metadata": metadata})

    def show(report):
        views.show(report)
        return outputs

    monkeypatch.setattr("IPython.display.display", display)
    return show


def fail(*args, **kwargs):
    raise ImportError("no pandas")


def test_a_finding_is_a_summary_then_a_widget_with_the_report(shown):
    static, live = (output["data"] for output in shown(reports.violation()))
    assert set(static) == {"text/plain", "text/html"}
    assert set(live) == {"text/plain", WIDGET, MIME_TYPE}
    assert Report.from_json(json.dumps(live[MIME_TYPE])) == reports.violation()


def test_the_saved_view_has_nothing_that_a_browser_would_alter(shown):
    _, live = shown(reports.violation(reports.GARBAGE, reports.PROBABILITIES))
    saved = json.dumps(live["metadata"][MIME_TYPE]["view"], allow_nan=False)
    garbage, _ = json.loads(saved, parse_int=float)["findings"]
    cells = ["[0, 0]", "9223372036854775807", "9223372036854775768 above 39"]
    assert garbage["rows"][0] == {"cells": cells, "bin": 42}


def test_each_row_belongs_to_the_bar_that_counts_it():
    (view,) = explorer.describe(reports.violation(reports.PROBABILITIES), "k")["findings"]
    assert [row["bin"] for row in view["rows"]] == [13, 11, 12, 0, 13, 11]


def test_a_zero_sum_is_not_measured_from_the_smallest_float():
    sums = dataclasses.replace(
        reports.PROBABILITIES, low="1e-45", offenders=reports.offenders([0.0])
    )
    (view,) = explorer.describe(reports.violation(sums), "k")["findings"]
    assert view["rows"][0]["cells"] == ["[0, 0]", "0.0", "not positive"]


def test_outputs_stay_under_200_kb(shown):
    deep = reports.ADDED_TOKENS.frames * 20
    finding = dataclasses.replace(reports.GARBAGE, offenders=reports.LABELS.offenders, frames=deep)
    assert len(json.dumps(shown(reports.violation(finding)), indent=1)) < 200_000


def test_a_clean_run_is_one_line_and_its_warnings(shown):
    (output,) = shown(reports.clean(warnings=("ran eagerly",)))
    assert output["data"]["text/plain"].splitlines() == [
        "ok: 12 calls checked, nothing out of range; assignments were not kept",
        "warning: ran eagerly",
    ]


def test_an_error_does_not_repeat_its_traceback(shown):
    (output,) = shown(reports.stopped("error", "ValueError", "boom", warnings=("ran eagerly",)))
    for form in output["data"].values():
        assert "12 calls checked before" in form
        assert "ran eagerly" in form
        assert "boom" not in form


def test_a_terminal_gets_the_verdict_and_a_histogram(shown, shell):
    del shell.kernel
    (output,) = shown(reports.violation())
    assert reports.ADDED_TOKENS.message in output["data"]["text/plain"]
    assert "1003 ▏ 4 out of range" in output["data"]["text/plain"]


def test_a_broken_widget_keeps_the_verdict_and_the_json(shown, monkeypatch):
    monkeypatch.setattr(explorer, "describe", fail)
    static, live = (output["data"] for output in shown(reports.violation()))
    assert reports.ADDED_TOKENS.message in static["text/html"]
    assert live[MIME_TYPE]["status"] == "violation"
    assert "could not draw the interactive view: ImportError: no pandas" in live["text/plain"]


def test_a_broken_summary_falls_back_to_text(shown, monkeypatch):
    monkeypatch.setattr(summary, "as_html", fail)
    static, _ = shown(reports.violation())
    assert static["data"]["text/plain"].startswith(reports.violation().to_text())


def test_only_findings_import_heavy_packages_and_nothing_imports_torch():
    script = """
import sys
from IPython import InteractiveShell
from nbcuda import views
from support import reports

InteractiveShell.instance().kernel = None
views.show(reports.clean())
reports.clean().to_html()
assert not {"pandas", "plotly", "ipywidgets", "torch"} & set(sys.modules)
reports.violation().to_html()
del InteractiveShell.instance().kernel  # ipywidgets 7 would register with it
import nbcuda.views.widget
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])
