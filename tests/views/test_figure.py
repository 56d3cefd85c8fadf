import dataclasses
import json

import plotly.graph_objects as go
import pytest
from support import reports
from support.reports import counted

from nbcuda.report import Histogram
from nbcuda.views import figure

SAMPLES = pytest.mark.parametrize(
    "finding",
    [reports.ADDED_TOKENS, reports.GARBAGE, reports.LABELS, reports.PROBABILITIES],
    ids=lambda finding: finding.expression,
)


def drawn(*bins, **fields):
    histogram = Histogram(bins=bins)
    return figure.histogram(dataclasses.replace(reports.LABELS, histogram=histogram, **fields))


def band(plot):
    (shape,) = (shape for shape in plot["layout"]["shapes"] if shape["type"] == "rect")
    return shape["x0"], shape["x1"]


def captions(plot):
    return [annotation["text"] for annotation in plot["layout"]["annotations"]]


@SAMPLES
def test_each_occupied_bin_is_a_bar_of_its_exact_count(finding):
    traces = go.Figure(figure.histogram(finding)).data  # which plotly validates
    bars = {n: y for trace in traces for n, y in zip(trace.customdata, trace.y, strict=True)}
    assert bars == {n: bin.count for n, bin in enumerate(finding.histogram.bins) if bin.count}


@SAMPLES
def test_only_valid_bars_are_in_the_shaded_range(finding):
    plot = figure.histogram(finding)
    left, right = band(plot)
    for trace in plot["data"]:
        assert {left < x < right for x in trace["x"]} == {trace["name"] == "valid"}


def test_three_offenders_in_ten_million_can_be_seen():
    plot = figure.histogram(reports.GARBAGE)
    valid, offenders = plot["data"]
    assert plot["layout"]["yaxis"]["type"] == "log"
    assert plot["layout"]["yaxis"]["range"][0] < 0
    assert min(offenders["width"]) > max(valid["width"])
    assert offenders["text"] == ["1", "1", "1"]
    assert offenders["marker"]["pattern"]["shape"]


def test_a_huge_value_is_exact_and_does_not_squeeze_the_valid_range():
    plot = figure.histogram(reports.GARBAGE)
    left, right = band(plot)
    assert right - left > plot["layout"]["xaxis"]["range"][1] / 2
    assert plot["layout"]["xaxis"]["ticktext"][-2:] == ["40", "≈9.22e18"]
    assert plot["data"][1]["hovertext"][-1] == "9223372036854775807: 1 value, out of range"
    assert captions(plot) == ["valid: 0 to 39", "<b>size 40</b>"]


def test_similar_counts_get_a_linear_axis():
    assert "type" not in figure.histogram(reports.ADDED_TOKENS)["layout"]["yaxis"]


def test_infinity_and_nan_are_named():
    ticks = figure.histogram(reports.PROBABILITIES)["layout"]["xaxis"]["ticktext"]
    assert ticks[-2:] == ["inf", "nan"]


def test_many_offender_bars_share_one_label_and_nan_keeps_its_own():
    many = [counted("invalid", 7, 10 * n, 10 * n + 9) for n in range(1, 13)]
    plot = drawn(counted("valid", 1, 0), *many, counted("invalid", 2, "nan"))
    assert plot["layout"]["xaxis"]["ticktext"] == ["0", "10 to<br>129", "nan"]
    assert plot["data"][1]["text"] == [""] * 12 + ["2"]


def test_the_valid_range_is_shown_when_no_value_is_in_it():
    plot = drawn(counted("invalid", 2, -1), counted("invalid", 3, 9))
    below, above = plot["data"][0]["x"]
    left, right = band(plot)
    assert below < left < right < above


def test_an_empty_dimension_has_no_valid_range():
    plot = drawn(counted("invalid", 2, 0), high="-1", dim_size=0)
    assert captions(plot) == ["no value is valid"]


def test_there_is_no_figure_without_counts():
    assert drawn() is None


def test_markup_in_labels_is_escaped():
    written = json.dumps(figure.histogram(reports.marked_up().findings[0]))
    assert "&lt;img" in written
    assert "<img" not in written
    assert "<a " not in written
