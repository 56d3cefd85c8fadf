"""From the worker back to the notebook: the variables that `-o` names."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbcuda.state.errors import StateError, summarize
from nbcuda.state.notebook import Cells
from nbcuda.state.transfer.loading import Loader
from nbcuda.state.transfer.packer import Packer
from nbcuda.state.transfer.parcel import Delivery, Parcel, Step

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_WAY_OUT = "bring back plain data instead, or run the cell without %%cudacheck"


def pack_outputs(shell: InteractiveShell, names: Sequence[str]) -> Parcel:
    """Pack variables whole: a placeholder must not replace anything in the notebook."""
    packer = Packer(shell, to_worker=False)
    for name in dict.fromkeys(names):
        if name not in shell.user_ns:
            raise StateError(f"-o names `{name}`, which the cell did not define")
        value = shell.user_ns[name]
        try:
            packer.pack(Step(name, required=True), value)
        except Exception as error:
            raise StateError(
                f"`{name}` cannot be copied to the notebook ({summarize(error)}); {_WAY_OUT}"
            ) from error
        for identity, what in packer.unmovable.items():
            verb = "is" if identity == id(value) else "holds"
            raise StateError(
                f"`{name}` {verb} {what}, which cannot be copied to the notebook; {_WAY_OUT}"
            )
    return packer.parcel(Cells.of(shell))


def unpack_outputs(shell: InteractiveShell, connection: socket.socket) -> dict[str, object]:
    """Receive what `pack_outputs` packed. Binding the values is left to the caller."""
    delivery = Delivery(connection)
    delivery.manifest.preamble.install(shell)
    loader = Loader(shell, delivery)
    values = {}
    with loader.active():
        for step in delivery.manifest.steps:
            try:
                values[step.name] = loader.load_step()
                while loader.deferred:
                    function, args = loader.deferred.pop(0)
                    function(*args)
            except Exception as error:
                raise StateError(
                    f"`{step.name}` could not be rebuilt in the notebook ({summarize(error)}); "
                    f"{_WAY_OUT}"
                ) from error
    return values
