"""The notebook's side of a check: the spare, the worker's life, and the relay of its output."""

from nbcuda.kernel.check import Job, Outcome, run_check
from nbcuda.kernel.spare import Spare

__all__ = ["Job", "Outcome", "Spare", "run_check"]
