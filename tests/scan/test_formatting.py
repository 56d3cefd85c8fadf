import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbcuda.scan import format_value


@pytest.mark.parametrize(
    ("value", "dtype", "text"),
    [
        (2**63 - 1, torch.int64, "9223372036854775807"),
        (True, torch.bool, "1"),
        (1.7, torch.float32, "1.7"),
        (1.7, torch.bfloat16, "1.7"),
        (0.1 + 0.2, torch.float64, "0.30000000000000004"),
        (1 + 2**-23, torch.float32, "1.0000001"),
        (2.0, torch.float16, "2.0"),
        (math.nan, torch.float16, "nan"),
        (-math.inf, torch.float32, "-inf"),
    ],
)
def test_a_tensors_value(value, dtype, text):
    assert format_value(torch.tensor(value, dtype=dtype).item(), dtype) == text


def test_a_bound_that_the_dtype_cannot_hold_is_not_rounded():
    assert format_value(1e9, torch.float16) == "1000000000.0"


@given(st.floats(width=32, allow_nan=False))
def test_float32_reads_back(value):
    assert np.float32(format_value(value, torch.float32)) == value
