"""The notebook's side of a check: the spare, the worker's life, and the relay of its output."""

from nbcuda.kernel.check import Check, Job, Outcome
from nbcuda.kernel.spare import Spare

__all__ = ["Check", "Job", "Outcome", "Spare"]
