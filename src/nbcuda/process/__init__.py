"""Supervising a child process: its group, its output, and its end. Knows nothing of Jupyter."""

from nbcuda.process.channel import Channel
from nbcuda.process.child import Child, describe_exit

__all__ = ["Channel", "Child", "describe_exit"]
