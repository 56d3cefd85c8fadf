"""Likely causes of a finding. Each is one small function over the evidence."""

from nbcuda.diagnosis.causes import bits, labels, markers, probabilities, shapes, tokens
from nbcuda.diagnosis.causes.ranking import JUDGES, likely_causes
from nbcuda.diagnosis.causes.tokens import input_too_long

FAMILIES = (tokens, labels, markers, shapes, bits, probabilities)

__all__ = ["FAMILIES", "JUDGES", "input_too_long", "likely_causes"]
