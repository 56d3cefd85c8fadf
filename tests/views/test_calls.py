import dataclasses
import json

import plotly.graph_objects as go
from support import reports

from nbcuda.report import Period
from nbcuda.views import calls


def after(finding, low, high):
    history = (Period(first_call=1, last_call=8, low=low, high=high),)
    plot = calls.ranges(dataclasses.replace(finding, history=history, call=9))
    json.dumps(plot, allow_nan=False)
    return go.Figure(plot)  # which plotly validates


def test_a_first_call_has_no_figure():
    assert calls.ranges(reports.ADDED_TOKENS) is None


def test_the_bound_follows_the_dimension_and_the_failing_call_crosses_it():
    clean, _, bound, _, crosses = go.Figure(calls.ranges(reports.IN_A_LOOP)).data
    assert clean.hovertext == ("call 1: 3 to 1100, size 1200", "call 2: 0 to 990, size 1000")
    assert bound.y == (1199, 999, 999)
    assert crosses.text == ("<b>1003</b>",)
    assert crosses.y[0] > 1100  # 4 past the bound would be less than a pixel


def test_huge_values_do_not_flatten_the_clean_calls():
    plot = after(reports.GARBAGE, "0", "39")
    bottom, top = plot.layout.yaxis.range
    assert top - bottom < 3 * 39
    assert plot.data[-1].hovertext[-1] == f"out of range: {reports.INT64_MAX}"


def test_nan_and_infinity_are_drawn_at_finite_heights():
    crosses = after(reports.PROBABILITIES, "0.5", "0.5").data[-1]
    assert crosses.text == ("<b>-0.25</b>", "<b>inf</b>", "<b>nan</b>")
