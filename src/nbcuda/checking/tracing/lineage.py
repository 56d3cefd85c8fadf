"""What is remembered of how a tensor was made: a few steps each, and never a graph."""

from __future__ import annotations

import linecache
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbcuda.checking.location import frames
from nbcuda.report import OriginStep

_FIRST, _LAST = 2, 4  # how many steps a chain keeps from each end
_MAX_NODES = 2**15

Place = tuple[str, int]
NAN, POSITIVE_INFINITY, NEGATIVE_INFINITY = 1, 2, 4


class Step(NamedTuple):
    """An operator's call. `order` counts calls, and `place` is the user's file and line."""

    order: int
    op: str
    place: Place
    note: str = ""

    def reported(self, role: Literal["values", "size", "nan"], note: str = "") -> OriginStep:
        file, line = self.place
        return OriginStep(
            op=self.op,
            file=frames.cell_label(file) or file,
            line=line,
            source=linecache.getline(file, line).strip()[:400],
            role=role,
            note=self.note or note,
        )


Chain = tuple[Step, ...]
Sizes = dict[int, Step]  # for each size in a tensor's shape, the step that first had it


@dataclass(slots=True)
class Contents:
    """Of a storage, and so of all its views.

    Attributes:
        made: The lines that computed its values.
        flaws: Which of NaN and the infinities it holds, or was computed from if it holds integers.
        spoiled: The steps from the first of those to here.
        sizes: Of the tensor that it was made for.
    """

    made: Chain = ()
    flaws: int = 0
    spoiled: Chain = ()
    sizes: Sizes = field(default_factory=dict)


class ForwardCalls:
    """The operator and place that made each of the latest autograd nodes, in fixed memory."""

    def __init__(self) -> None:
        self._nodes = array("q", [-1]) * _MAX_NODES
        self._calls: list[tuple[str, Place] | None] = [None] * _MAX_NODES
        self._distinct: dict[tuple[str, Place], tuple[str, Place]] = {}

    def note(self, node: int, step: Step) -> None:
        """Autograd makes a node just before its operator runs, so the first step to see it did."""
        slot = node % _MAX_NODES
        if self._nodes[slot] != node:
            call = step.op, step.place
            self._nodes[slot], self._calls[slot] = node, self._distinct.setdefault(call, call)

    def find(self, node: int | None) -> tuple[str, Place] | None:
        known = node is not None and self._nodes[node % _MAX_NODES] == node
        return self._calls[(node or 0) % _MAX_NODES] if known else None


def extended(chain: Chain, step: Step) -> Chain:
    """The chain with a step, unless it already ends on that line. A loop's lines appear once."""
    if chain and chain[-1].place == step.place and not step.note:
        # In `x[0] = 9`, the assignment says more than the constant that it starts with.
        is_constant = chain[-1].op == "torch.tensor" and step.op.endswith("_")
        return (*chain[:-1], chain[-1]._replace(op=step.op)) if is_constant else chain
    kept = (*(each for each in chain if each.place != step.place or each.note), step)
    return _shortened(kept)


def merged(chains: Iterable[Chain]) -> Chain:
    steps = {(step.place, step.note): step for step in sorted(s for c in chains for s in c)}
    return _shortened(tuple(sorted(steps.values())))


def _shortened(chain: Chain) -> Chain:
    return chain if len(chain) <= _FIRST + _LAST else chain[:_FIRST] + chain[-_LAST:]
