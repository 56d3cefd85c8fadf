"""Checking operator calls before they launch, and describing the one that fails."""

from nbcuda.checking.context import guard
from nbcuda.checking.location import frames
from nbcuda.checking.session import Guard
from nbcuda.checking.violation import Violation

__all__ = ["Guard", "Violation", "frames", "guard"]
