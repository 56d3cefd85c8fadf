"""Describes a whole tensor, and reads windows of it, on the tensor's own device.

Nothing here calls an operator that takes indices, so a guard has nothing of ours to check or count.
"""

from nbcuda.scan.statistics.internals import unobserved, version_of
from nbcuda.scan.statistics.marks import Kind, Marks
from nbcuda.scan.statistics.numbers import exact_text
from nbcuda.scan.statistics.sources import Position, Source, source_of
from nbcuda.scan.statistics.summary import Statistics, measure

__all__ = [
    "Kind",
    "Marks",
    "Position",
    "Source",
    "Statistics",
    "exact_text",
    "measure",
    "source_of",
    "unobserved",
    "version_of",
]
