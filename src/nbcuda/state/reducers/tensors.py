"""Tensors and their storages, with the gradients and hooks that torch's own pickling drops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from nbcuda.state.errors import StateError, Unmovable
from nbcuda.state.reducers.table import Reduction, call, reduces, set_attributes
from nbcuda.state.transfer import loading
from nbcuda.state.transfer.memory import CHUNK, host_view, prefer_huge_pages

if TYPE_CHECKING:
    from nbcuda.state.reach.footprints import Footprint
    from nbcuda.state.transfer.packer import Packer

_STOCK_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _staged(data: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Successive parts of `data`, each with the same small host buffer cut to its size."""
    staging = torch.empty(min(CHUNK, len(data)), dtype=torch.uint8, device="cpu")
    for part in data.split(CHUNK):
        yield part, staging[: len(part)]


def read_device(storage: torch.UntypedStorage, skip: int) -> Iterator[memoryview]:
    """A device storage's bytes. Each chunk is valid until the next is asked for."""
    if storage.device.type == "cuda":
        torch.cuda.synchronize(storage.device)  # Another stream may still be writing.
    for part, staging in _staged(as_bytes(storage)[skip:]):
        staging.copy_(part)
        yield host_view(staging.data_ptr(), len(staging))


def write_device(storage: torch.UntypedStorage, fill: Callable[[memoryview], None]) -> None:
    for part, staging in _staged(as_bytes(storage)):
        fill(host_view(staging.data_ptr(), len(staging)))
        part.copy_(staging)


def receive_storage(
    nbytes: int, device: str, fill: Callable[[memoryview], None]
) -> torch.UntypedStorage:
    """Allocate and fill a storage. A tensor's device on arrival is decided here alone."""
    storage = torch.UntypedStorage(nbytes, device=torch.device(device))
    if device == "cpu":
        prefer_huge_pages(storage.data_ptr(), nbytes)
        fill(host_view(storage.data_ptr(), nbytes))
    else:
        write_device(storage, fill)
    return storage


def note_memory(obj: Any, footprint: Footprint) -> list[object]:
    """Add a tensor's or a storage's memory, by its metadata alone. Returns what else it holds."""
    with torch._C.DisableTorchFunction():
        is_tensor = isinstance(obj, torch.Tensor)
        try:
            storage = obj.untyped_storage() if is_tensor else obj
            address, nbytes = storage.data_ptr(), storage.nbytes()
        except RuntimeError:  # Sparse tensors and wrapper subclasses have no storage to show.
            address, nbytes = 0, 0 if obj.is_sparse else obj.numel() * obj.element_size()
        key = (str(obj.device), address or id(obj))
        footprint.mutable.add(key)
        if _is_on_gpu(obj):
            footprint.on_gpu[key] = (str(obj.device), nbytes)
        if not is_tensor:
            return []
        footprint.requires_grad |= obj.requires_grad
        return [obj.grad if obj.is_leaf else None, obj._base, obj._backward_hooks]


