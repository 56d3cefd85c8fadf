"""Going on past faults."""

import pytest
import torch
from support.cells import fresh_namespace, only_finding, report_of


def test_one_run_lists_every_bad_row(device):
    ids, labels = torch.arange(400) % 20, torch.arange(400) % 5
    ids[[7, 399]], labels[[3, 271, 272, 390]] = 20, torch.tensor([77, -1, 5, 77])
    namespace = fresh_namespace(device=device, data=torch.utils.data.TensorDataset(ids, labels))
    source = """
        model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 5)).to(device)
        for x, y in DataLoader(data, batch_size=16, shuffle=True):
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
        finished = True
    """
    report = report_of(source, namespace, keep_going=True)
    assert (report.status, namespace["finished"], report.calls_checked) == ("violation", True, 100)
    rows = {finding.op: finding.dataset_rows for finding in report.findings}
    assert rows == {"aten.embedding": (7, 399), "aten.nll_loss_nd": (3, 271, 272, 390)}
    for finding in report.findings:
        bins = finding.histogram.bins
        assert finding.count == len(finding.offenders) == len(finding.dataset_rows)
        assert sum(bin.count for bin in bins if bin.role == "invalid") == finding.count
        assert sum(bin.count for bin in bins) == 16 * finding.failed_calls
    assert "tainted" in report.warnings[0]
    assert labels[3] == 77


def test_each_dataset_has_its_own_rows():
    source = """
        for labels in ([0, 9, 0, 9], [9, 0, 0, 0]):
            for y in DataLoader(labels, batch_size=2):
                F.one_hot(y, 2)
    """
    report = report_of(source, keep_going=True)
    assert [finding.dataset_rows for finding in report.findings] == [(1, 3), (0,)]


def test_an_incomplete_list_of_rows_says_so():
    source = """
        for step, y in enumerate(DataLoader([0, 9, 0, 8], batch_size=2)):
            F.one_hot(y * (step + 1), 2)
    """
    report = report_of(source, keep_going=True)
    assert report.findings[0].dataset_rows == (1,)
    assert "could not be traced" in report.warnings[1]


def test_identical_batches_are_told_apart():
    source = """
        for y in DataLoader(torch.tensor([9, 1, 9, 9, 0]), batch_size=1):
            F.one_hot(y, 2)
    """
    assert only_finding(source, keep_going=True).dataset_rows == (0, 2, 3)


@pytest.mark.parametrize(
    "call",
    [
        "x[bad, bad]",
        "x.gather(0, bad[None])",
        "x.index_add(0, bad, x[:2])",
        "F.embedding_bag(bad[None], x, mode='sum', per_sample_weights=x[:1, :2])",
        "F.cross_entropy(x[:2], bad, label_smoothing=0.1, weight=torch.ones(3))",
        "F.binary_cross_entropy(x[0, :2].sigmoid(), bad.float())",
        "x[torch.multinomial(x[0].detach() / 0, 1)]",
    ],
)
def test_forward_and_backward_finish(call):
    source = f"x = torch.zeros(3, 3, requires_grad=True)\n{call}.sum().backward()"
    namespace = fresh_namespace(bad=torch.tensor([1, 10**12]))
    report = report_of(source, namespace, keep_going=True)
    assert report.error is None
    assert namespace["x"].grad is not None
    assert report.findings
    assert not any("backward" in frame.function for f in report.findings for frame in f.frames)


def test_it_stops_where_nothing_would_be_valid():
    source = """
        torch.zeros(3)[torch.tensor([3])]
        torch.zeros(0).index_select(0, torch.tensor([0]))
        finished = True
    """
    namespace = fresh_namespace()
    report = report_of(source, namespace, keep_going=True)
    assert [finding.dim_size for finding in report.findings] == [3, 0]
    assert "finished" not in namespace


def test_many_different_offenders_make_few_bins():
    finding = only_finding(
        "for n in range(200):\n    torch.zeros(3)[torch.tensor([0, 10 + n * 7])]", keep_going=True
    )
    assert (finding.count, finding.failed_calls, len(finding.offenders)) == (200, 200, 100)
    assert len(finding.histogram.bins) < 30
