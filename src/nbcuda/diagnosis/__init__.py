"""Reading the evidence that a failure leaves. Nothing here imports torch."""

from nbcuda.diagnosis.asserts import is_assert_line, is_device_error, with_stderr

__all__ = ["is_assert_line", "is_device_error", "with_stderr"]
