"""The part of an inspection that survives saving: plain text, and HTML that sanitisers keep."""

from __future__ import annotations

import html
import itertools
import math
import re
from collections.abc import Iterator, Sequence

from nbcuda.report import Bin, Histogram, text
from nbcuda.views.inspector.entry import Entry
from nbcuda.views.palette import BLUE, GREY, RED, ROLE_COLOURS, tint

_MOST_BARS = 12
_MOST_HISTOGRAMS = 8
_MONOSPACE = "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace"
_CARD = (
    "max-width:1040px;box-sizing:border-box;margin-bottom:0;padding:10px 14px;font-size:13px;"
    f"line-height:1.5;text-align:left;overflow-wrap:anywhere;background-color:{tint(GREY, 0.06)}"
)
_CODE = f"{_MONOSPACE};font-size:92%;padding:1px 4px;border-radius:3px;display:inline-block"
_BADGE = "font-size:12px;padding:1px 7px;border-radius:9px"
_BARS = (
    f"{_MONOSPACE};font-size:12px;color:inherit;margin:6px 0 0;padding:0;border:0;line-height:1.4;"
    "white-space:pre;overflow-x:auto;background-color:transparent"
)


def as_text(entries: Sequence[Entry], notes: Sequence[str]) -> str:
    blocks = []
    for number, entry in enumerate(entries):
        lines = [", ".join(map(" ".join, entry.facts())), *map(" ".join, entry.alerts())]
        lines += [f"note: {note}" for note in entry.notes()]
        lines += [line for _, line in _bars(entry, number)]
        body = [f"  {line}".rstrip() for line in lines if line]
        blocks.append([f"{entry.name}: {entry.identity}", *body])
    if notes:
        blocks.append([f"note: {note}" for note in notes])
    return "\n\n".join("\n".join(map(text.printable, block)) for block in blocks)


def as_html(entries: Sequence[Entry], notes: Sequence[str], key: str) -> str:
    """`key` names this summary, so that the widget can stand in for its histograms."""
    rule = _tag("div", "", f"margin:8px 0;border-top:1px solid {tint(GREY, 0.3)}")
    sections = [_section(entry, number) for number, entry in enumerate(entries)]
    body = rule.join(filter(None, [*sections, "".join(map(_note, notes))]))
    colour = RED if any(entry.troubled for entry in entries) else BLUE
    # Jupyter would otherwise typeset whatever lies between two dollar signs.
    classes = f"nbcuda-summary nbcuda-{key} mathjax_ignore tex2jax_ignore"
    return _tag("div", body, f"{_CARD};border-left:3px solid {colour}", classes)


def _section(entry: Entry, number: int) -> str:
    name = _tag("strong", _escape(entry.name), f"{_MONOSPACE};font-size:14px;margin-right:6px")
    facts = (
        _tag(
            "span",
            f"{_muted(label)} {_tag('strong', value)}",
            "margin-right:14px;white-space:nowrap",
        )
        for label, value in entry.facts()
    )
    parts = [_tag("div", f"{name} {_muted(_escape(entry.identity))}"), _tag("div", " ".join(facts))]
    for count, places in entry.alerts():
        badge = _tag("strong", count, f"{_BADGE};background-color:{tint(RED, 0.22)}")
        parts.append(_tag("div", f"{badge} {_prose(places)}", "margin:3px 0"))
    parts += map(_note, entry.notes())
    lines = [
        re.sub("[█▏]+", _tag("span", r"\g<0>", f"color:{ROLE_COLOURS[bin.role]}"), line)
        for bin, line in _bars(entry, number)
    ]
    if lines:
        parts.append(_tag("div", _tag("pre", "\n".join(lines), _BARS), classes="nbcuda-bars"))
    return "".join(parts)


def _bars(entry: Entry, number: int) -> Iterator[tuple[Bin, str]]:
    if not entry.statistics or entry.statistics.count < 2 or number >= _MOST_HISTOGRAMS:
        return
    bins = tuple(bin for bin in _coarse(entry.statistics.histogram.bins) if bin.count)
    for bin, line in zip(bins, text.histogram_lines(Histogram(bins=bins)), strict=True):
        yield bin, line.removesuffix(" out of range") if entry.size is None else line


def _coarse(bins: Sequence[Bin]) -> Iterator[Bin]:
    for role, group in itertools.groupby(bins, lambda bin: bin.role):
        run = list(group)
        crowded = role == "valid" and sum(bin.count > 0 for bin in run) > _MOST_BARS
        step = math.ceil(len(run) / _MOST_BARS) if crowded else 1
        for start in range(0, len(run), step):
            merged = run[start : start + step]
            count = sum(bin.count for bin in merged)
            yield Bin(low=merged[0].low, high=merged[-1].high, count=count, role=role)


def _note(sentence: str) -> str:
    return _tag("div", f"{_muted('note:')} {_prose(sentence)}")


def _muted(markup: str) -> str:
    return _tag("span", markup, "opacity:0.75")


def _prose(sentence: str) -> str:
    code = _tag("span", r"\1", f"{_CODE};background-color:{tint(GREY, 0.14)}")
    return re.sub("`([^`]+)`", code, _escape(sentence))


def _escape(content: str) -> str:
    return html.escape(text.printable(content), quote=False)


def _tag(name: str, markup: str, style: str = "", classes: str = "") -> str:
    attributes = {"class": classes, "style": style}
    written = "".join(f' {key}="{value}"' for key, value in attributes.items() if value)
    return f"<{name}{written}>{markup}</{name}>"
