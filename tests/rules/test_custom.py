"""Rules for a user's own operators."""

import pytest
import torch
from support.guarded import finding_of, offenders

import nbcuda
from nbcuda import rules

launches = []


@torch.library.custom_op("nbcuda_test::pick", mutates_args=())
def pick(points: torch.Tensor, index: torch.Tensor, *, axis: int = 0) -> torch.Tensor:
    launches.append(index)
    return points.index_select(axis, index.clamp(0, 1))


@pytest.fixture(autouse=True)
def forget_rules():
    yield
    rules.user_rules.clear()
    launches.clear()


@pytest.mark.parametrize(
    "op",
    [
        pick,
        "nbcuda_test::pick",
        "nbcuda_test.pick",
        torch.ops.nbcuda_test.pick,
        torch.ops.nbcuda_test.pick.default,
    ],
)
def test_a_rule_stops_the_launch(op, device):
    @nbcuda.rule(op)
    def _(points, index, axis):
        yield nbcuda.in_dimension(index, points, axis, ignore=-1)

    points = torch.zeros(9, 2, device=device, requires_grad=True)
    index = torch.tensor([-1, 2], device=device)
    finding = finding_of(pick, points, index, axis=1)
    assert (finding.op, finding.argument, finding.kind) == ("nbcuda_test.pick", "index", "index")
    assert (finding.dim, finding.dim_size, offenders(finding)) == (1, 2, [([1], "2")])
    assert not launches
    with nbcuda.guard():
        assert pick(points, index).shape == (2, 2)


@pytest.mark.filterwarnings("ignore:the code caught")
def test_a_rule_takes_effect_inside_a_guard_and_replaces_the_last():
    with nbcuda.guard():
        nbcuda.rule(pick)(lambda index: [nbcuda.in_range(index, 5)])
        nbcuda.rule(pick)(lambda points: [nbcuda.in_range(points, high=0.5)])
        with pytest.raises(nbcuda.Violation, match=r"valid values are 0\.5 or less") as caught:
            pick(torch.ones(2), torch.tensor([0]))
        pick(torch.zeros(2), torch.tensor([0]))
    assert caught.value.report.findings[0].kind == "value"


def test_operators_inside_a_custom_one_are_still_checked():
    nbcuda.rule(pick)(lambda index: [nbcuda.in_range(index, 0)])
    assert finding_of(pick, torch.zeros(1), torch.tensor([1])).op == "aten.index_select"


@pytest.mark.parametrize("function", [lambda index: [1 / 0], lambda index: [index]])
def test_a_broken_rule_warns_and_lets_the_call_through(function):
    nbcuda.rule(pick)(function)
    with pytest.warns(RuntimeWarning, match="its rule raised"), nbcuda.guard():
        pick(torch.zeros(2), torch.tensor([0]))
    assert "nbcuda_test.pick" in nbcuda.last_report().warnings[0]


def test_a_rule_may_return_its_one_requirement():
    nbcuda.rule(pick)(lambda index: nbcuda.in_range(index, 0))
    assert finding_of(pick, torch.zeros(2), torch.tensor([-1])).argument == "index"


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("nbcuda_test::absent", "torch has no operator nbcuda_test::absent"),
        ("absent", "torch has no operator absent"),
        (torch.ops.aten.gather, "already checks aten::gather"),
        (pick, r"named after arguments of nbcuda_test::pick, which are \(points, index, axis\)"),
        (print, "is not an operator"),
    ],
)
def test_bad_registrations_are_explained(op, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nbcuda.rule(op)(lambda idx: [])
    assert not rules.user_rules
