"""Reading the evidence that a failure leaves. Nothing here imports torch."""

from nbcuda.diagnosis.asserts import is_assert_line, is_device_error, with_stderr
from nbcuda.diagnosis.causes import input_too_long, likely_causes
from nbcuda.diagnosis.evidence import Array, Evidence, Vocabulary, number, position_setting

__all__ = [
    "Array",
    "Evidence",
    "Vocabulary",
    "input_too_long",
    "is_assert_line",
    "is_device_error",
    "likely_causes",
    "number",
    "position_setting",
    "with_stderr",
]
