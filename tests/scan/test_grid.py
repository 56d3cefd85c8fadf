import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbcuda.scan import Bounds, examine, layout


def counted_one_by_one(tensor, found):
    counts = [[0] * len(row) for row in found.counts]
    for position in (tensor > 6).nonzero().tolist():
        row = 0 if found.row_dim is None else position[found.row_dim] // found.row_step
        counts[row][position[found.column_dim] // found.column_step] += 1
    return tuple(map(tuple, counts))


@given(st.lists(st.sampled_from([1, 2, 3, 37]), min_size=1, max_size=3), st.data())
def test_counts_are_exact_for_any_rank_strides_and_size_of_piece(shape, data):
    stored = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
    values = torch.randint(9, stored, generator=torch.Generator().manual_seed(0))
    values.view(-1)[-1] = 8
    tensor = values.expand(shape).permute(data.draw(st.permutations(range(len(shape)))))
    with pytest.MonkeyPatch.context() as patch:
        pieces = data.draw(st.sampled_from([1, 3, 50]))
        patch.setattr(layout, "PIECE", max(values.numel() // pieces, 1))
        found = examine(tensor, Bounds(0, 6)).offender_map
    if tensor.numel() == 1:
        assert found is None
    else:
        assert found.counts == counted_one_by_one(tensor, found)


def test_a_large_tensor_gets_a_small_grid(device):
    tensor = torch.zeros(1, 160, 3, 2, 3200, 1, device=device)
    tensor[0, 25, :, 1, 3199] = torch.nan
    tensor[0, 0, 0, 0, 0] = -100
    found = examine(tensor, Bounds(0, 1, ignore=-100)).offender_map
    assert (found.row_dim, found.row_step, found.column_dim, found.column_step) == (1, 10, 4, 100)
    assert found.counts[2][31] == sum(itertools.chain(*found.counts)) == 3
