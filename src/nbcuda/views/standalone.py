"""A report as one HTML page that needs no kernel and no network."""

from __future__ import annotations

import html
import json
import string

from nbcuda.report import Report, text, wording
from nbcuda.views import assets, explorer, summary

_KEY = "page"


def page(report: Report) -> str:
    """The summary and, if there are findings, the interactive view with plotly.js inlined."""
    return string.Template(assets.read("page.html")).substitute(
        title=html.escape(text.printable(wording.headline(report))),
        style=assets.read("report.css"),
        summary=summary.as_html(report, _KEY),
        scripts=_scripts(report) if report.findings else "",
    )


def _scripts(report: Report) -> str:
    # Inside a script element, only `<` can begin markup.
    view = json.dumps(explorer.describe(report, _KEY)).replace("<", "\\u003c")
    return (
        f'<script type="application/json" id="view">{view}</script>\n'
        f"<script>{assets.plotly_js()}</script>\n"
        f'<script type="module">{assets.module("page.js")}</script>'
    )