def read_sample(tensor: torch.Tensor, step: int, *, context_dead: bool) -> Any:
    """Every so many elements, as a NumPy array. None if they cannot be read."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or (context_dead and _is_on_gpu(tensor)):
        return None
    positions = torch.arange(0, tensor.numel(), step, device=tensor.device)
    sample = tensor.detach().take(positions).cpu()
    return (sample.double() if sample.is_floating_point() else sample).numpy()


def _is_on_gpu(obj: Any) -> bool:
    return obj.device.type not in ("cpu", "meta")


def _refuse_if_lost(packer: Packer, obj: Any) -> None:
    if packer.context_dead and _is_on_gpu(obj):
        raise Unmovable("a tensor of the notebook's dead CUDA context")


@reduces("torch.storage.UntypedStorage")
def _reduce_storage(packer: Packer, storage: torch.UntypedStorage) -> Reduction:
    _refuse_if_lost(packer, storage)
    nbytes = storage.nbytes()
    if storage.device.type == "meta":
        return call, (torch.UntypedStorage, (nbytes,), {"device": "meta"})
    address = storage.data_ptr() if nbytes else 0
    return _find_storage, (packer.add_region(storage, str(storage.device), address, nbytes), nbytes)


def _find_storage(region: int, nbytes: int) -> Any:
    block, offset = loading.current().locate(region)
    return block if nbytes == block.nbytes() else block[offset : offset + nbytes]


@reduces("torch.storage.TypedStorage")
def _reduce_typed_storage(packer: Packer, storage: Any) -> Reduction:
    options = {"wrap_storage": storage._untyped_storage, "dtype": storage.dtype, "_internal": True}
    return call, (torch.TypedStorage, (), options)


@reduces("torch.Tensor")
def _reduce_tensor(packer: Packer, tensor: torch.Tensor) -> Reduction:
    _refuse_if_lost(packer, tensor)
    cls = type(tensor)
    if cls.__reduce_ex__ not in _STOCK_REDUCERS or (
        cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        build, args, *state = tensor.__reduce_ex__(5)
        if state:
            return build, args, *state
        attributes = None
    else:
        build, args = _rebuild_tensor, (cls, *_reduce_data(tensor))
        attributes = torch._utils._get_obj_state(tensor)
    with torch._C.DisableTorchFunction():
        if not tensor.is_leaf:
            build, args = _sever, (build, args, packer.variable)
        grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
        hooks = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
        extras = (attributes, tensor.requires_grad, tensor.retains_grad, grad, hooks)
    return build, args, extras, None, None, _finish_tensor


def _reduce_data(tensor: torch.Tensor) -> tuple[Any, Any, bool]:
    with torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            build, args = tensor.detach()._reduce_ex_internal(5)
        else:
            geometry = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
            flags = (tensor.is_conj(), tensor.is_neg())
            build, args = _view, (tensor.untyped_storage(), tensor.dtype, geometry, *flags)
        return build, args, tensor.is_inference()


def _view(storage: Any, dtype: torch.dtype, geometry: Any, conj: bool, neg: bool) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)
    return tensor


def _rebuild_tensor(cls: type[torch.Tensor], build: Any, args: Any, inference: bool) -> Any:
    with torch.inference_mode(inference):
        data = build(*args)
        # torch queues sparse tensors for a validation that only `torch.load` runs.
        torch._utils._sparse_tensors_to_validate.clear()
        return data if cls is torch.Tensor else torch.Tensor._make_subclass(cls, data)


def _finish_tensor(tensor: Any, extras: Any) -> None:
    attributes, requires_grad, retains_grad, grad, (hooks, accumulation_hooks) = extras
    if attributes and type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(attributes)
    elif attributes:
        set_attributes(tensor, attributes)
    with torch._C.DisableTorchFunction():
        if requires_grad and not tensor.requires_grad:
            with torch.inference_mode(tensor.is_inference()):
                tensor.requires_grad = True
        if retains_grad:
            tensor.retain_grad()
        if grad is not None:
            if grad.dtype != tensor.dtype:
                tensor.grad_dtype = None
            tensor.grad = grad
        if hooks is not None:
            tensor._backward_hooks = hooks
        if accumulation_hooks is not None:
            tensor._post_accumulate_grad_hooks = accumulation_hooks


class _Severed(torch.autograd.Function):
    """Stands for the graph behind a tensor, so that backward fails instead of training nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor, name: str) -> torch.Tensor:
        ctx.variable = name
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise StateError(
            f"cannot backpropagate through `{ctx.variable}`: its autograd graph was built in "
            "another kernel and cannot be copied; run the forward pass in the same cell"
        )


def _sever(build: Any, args: Any, variable: str) -> Any:
    tensor = build(*args)
    with torch._C.DisableTorchFunction(), torch.enable_grad():
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        return _Severed.apply(tensor.requires_grad_(False), anchor, variable)
