"""Checking operator calls before they launch, and describing the one that fails."""

from nbcuda.checking.frames import frames_of
from nbcuda.checking.guard import Guard, guard
from nbcuda.checking.violation import Violation

__all__ = ["Guard", "Violation", "frames_of", "guard"]
