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

from nbcuda.report import Bin, Finding, Histogram, Report, text, wording
from nbcuda.views import verdict
from nbcuda.views.palette import AMBER, BLUE, GREY, RED, ROLE_COLOURS, tint
from nbcuda.views.verdict import Advice, Verdict

_MOST_BARS_IN_A_RUN = 8
_MOST_IN_FULL = 3
_STOPPED = ("timeout", "interrupted")
_MONOSPACE = "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace"
_CARD = "max-width:1040px;box-sizing:border-box;padding:10px 14px;line-height:1.5;text-align:left"
_BLOCK = f"{_MONOSPACE};font-size:12px;color:inherit;overflow-x:auto;border:0"
_CODE = f"{_MONOSPACE};font-size:92%;color:inherit;padding:1px 4px;border-radius:3px"
_BOX = "margin:0 0 8px;padding:7px 10px;border-radius:4px;font-size:13px"
_BADGE = "font-size:11px;font-weight:600;padding:2px 7px;margin-right:4px;border-radius:9px"


def as_text(report: Report, *, after_traceback: bool = False) -> str:
    if after_traceback and _only_raised(report):
        causes = wording.cause_lines(report.error.causes if report.error else ())
        lines = [_before_the_error(report), *(f"help: {line}" for line in causes)]
        lines += [f"warning: {entry}" for entry in report.warnings]
        return "\n".join(map(text.printable, lines))
    blocks = [report.to_text()]
    for finding in report.findings:
        if bars := [line for _, line in _bars(finding)]:
            blocks.append("\n".join(map(text.printable, [f"{caption(finding)}:", *bars])))
    return "\n\n".join(blocks)


def as_html(report: Report, key: str, *, after_traceback: bool = False) -> str:
    """`key` names this summary, so that an interactive view can stand in for it."""
    warnings = "".join(_remark("warning", entry) for entry in report.warnings)
    if report.status == "ok":
        body, style = _quiet("✓ " + wording.headline(report)), ""
    elif after_traceback and _only_raised(report):
        causes = verdict.advice(report.error.causes if report.error else ())
        body, style = _likely(causes) + _quiet(_before_the_error(report)), "max-width:1040px"
    else:
        rule = _tag("div", "", f"margin:12px 0;border-top:1px solid {tint(GREY, 0.3)}")
        body = rule.join(_sections(report))
        body += "".join(_remark("note", note) for note in report.notes)
        colour = AMBER if report.status in _STOPPED else RED
        style = f"{_CARD};border-left:3px solid {colour};background-color:{tint(GREY, 0.06)}"
        if report.findings:  # until it stands in for the card, the widget continues it
            style += ";margin-bottom:0"
    # Jupyter would otherwise typeset whatever lies between two dollar signs.
    classes = f"nbcuda-summary nbcuda-{key} mathjax_ignore tex2jax_ignore"
    return _tag("div", body + warnings, f"overflow-wrap:anywhere;{style}", classes)


def caption(finding: Finding) -> str:
    """What a finding's histogram counts."""
    return f"{finding.quantity or 'values'} of `{wording.subject(finding)}`"


def _only_raised(report: Report) -> bool:
    """Whether a traceback has said it all. An explained log has none above it."""
    alone = not report.findings and not report.device_asserts
    return report.status == "error" and report.source == "run" and alone


def _before_the_error(report: Report) -> str:
    error = f"the `{report.error.type}`" if report.error else "the error"
    checked = wording.counted(report.calls_checked, "call")
    return "; ".join([f"{checked} checked before {error}, nothing out of range", *report.notes])


def _sections(report: Report) -> Iterator[str]:
    """The first findings in full, the others at a glance, and whatever else ended the run."""
    for number, finding in enumerate(report.findings):
        said = verdict.of_finding(finding)
        if number < _MOST_IN_FULL:
            yield _glance(said) + _histogram(finding) + _details(said) + _origin(finding)
        else:
            yield _glance(said)
    if failure := verdict.of_failure(report):
        yield _glance(failure) + _details(failure)


def _glance(said: Verdict) -> str:
    colour = AMBER if said["code"] in _STOPPED else RED
    badge = _tag("span", _escape(said["code"]), f"{_BADGE};background-color:{tint(colour, 0.22)}")
    parts = [
        _tag("div", f"{badge} {_tag('strong', _prose(said['message']), 'font-size:15px')}"),
        _caption(said["context"]),
        _source(*said["source"]) if said["source"] else "",
        _likely(said["causes"]),
        _tag("div", _prose(said["lead"]), "font-size:13px") if said["lead"] else "",
    ]
    return "".join(parts)


def _details(said: Verdict) -> str:
    others = [f"{cause['evidence']}; {cause['fix']}" for cause in said["causes"][1:]]
    notes = [_remark("note", note) for note in said["notes"]]
    return "".join([*notes, *(_remark("or else", other) for other in others)])


def _origin(finding: Finding) -> str:
    steps = (f"{wording.origin_step(step)}: `{step.source}`" for step in finding.origin)
    return "".join(_remark("origin", step) for step in steps)


def _source(before: str, marked: str, after: str) -> str:
    underline = f"border-bottom:2px solid {RED};background-color:{tint(RED, 0.14)}"
    line = _escape(before) + _tag("strong", _escape(marked), underline) + _escape(after)
    wrapping = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere"
    return _tag("pre", line, f"{_BLOCK};{_BOX};{wrapping};background-color:{tint(GREY, 0.12)}")


def _likely(causes: Sequence[Advice]) -> str:
    if not causes:
        return ""
    lines = [("likely cause:", causes[0]["evidence"]), ("fix:", causes[0]["fix"])]
    body = "".join(_tag("div", f"{_tag('strong', name)} {_prose(line)}") for name, line in lines)
    return _tag("div", body, f"{_BOX};background-color:{tint(BLUE, 0.14)}")


def _caption(words: str) -> str:
    return _tag("div", _prose(words), "margin:6px 0 3px;font-size:12px;opacity:0.8")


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
    body = _caption(caption(finding)) + _tag("pre", "\n".join(lines), style)
    return _tag("div", body, "margin-bottom:8px", "nbcuda-bars")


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
