"""The static summary: the verdict and a histogram, in forms that survive saving.

The HTML keeps to the few tags that nbconvert's sanitiser allows, and to inline styles, which
JupyterLab's allows. Colour is decoration only, and is translucent so that it suits any theme.
"""

from __future__ import annotations

import html
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

from nbcuda.report import Bin, Finding, Frame, Histogram, Report, text, wording
from nbcuda.views.palette import AMBER, BLUE, GREY, RED, ROLE_COLOURS, tint

_MOST_BARS_IN_A_RUN = 8
_MONOSPACE = "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace"
_CARD = "max-width:1040px;box-sizing:border-box;padding:10px 14px;line-height:1.5;text-align:left"
_BLOCK = f"{_MONOSPACE};font-size:12px;color:inherit;overflow-x:auto;border:0"
_CODE = f"{_MONOSPACE};font-size:92%;color:inherit;padding:1px 4px;border-radius:3px"
_BADGE = "font-size:11px;font-weight:600;padding:2px 7px;margin-right:4px;border-radius:9px"


def as_text(report: Report, *, after_traceback: bool = False) -> str:
    if after_traceback and _only_raised(report):
        lines = [_before_the_error(report), *(f"warning: {entry}" for entry in report.warnings)]
        return "\n".join(map(text.printable, lines))
    blocks = [report.to_text()]
    for finding in report.findings:
        if bars := [line for _, line in _bars(finding)]:
            blocks.append("\n".join(map(text.printable, [f"{caption(finding)}:", *bars])))
    return "\n\n".join(blocks)


def as_html(report: Report, key: str, *, after_traceback: bool = False) -> str:
    """`key` names this summary, so that an interactive view can stand in for its histograms."""
    warnings = "".join(_remark("warning", entry) for entry in report.warnings)
    if report.status == "ok":
        body, style = _quiet("✓ " + wording.headline(report)), ""
    elif after_traceback and _only_raised(report):
        body, style = _quiet(_before_the_error(report)), ""
    else:
        sections = [_finding(finding) for finding in report.findings]
        if report.error or report.device_asserts or not sections:
            sections.append(_failure(report))
        body = _tag("div", "", f"margin:12px 0;border-top:1px solid {tint(GREY, 0.3)}").join(
            sections
        )
        body += "".join(_remark("note", note) for note in report.notes)
        colour = AMBER if report.status in ("timeout", "interrupted") else RED
        style = f"{_CARD};border-left:3px solid {colour};background-color:{tint(GREY, 0.06)}"
        if report.findings:  # the widget below continues the card
            style += ";margin-bottom:0"
    # Jupyter would otherwise typeset whatever lies between two dollar signs.
    classes = f"nbcuda-summary nbcuda-{key} mathjax_ignore tex2jax_ignore"
    return _tag("div", body + warnings, f"overflow-wrap:anywhere;{style}", classes)


def caption(finding: Finding) -> str:
    """What a finding's histogram counts."""
    return f"{finding.quantity or 'values'} of `{wording.subject(finding)}`"


def _only_raised(report: Report) -> bool:
    return report.status == "error" and not report.findings and not report.device_asserts


def _before_the_error(report: Report) -> str:
    error = f"the `{report.error.type}`" if report.error else "the error"
    checked = wording.counted(report.calls_checked, "call")
    return "; ".join([f"{checked} checked before {error}, nothing out of range", *report.notes])


def _finding(finding: Finding) -> str:
    parts = [
        _headline(finding.code or "violation", finding.message),
        _source(finding.frames, finding.requirement),
        *map(_help, wording.advice(finding)),
        *(_remark("note", note) for note in wording.notes(finding)),
        _histogram(finding),
    ]
    return "".join(parts)


def _failure(report: Report) -> str:
    parts = [
        _headline(report.status.replace("_", "-"), wording.failure_headline(report)),
        _source(report.error.frames if report.error else (), ""),
        *(_remark("note", note) for note in wording.failure_notes(report)),
    ]
    return "".join(parts)


