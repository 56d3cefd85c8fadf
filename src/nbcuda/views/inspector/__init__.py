"""The tensor inspector. Unlike the rest of `nbcuda.views`, importing it imports torch."""

from nbcuda.views.inspector.inspection import Inspection, inspect

__all__ = ["Inspection", "inspect"]
