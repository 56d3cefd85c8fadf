import math

from support import reports


def test_a_row_says_how_far_past_which_bound():
    assert reports.violation().to_frame().iloc[2].to_dict() == {
        "finding": 0,
        "argument": "token_ids",
        "position": (0, 14),
        "value": 1003,
        "bound": 999,
        "distance": 4,
    }


def test_int64_is_exact_even_where_the_distance_overflows_it():
    frame = reports.violation(reports.GARBAGE).to_frame()
    assert frame["value"].dtype == "int64"
    assert frame["value"].tolist() == [2**63 - 1, -(2**63), 40]
    assert frame["distance"].tolist() == [2**63 - 40, 2**63, 1]


def test_integers_are_not_rounded_beside_floats():
    frame = reports.violation(reports.PROBABILITIES, reports.GARBAGE).to_frame()
    assert frame[frame["finding"] == 1]["value"].tolist()[0] == 2**63 - 1


def test_float_distances_read_as_decimals():
    nan, *others = reports.violation(reports.PROBABILITIES).to_frame()["distance"][:4]
    assert math.isnan(nan)
    assert others == [0.1, math.inf, 0.25]


def test_a_clean_report_has_the_columns_and_no_rows():
    frame = reports.clean().to_frame()
    assert frame.empty
    assert list(frame) == list(reports.violation().to_frame())


def test_dataset_rows_are_a_column_where_any_is_known():
    rows = reports.violation(reports.IN_A_LOOP, reports.GARBAGE).to_frame()["dataset_row"]
    assert rows[:5].tolist() == [40, 40, 40, 40, 41]
    assert rows[-3:].isna().all()
