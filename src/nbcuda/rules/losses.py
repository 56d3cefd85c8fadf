"""Losses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nbcuda.rules.registry import aten
from nbcuda.rules.requirement import Requirement, Requirements, Wording, index_below
from nbcuda.scan import Bounds

_TARGET = Wording(
    "class-out-of-range",
    "target {value} is out of range for {size:class/classes}",
    "valid targets are {low} to {high}",
    argument="target",
)
_CTC_TARGET = replace(_TARGET, argument="targets")
_BCE_INPUT = Wording(
    "invalid-probability",
    "input {value} is out of range for binary cross-entropy",
    "inputs must be probabilities, from 0 to 1",
    argument="self",
)
_BCE_TARGET = Wording(
    "invalid-probability",
    "target {value} is out of range for binary cross-entropy",
    "targets must lie from 0 to 1",
    argument="target",
)
_UNIT_INTERVAL = Bounds(0, 1)


@aten(
    "nll_loss_nd",  # sees a target of any rank before it is reshaped for the kernels below
    "nll_loss_forward",
    "nll_loss_backward",
    "nll_loss2d_forward",
    "nll_loss2d_backward",
)
def nll_loss(self: Tensor, target: Tensor, ignore_index: int) -> Requirements:
    """`0 <= t < classes` or `t == ignore_index`, at any rank. This covers `cross_entropy`."""
    shape = self.shape
    dim = 1 if len(shape) > 1 else 0
    if (target.shape == shape[:1] + shape[2:]) if dim else (target.numel() == 1):
        yield index_below(target, shape[dim], _TARGET, self, dim, ignore=ignore_index)


@aten("multi_margin_loss", "multi_margin_loss_backward")
def multi_margin_loss(self: Tensor, target: Tensor) -> Requirements:
    """`0 <= t < classes`. No value is ignored."""
    if target.numel() == self.shape[:-1].numel():
        yield _class_in_last_dimension(target, self, _TARGET)


@aten("multilabel_margin_loss_forward", "multilabel_margin_loss_backward")
def multilabel_margin_loss(self: Tensor, target: Tensor) -> Requirements:
    """`t < classes` up to each row's first negative. CUDA would write out of bounds."""
    if target.numel() == self.numel():
        unread = (target < 0).cumsum(-1) > 0
        yield _class_in_last_dimension(target.masked_fill(unread, -1), self, _TARGET, ignore=-1)


@aten("ctc_loss", "_ctc_loss", "_cudnn_ctc_loss")
def ctc_loss(
    log_probs: Tensor, targets: Tensor, target_lengths: Tensor | Sequence[int], blank: int
) -> Requirements:
    """`0 <= t < classes` within each target's length. CUDA would read out of bounds."""
    lengths = torch.as_tensor(target_lengths, device=targets.device).reshape(-1, 1)
    used = lengths if targets.dim() == 2 else lengths.sum()
    unread = torch.arange(targets.size(-1), device=targets.device) >= used
    labels = targets.masked_fill(unread, blank)
    # The composite accepts floating-point targets, and truncates them.
    labels = labels.long() if labels.is_floating_point() else labels
    yield _class_in_last_dimension(labels, log_probs, _CTC_TARGET)


@aten("binary_cross_entropy")
def binary_cross_entropy(self: Tensor, target: Tensor) -> Requirements:
    """Inputs and targets lie from 0 to 1. NaN fails."""
    yield Requirement(self, _UNIT_INTERVAL, _BCE_INPUT)
    yield Requirement(target, _UNIT_INTERVAL, _BCE_TARGET)


def _class_in_last_dimension(
    target: Tensor, scores: Tensor, wording: Wording, ignore: int | None = None
) -> Requirement:
    shape = scores.shape or (1,)
    return index_below(target, shape[-1], wording, scores, len(shape) - 1, ignore=ignore)
