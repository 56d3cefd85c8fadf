from support import reports

from nbcuda.views import explorer
from nbcuda.views.widget import ReportWidget


def make_widget():
    return ReportWidget(explorer.describe(reports.violation(), "k"))


def test_widget_state_holds_no_copy_of_plotly():
    assert len(repr(make_widget().get_state())) < 60_000


def test_queued_requests_get_one_copy_of_plotly_for_each_page(monkeypatch):
    sent = []
    monkeypatch.setattr(ReportWidget, "_served", {})
    monkeypatch.setattr(ReportWidget, "send", lambda _, message, buffers: sent.append(message))
    for page in ["first", "first", "reloaded", "first"]:
        make_widget()._handle_custom_msg({"page": page}, [])
    assert sent == [{"page": "first"}, {"page": "reloaded"}]
