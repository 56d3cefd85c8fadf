"""Reading what an assert prints, whether straight from a process or as someone pasted it."""

from nbcuda.diagnosis.logs.errors import is_device_error
from nbcuda.diagnosis.logs.explanation import explain, explain_file
from nbcuda.diagnosis.logs.stderr import AssertSieve, with_stderr

__all__ = ["AssertSieve", "explain", "explain_file", "is_device_error", "with_stderr"]
