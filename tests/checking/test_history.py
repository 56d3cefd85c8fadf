"""What a finding knows of earlier calls, of the tensors in scope, and of its own values."""

import torch
from support.cells import only_finding, report_of
from support.guarded import finding_of

from nbcuda import Report


def test_the_calls_before_are_counted_and_summed_up():
    source = """
        table = torch.zeros(10)
        for step in range(1000):
            table[torch.tensor([5])] + table[torch.tensor([step % 10 if step < 777 else 12])]
    """
    report = report_of(source)
    finding = report.findings[0]
    assert finding.call == 778
    assert len(finding.history) <= 32
    calls = [
        n for period in finding.history for n in range(period.first_call, period.last_call + 1)
    ]
    assert calls == list(range(1, 778))
    assert "call 778 at this line; the 777 before stayed within 0 to 9" in report.to_text()


def test_a_dimension_that_shrank():
    source = """
        x = torch.zeros(16, 2)
        for _ in range(2):
            x.index_select(0, torch.tensor([3]))
            x = x[16:]
    """
    assert "this dimension was 16, and is now 0" in report_of(source).to_text()


def test_the_tables_of_a_loop_have_their_own_histories():
    finding = only_finding("""
        tables = [nn.Embedding(50, 2), nn.Embedding(3, 2)]
        for row in torch.tensor([[40, 1], [45, 3]]):
            for table, code in zip(tables, row):
                table(code)
    """)
    assert (finding.call, finding.previous_size, finding.history[0].high) == (2, 3, "1")


def test_the_users_frames_list_their_tensors():
    finding = only_finding("""
        def look_up(batch, table):
            return F.embedding(batch["ids"], table)

        weights = torch.zeros(3, 2)
        look_up({"ids": torch.tensor([[3]])}, weights)
    """)
    shapes = [{each.name: each.shape for each in frame.tensors} for frame in finding.frames]
    assert shapes == [{"weights": (3, 2)}, {"batch['ids']": (1, 1), "table": (3, 2)}, {}]


def test_the_offending_tensor_is_kept_as_a_copy(device):
    p = torch.tensor([[0.5, 2.0], [0.0, 1.0]], dtype=torch.bfloat16, device=device).T
    expected = p.cpu().clone()
    finding = finding_of(torch.bernoulli, p.requires_grad_())
    p.detach().zero_()
    finding.tensor.zero_()
    assert torch.equal(finding.tensor, expected)
    saved = Report(status="violation", findings=(finding,)).to_json()
    assert Report.from_json(saved).findings == (finding,)
    assert Report.from_json(saved).findings[0].tensor is None


def test_a_large_tensor_is_not_kept():
    index = torch.tensor([7]).expand(2**22 + 1)
    assert finding_of(torch.zeros(3).index_select, 0, index).tensor is None
