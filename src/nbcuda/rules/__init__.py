"""What each operator's CUDA kernel demands of its arguments.

A rule says which values must lie where; `scan` does the looking. Rules follow CUDA on every
device. They stay silent about a call that CUDA rejects on the host, such as one with mismatched
shapes, because torch's own error is then both harmless and more to the point.
"""

from nbcuda.rules import (
    embeddings,
    indexing,
    losses,
    sampling,
    scattering,
    segments,
    sparse,
    various,
)
from nbcuda.rules.registry import Rule, all_rules, listeners, rule, user_rules
from nbcuda.rules.requirement import Requirement, in_dimension, in_range

FAMILIES = (indexing, scattering, embeddings, losses, sampling, segments, sparse, various)

__all__ = [
    "FAMILIES",
    "Requirement",
    "Rule",
    "all_rules",
    "in_dimension",
    "in_range",
    "listeners",
    "rule",
    "user_rules",
]