def _headline(code: str, message: str) -> str:
    colour = AMBER if code in ("timeout", "interrupted") else RED
    badge = _tag("span", _escape(code), f"{_BADGE};background-color:{tint(colour, 0.22)}")
    return _tag("div", f"{badge} {_tag('strong', _prose(message), 'font-size:15px')}")


def _source(frames: Sequence[Frame], requirement: str) -> str:
    """The user's line with its expression marked, under its place and what would be valid."""
    frame = wording.own_frame(frames)
    if frame is None:
        return _remark("note", requirement) if requirement else ""
    place = _escape(wording.place(frame.file, frame.line))
    if requirement:
        place += f" · {_prose(requirement)}"
    heading = _tag("div", place, "margin:6px 0 3px;font-size:12px;opacity:0.8")
    if not frame.source:
        return heading
    start, end, _ = slice(*frame.span or (None,)).indices(len(frame.source))
    end = max(start, end)
    underline = f"border-bottom:2px solid {RED};background-color:{tint(RED, 0.14)}"
    line = (
        _escape(frame.source[:start])
        + _tag("strong", _escape(frame.source[start:end]), underline)
        + _escape(frame.source[end:])
    )
    box = f"margin:0 0 8px;padding:7px 10px;border-radius:4px;background-color:{tint(GREY, 0.12)}"
    wrapping = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere"
    return heading + _tag("pre", line, f"{_BLOCK};{box};font-size:13px;{wrapping}")


def _help(advice: str) -> str:
    box = f"margin:0 0 6px;padding:5px 10px;border-radius:4px;background-color:{tint(BLUE, 0.14)}"
    return _tag("div", f"{_tag('strong', 'help:')} {_prose(advice)}", box)


def _remark(kind: str, sentence: str) -> str:
    loud = f"padding:0 4px;border-radius:3px;background-color:{tint(AMBER, 0.3)}"
    label = _tag("span", f"{kind}:", loud if kind == "warning" else "opacity:0.7")
    return _tag("div", f"{label} {_prose(sentence)}", "margin-top:2px;font-size:13px")


def _quiet(sentence: str) -> str:
    return _tag("div", _prose(sentence), "font-size:13px;opacity:0.75")


def _histogram(finding: Finding) -> str:
    lines = []
    for bin, line in _bars(finding):
        coloured = _tag("span", r"\g<0>", f"color:{ROLE_COLOURS[bin.role]}")
        lines.append(re.sub("[█▏]+", coloured, _escape(line)))
    if not lines:
        return ""
    style = (
        f"{_BLOCK};margin:0;padding:0;line-height:1.4;white-space:pre;background-color:transparent"
    )
    heading = _tag("div", _prose(caption(finding)), "margin:8px 0 3px;font-size:12px;opacity:0.8")
    return _tag("div", heading + _tag("pre", "\n".join(lines), style), classes="nbcuda-bars")


def _bars(finding: Finding) -> Iterable[tuple[Bin, str]]:
    bins = tuple(bin for bin in _coarse(finding.histogram.bins) if bin.count > 0)
    return zip(bins, text.histogram_lines(Histogram(bins=bins)), strict=True)


def _coarse(bins: Sequence[Bin]) -> Iterator[Bin]:
    """Merge neighbouring valid bins: a bar takes a whole line here, and the offenders matter."""
    for role, group in itertools.groupby(bins, lambda bin: bin.role):
        run = list(group)
        step = math.ceil(len(run) / _MOST_BARS_IN_A_RUN) if role == "valid" else 1
        for start in range(0, len(run), step):
            merged = run[start : start + step]
            count = sum(bin.count for bin in merged)
            yield Bin(low=merged[0].low, high=merged[-1].high, count=count, role=role)


def _prose(sentence: str) -> str:
    code = _tag("code", r"\1", f"{_CODE};background-color:{tint(GREY, 0.14)}")
    return re.sub("`([^`]+)`", code, _escape(sentence))


def _escape(content: str) -> str:
    return html.escape(text.printable(content), quote=False)


def _tag(name: str, markup: str, style: str = "", classes: str = "") -> str:
    attributes = {"class": classes, "style": style}
    written = "".join(f' {key}="{value}"' for key, value in attributes.items() if value)
    return f"<{name}{written}>{markup}</{name}>"
