"""Gathering the evidence from which causes are judged."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset

from nbcuda.checking import internals
from nbcuda.checking.evidence import arrays
from nbcuda.checking.location import frames, modules, scope
from nbcuda.diagnosis import Evidence, Vocabulary
from nbcuda.report import Finding

_MAX_ARRAYS = 80
_MAX_THINGS = 3000


def survey(
    finding: Finding, values: Tensor, stack: Sequence[FrameType], training: bool
) -> Evidence:
    things = list(islice(_things(stack), _MAX_THINGS))
    running = modules.running_modules(stack)
    evidence = Evidence(
        finding=finding,
        counts=arrays.value_counts(values, finding),
        rows=arrays.offending_rows(values, finding),
        arrays=list(islice((a for thing in things for a in arrays.arrays_in(*thing)), _MAX_ARRAYS)),
        config=config_of(running),
        model=modules.running_module(stack, depth=1),
        numbers={n: v for n, v in things if type(v) in (int, float) and n.isidentifier()},
        half_precision=_is_half(running),
        training=training and all(module.training for module in running[:1]),
    )
    if finding.kind == "value":
        models = [(evidence.model or "", module) for module in running[:1]]
        models += [(name, value) for name, value in things if issubclass(type(value), Module)]
        half = evidence.half_precision or _is_half([module for _, module in models])
        broken = list(islice(_broken_parameters(models), 2)) if evidence.has_nan else []
        return dataclasses.replace(evidence, broken_parameters=broken, half_precision=half)
    ids = [int(value) for value in evidence.bad[:5]]
    found = (_vocabulary(name, value, ids) for name, value in things)
    return dataclasses.replace(evidence, vocabularies=[each for each in found if each])


def config_of(running: Sequence[Module]) -> dict[str, int]:
    """The integer settings of the running modules' configs. An inner one's prevail."""
    settings: dict[str, int] = {}
    for module in running:
        config = vars(module).get("config")
        found = config if type(config) is dict else getattr(config, "__dict__", {})
        settings |= {key: value for key, value in found.items() if type(value) is int}
        if type(labels := found.get("id2label")) is dict and hasattr(module, "num_labels"):
            settings["num_labels"] = len(labels)
    return settings


def _things(stack: Sequence[FrameType]) -> Iterator[tuple[str, Any]]:
    """What the running code can see, nearest first, and then what those things hold."""
    own = [frame for frame in reversed(stack) if frames.is_own(frame)]
    library = [f for f in reversed(stack) if frames.kind_of(f.f_code.co_filename) == "library"]
    level = [item for frame in own for item in scope.variables(frame)]
    level += [item for frame in own for item in scope.global_variables(frame)]
    level += [item for frame in library[:2] for item in scope.variables(frame)]
    seen: dict[int, Any] = {}
    for depth in range(4):
        fresh = [(name, seen.setdefault(id(v), v)) for name, v in level if id(v) not in seen]
        yield from fresh
        # Below the first level, only as far as a loader's dataset and its tensors.
        holders = (DataLoader, Dataset, tuple) if depth else object
        level = [
            m
            for name, v in fresh
            if issubclass(type(v), holders)
            for m in scope.members(name, v)
            if "._" not in m[0]
        ]


def _is_half(models: Sequence[Module]) -> bool:
    for device in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16:
            return True
    return any(p.dtype == torch.float16 for m in models for p in islice(Module.parameters(m), 4))


def _broken_parameters(models: Iterable[tuple[str, Module]]) -> Iterator[str]:
    seen = set()
    for name, model in models:
        for path, parameter in Module.named_parameters(model):
            plain = internals.readable(parameter) and parameter.element_size() > 1
            if id(parameter) not in seen and plain and parameter.numel():
                seen.add(id(parameter))
                if not torch.stack(parameter.aminmax()).isfinite().all():
                    yield f"{name}.{path}"


def _vocabulary(name: str, value: Any, ids: Sequence[int]) -> Vocabulary | None:
    kind = type(value)
    # These libraries are recognised by what they offer, and asked only for sizes and tokens.
    with contextlib.suppress(Exception):
        if hasattr(kind, "convert_ids_to_tokens") and hasattr(kind, "vocab_size"):
            size = len(value)
            tokens = {i: str(value.convert_ids_to_tokens(i)) for i in ids if 0 <= i < size}
            return Vocabulary(
                name=name, kind="tokenizer", size=size, base_size=value.vocab_size, tokens=tokens
            )
        if hasattr(kind, "transform") and "classes_" in vars(value):
            size = len(value.classes_)
            return Vocabulary(name=name, kind="encoder", size=size, base_size=size)
    return _word_list(name, value, ids) if issubclass(kind, dict) else None


def _word_list(name: str, table: dict[Any, Any], ids: Sequence[int]) -> Vocabulary | None:
    """A dict that numbers words, with hardly a gap."""
    if len(table) < 3 or any((type(k), type(v)) != (str, int) for k, v in dict.items(table)):
        return None
    words = {id: word for word, id in dict.items(table)}
    first, size = min(words), max(words) + 1
    if first < 0 or len(words) < 0.9 * (size - first):
        return None
    tokens = {id: words[id] for id in ids if id in words}
    return Vocabulary(
        name=name, kind="dict", size=size, base_size=size, first_id=first, tokens=tokens
    )
