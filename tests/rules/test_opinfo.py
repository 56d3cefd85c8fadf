"""No false alarm on PyTorch's own valid samples.

By default this runs the operators that have rules; ALL_OPINFO=1 runs the whole database.
"""

import os
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import nbcuda

WITH_RULES = re.compile(
    r"getitem|index|gather|scatter|take|put|embedding|one_hot|nll|cross_entropy|margin|ctc"
    r"|multinomial|bernoulli|poisson|normal$|repeat_interleave|pool|segment|quantile|lu|sparse"
    r"|grouped"
)
UNINITIALISED = re.compile(r"empty|resize|lstsq")  # results that differ from run to run


def run(op, sample):
    arguments = (sample.input, sample.args, sample.kwargs)
    first, args, kwargs = tree_map_only(torch.Tensor, copy, arguments)
    torch.default_generator.manual_seed(0)
    return op(first, *args, **kwargs)


def copy(tensor):
    """The same view of a new storage, for an operator that writes to its arguments."""
    if tensor.layout is not torch.strided:
        return tensor.clone()
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *layout)


def samples(op, device):
    for dtype in (torch.float32, torch.int64):
        if dtype in op.supported_dtypes(device):
            yield from op.sample_inputs(device, dtype)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.timeout(3600)
def test_valid_samples_give_the_same_result(device):
    from torch.testing._internal.common_methods_invocations import op_db

    everything = os.environ.get("ALL_OPINFO")
    compared = checked = 0
    for op in op_db:
        if not (everything or WITH_RULES.search(op.name)):
            continue
        valid = []
        for sample in list(samples(op, device)):  # making one may change those before it
            try:
                valid.append((sample, run(op, sample)))
            except (RuntimeError, AssertionError, NotImplementedError):
                continue  # needs something that this build lacks
        with nbcuda.guard():
            results = [run(op, sample) for sample, _ in valid]
        assert not nbcuda.last_report().warnings, op.name
        checked += nbcuda.last_report().calls_checked
        compared += len(valid)
        if UNINITIALISED.search(op.name):
            continue
        exact = {"rtol": 0, "atol": 0} if device == "cpu" else {}  # atomics add in any order
        for (_, expected), result in zip(valid, results, strict=True):
            pairs = zip(tree_leaves(result), tree_leaves(expected), strict=True)
            for ours, theirs in pairs:
                torch.testing.assert_close(
                    ours, theirs, equal_nan=True, msg=lambda m, op=op: f"{op.name}: {m}", **exact
                )
    print(f"{compared} samples, {checked} checked calls")
    assert compared > (25_000 if everything else 2_000)
    assert checked > 1_000
