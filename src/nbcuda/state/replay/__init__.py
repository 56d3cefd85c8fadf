"""Rebuilding variables by running again the cells that made them."""

from nbcuda.state.replay.log import CellLog
from nbcuda.state.replay.plan import Replay, ReplayCell, plan_replay

__all__ = ["CellLog", "Replay", "ReplayCell", "plan_replay"]
