"""Copying what a cell needs from the notebook to a worker, and results back.

Nothing here imports torch or NumPy before the notebook has, or initialises CUDA.
"""

from nbcuda.state.errors import StateError
from nbcuda.state.inputs import pack_inputs, unpack_inputs
from nbcuda.state.modules import modules_to_preload
from nbcuda.state.outputs import pack_outputs, unpack_outputs
from nbcuda.state.parcel import Parcel

__all__ = [
    "Parcel",
    "StateError",
    "modules_to_preload",
    "pack_inputs",
    "pack_outputs",
    "unpack_inputs",
    "unpack_outputs",
]
