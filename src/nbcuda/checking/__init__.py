"""Checking operator calls before they launch, and describing the one that fails."""

from nbcuda.checking.context import guard
from nbcuda.checking.frames import frames_of
from nbcuda.checking.session import Guard
from nbcuda.checking.violation import Violation

__all__ = ["Guard", "Violation", "frames_of", "guard"]
