"""Scans on a device that is not the CPU, and the stand-in's own promises."""

import pytest
import torch
from support import scan_cases, standin

from nbcuda.scan import Bounds, examine, extent, layout


@pytest.mark.parametrize("dtype", scan_cases.DTYPES, ids=str)
@pytest.mark.parametrize("ignore", [None, 0])
def test_a_clean_check_reads_the_host_once(dtype, ignore):
    tensor = standin.put(torch.tensor([0, 1, 1]).to(dtype))
    with standin.host_reads() as reads:
        assert extent(tensor, Bounds(0, 9, ignore)) == (0 if ignore is None else 1, 1)
    assert reads == [2]


@pytest.mark.parametrize("ignore", [None, -100])
def test_a_check_in_pieces_reads_the_host_once(ignore):
    tensor = standin.put(torch.ones(3, layout.PIECE, dtype=torch.int32).t())
    with standin.host_reads() as reads:
        assert extent(tensor, Bounds(0, 9, ignore)) == (1, 1)
    assert reads == [2]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64, torch.float16], ids=str)
def test_evidence_is_gathered_on_the_device(dtype):
    tensor = torch.arange(60_000).to(dtype).view(300, 200).t().expand(2, 200, 300)
    bounds = Bounds(5, 99, ignore=0)
    with standin.host_reads() as reads:
        evidence = examine(standin.put(tensor), bounds)
    assert evidence == examine(tensor, bounds)
    assert 0 < sum(reads) < 1000


def test_it_refuses_what_cuda_refuses():
    tensor = standin.put(torch.arange(3))
    with pytest.raises(TypeError, match="numpy"):
        tensor.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.arange(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.arange(3)[tensor]


def test_it_allows_what_cuda_allows():
    tensor = standin.put(torch.arange(3))
    assert (tensor + torch.tensor(1)).tolist() == [1, 2, 3]
    assert tensor[torch.tensor([2])].tolist() == [2]
    assert torch.arange(2, device=tensor.device).tolist() == [0, 1]
    assert torch.tensor([4]).to(tensor.device).cpu().tolist() == [4]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda tensor: tensor[0].item(),
        lambda tensor: bool(tensor.any()),
        lambda tensor: tensor.tolist(),
        lambda tensor: tensor.cpu(),
        lambda tensor: tensor.nonzero(),
        lambda tensor: tensor[tensor > 0],
    ],
)
def test_it_counts_each_way_to_wait_for_the_device(read, mode):
    tensor = standin.put(torch.arange(3))
    with mode(), standin.host_reads() as reads:
        read(tensor)
    assert len(reads) == 1


def test_it_is_not_taken_for_the_accelerator():
    standin.put(torch.ones(1))
    assert torch.accelerator.is_available() == torch.cuda.is_available()
    weight = torch.ones(2, requires_grad=True)
    (weight * 3).sum().backward()
    assert weight.grad.tolist() == [3, 3]
