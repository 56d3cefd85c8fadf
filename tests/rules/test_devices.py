"""On a device that is not the CPU, rules mix no devices and a clean check reads the host once."""

import pytest
import torch
from support import standin
from support.behaviour import FAULTS, by_id
from torch.utils._pytree import tree_map_only

import nbcuda
from nbcuda import rules, scan
from nbcuda.checking import interception


def rule_calls(run, monkeypatch):
    """The rules that `run` reaches, each with its arguments."""
    calls = []

    def recording(rule):
        def function(*arguments):
            calls.append((rule.function, arguments))
            return rule.function(*arguments)

        function.__wrapped__ = rule.function
        return rules.Rule(rule.op, function, rule.complete)

    recorders = [recording(rule) for rule in rules.all_rules()]
    monkeypatch.setattr(interception.rules, "all_rules", lambda: recorders)
    with nbcuda.guard():
        try:
            run()
        except nbcuda.Violation as violation:
            return calls, violation.report.findings[0]
    return calls, None


def moved(arguments):
    def move(tensor):
        return standin.put(tensor.detach()) if tensor.layout is torch.strided else tensor

    return tree_map_only(torch.Tensor, move, arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("example", FAULTS, ids=by_id)
def test_a_fault_is_found_without_leaving_the_device(example, monkeypatch):
    namespace = example.prepare("cpu")
    calls, expected = rule_calls(lambda: example.run(namespace, "cpu"), monkeypatch)
    function, arguments = calls[-1]
    with standin.host_reads() as reads:
        for scanned, requirement in enumerate(function(*moved(arguments)), 1):
            assert requirement.values.device == standin.DEVICE
            if scan.extent(requirement.values, requirement.bounds) is None:
                break
            assert len(reads) == scanned
    assert scan.examine(requirement.values, requirement.bounds).offenders == expected.offenders


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x[i],
        lambda x, i: x.index_put((i,), x[0], accumulate=True),
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.index_add(0, i, x),
        lambda x, i: torch.nn.functional.embedding(i, x),
        lambda x, i: torch.nn.functional.cross_entropy(x, i, ignore_index=1),
        lambda x, i: torch.nn.functional.one_hot(i, 3),
    ],
)
def test_a_clean_check_reads_the_host_once(call, monkeypatch):
    x, i = torch.zeros(3, 3), torch.arange(3)
    [(function, arguments)], _ = rule_calls(lambda: call(x, i), monkeypatch)
    with standin.host_reads() as reads:
        for requirement in function(*moved(arguments)):
            assert scan.extent(requirement.values, requirement.bounds)
    assert len(reads) == 1
