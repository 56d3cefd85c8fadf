"""Rules that the notebook registered fire in the worker."""

import pytest
from support.two_shells import both_ways

OPERATOR = """
import torch
@torch.library.custom_op("my::pick", mutates_args=())
def pick(x: torch.Tensor, i: torch.Tensor) -> torch.Tensor: return x.clone()
"""
LIBRARY = (
    f"import sys; sys.path.insert(0, '.'); open('lib.py', 'w').write({OPERATOR!r})\nimport lib"
)
RULE = """
import nbcuda, torch
@nbcuda.rule("my::pick")
def _(x, i):
    yield nbcuda.in_dimension(i + offset, x, dim=0)
offset = torch.ones(1, dtype=torch.long)
"""


@pytest.mark.parametrize(
    ("setup", "before", "call"),
    [
        (OPERATOR, "", "pick"),
        (OPERATOR, "", "torch.ops.my.pick"),
        (LIBRARY, "", "lib.pick"),
        (LIBRARY, "from lib import pick", "pick"),
    ],
    ids=["notebook", "torch.ops", "library", "imported in the cell"],
)
def test_rule_fires_in_the_worker(setup, before, call, tmp_path):
    cell = f"{before}\nwith nbcuda.guard(): {call}(torch.ones(2), torch.tensor([1]))"
    outcome = both_ways(tmp_path, [setup, RULE], cell)
    assert "index 2 is out of range" in outcome.there
    assert outcome.warnings == []


@pytest.mark.parametrize("setup", [OPERATOR, LIBRARY], ids=["notebook", "library"])
def test_unrelated_cell_carries_no_rule(setup, tmp_path):
    outcome = both_ways(tmp_path, [setup, RULE], "torch.ones(1)")
    assert (outcome.names, outcome.warnings) == (("torch",), [])
