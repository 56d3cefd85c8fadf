"""The pieces that static summaries are made of.

They keep to the few tags that nbconvert's sanitiser allows, and to inline styles, which
JupyterLab's allows. Colour is decoration only, and is translucent so that it suits any theme.
"""

from __future__ import annotations

import html
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

from nbcuda.report import Bin, Histogram, text
from nbcuda.views.palette import GREY, ROLE_COLOURS, tint

MONOSPACE = "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace"
CARD = "max-width:1040px;box-sizing:border-box;padding:10px 14px;line-height:1.5;text-align:left"
BLOCK = f"{MONOSPACE};font-size:12px;color:inherit;overflow-x:auto;border:0"
_CODE = f"{MONOSPACE};font-size:92%;color:inherit;padding:1px 4px;border-radius:3px"
_BARS = f"{BLOCK};margin:0;padding:0;line-height:1.4;white-space:pre;background-color:transparent"


def escape(content: str) -> str:
    return html.escape(text.printable(content), quote=False)


def tag(name: str, markup: str, style: str = "", classes: str = "") -> str:
    attributes = {"class": classes, "style": style}
    written = "".join(f' {key}="{value}"' for key, value in attributes.items() if value)
    return f"<{name}{written}>{markup}</{name}>"


def prose(sentence: str) -> str:
    """A sentence, with what is between backticks set as code."""
    code = tag("code", r"\1", f"{_CODE};background-color:{tint(GREY, 0.14)}")
    return re.sub("`([^`]+)`", code, escape(sentence))


def summary(body: str, style: str, key: str) -> str:
    """`key` names this summary, so that an interactive view can stand in for it."""
    # Jupyter would otherwise typeset whatever lies between two dollar signs.
    classes = f"nbcuda-summary nbcuda-{key} mathjax_ignore tex2jax_ignore"
    return tag("div", body, f"overflow-wrap:anywhere;{style}", classes)


def bars(bins: Sequence[Bin], most: int) -> list[tuple[Bin, str]]:
    """A line of text for each occupied bin, with valid ones merged down to `most` in a run."""
    shown = tuple(bin for bin in _coarse(bins, most) if bin.count > 0)
    return list(zip(shown, text.histogram_lines(Histogram(bins=shown)), strict=True))


def coloured_bars(lines: Iterable[tuple[Bin, str]]) -> str:
    rows = (
        re.sub("[█▏]+", tag("span", r"\g<0>", f"color:{ROLE_COLOURS[bin.role]}"), escape(line))
        for bin, line in lines
    )
    return tag("pre", "\n".join(rows), _BARS)


def _coarse(bins: Sequence[Bin], most: int) -> Iterator[Bin]:
    for role, group in itertools.groupby(bins, lambda bin: bin.role):
        run = list(group)
        crowded = role == "valid" and sum(bin.count > 0 for bin in run) > most
        step = math.ceil(len(run) / most) if crowded else 1
        for start in range(0, len(run), step):
            merged = run[start : start + step]
            count = sum(bin.count for bin in merged)
            yield Bin(low=merged[0].low, high=merged[-1].high, count=count, role=role)
