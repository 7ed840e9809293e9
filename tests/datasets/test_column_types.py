"""What a table's columns are read as: numbers, truth values, labels or times."""

import datetime
import unicodedata

import numpy as np
import pytest
from gymnasium import spaces

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent


def decisions(cells, role="obs", **options):
    """Each row is an episode, and the column under test is named x."""
    count = len(cells)
    table = {"x": cells, "other": np.arange(count) % 2, "over": np.ones(count, bool)}
    roles = dict.fromkeys(("obs", "action", "reward"), "other") | {role: "x"}
    return rl.Dataset.from_table(table, **roles, terminated="over", **options)


def labels_in(data):
    spec = DQNAgent.for_env(data).spec
    return spec.table_schema.columns[0].labels or spec.labels


@pytest.mark.parametrize("role", ["obs", "action"])
@pytest.mark.parametrize(
    "labels",
    [
        ["auto", "off", "on"],
        ["1", "2", "3+"],
        ["0", "1", "10-19", "2"],
        ["0_1", "1_0"],
        ["007", "100", "7"],
        ["NO", "ON"],
        ["EU", "NA"],
        ["(0, 10]", "(10, 20]"],
        ["1 year", "2 years"],
        ["10%", "20%", "none"],
    ],
)
def test_labels_stay_labels(labels, role, caplog):
    assert labels_in(decisions(labels * 2, role)) == tuple(labels)
    assert not caplog.text


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.5", " -2 ", "1e3", "\N{MINUS SIGN}4"], [1.5, -2, 1000, -4]),
        (["Yes", "no", "YES"], [1, 0, 1]),
        (["off", "1", "on"], [0, 1, 1]),
        ([True, "2", 3.5], [1, 2, 3.5]),
    ],
)
def test_plain_numbers_and_truth_values_as_text_are_numbers(cells, numbers):
    assert decisions(cells).obs.ravel().tolist() == numbers


@pytest.mark.parametrize(
    "form", ["{:,}", "${}.00", "{}%", "{},5", "[0.1, {}]", "({})", "{} kg", "{} €", "{}-01-31"]
)
def test_formatted_numbers_never_become_labels_in_silence(form, caplog):
    decisions([form.format(x) for x in range(1000, 1020)])
    assert "'x' is read as labels, though its text looks like numbers" in caplog.text


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["997", "998", "999", "1,000"], r"row 3, is not a plain number.*`decimal`"),
        (["1", "2", "oops", "4"], r"row 2, is not a number: 'oops'.*`labels`"),
        (["0", "NA", "#DIV/0!", "NA"], r"row 1, is not a number: 'NA'\. .* row 2, row 3\."),
        (["0.5", "1.5", "2.5", "low", "low"], "row 3, is not a number"),
        (["yes", "no", "n/a"], "row 2, is not a number"),
        (["1_0", "2", "3", "4"], "row 0, is not a number"),
    ],
)
def test_numbers_with_a_slip_are_refused(cells, message):
    with pytest.raises(rl.InputError, match=message):
        decisions(cells)


def test_a_recurring_word_among_a_few_counts_makes_labels(caplog):
    assert labels_in(decisions(["0", "1", "2", "many"] * 2)) == ("0", "1", "2", "many")
    assert "'many' among its numbers" in caplog.text


@pytest.mark.parametrize(
    ("decimal", "cells"),
    [(",", ["1.234,5", "1 234,5", "1234,5"]), (".", ["1,234.5", "1'234.5", "1234.5"])],
)
def test_with_a_decimal_mark_thousands_may_be_separated(decimal, cells):
    assert decisions(cells, "reward", decimal=decimal).reward.tolist() == [1234.5] * 3
    with pytest.raises(rl.InputError, match="row 0, is not a number"):
        decisions(["1.5" if decimal == "," else "1,5"], "reward", decimal=decimal)


def test_the_library_or_the_user_says_what_is_a_category():
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    assert labels_in(decisions([12, 5, 12], labels="x")) == (5, 12)
    assert labels_in(decisions(pandas.Series([12, 5], dtype="category"))) == (5, 12)
    assert labels_in(decisions(polars.Series(["12", "5"], dtype=polars.Categorical))) == ("12", "5")
    prices = decisions(pandas.Series([2, 4], dtype="category"), "action")
    assert prices.action_space == spaces.Discrete(3, start=2)

    bins = pandas.cut(pandas.Series([1, 15]), [0, 10, 20])
    agent = DQNAgent.for_env(decisions(bins))
    assert labels_in(decisions(bins)) == ("(0, 10]", "(10, 20]")
    assert (agent.q_values({"x": bins[1]}) == agent.q_values({"x": "(10, 20]"})).all()


@pytest.mark.parametrize(
    ("other", "count"), [("CAFÉ", 2), ("café ", 1), (unicodedata.normalize("NFD", "café"), 2)]
)
def test_labels_that_look_alike_get_a_notice(other, count, caplog):
    assert len(labels_in(decisions(["café", other]))) == count
    assert "differ only in letter case, spaces or Unicode form" in caplog.text


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        (1_790_000_000 + np.arange(60), np.float64),
        (1_790_000_001 + 86_400 * np.arange(60), np.float64),
        (1e6 + np.arange(60) / 100, np.float64),
        (2000 + np.arange(60), np.float32),
        (np.arange(60) / 7, np.float32),
    ],
)
def test_large_numbers_keep_their_differences(cells, dtype):
    decisions(cells).save("log")
    data = rl.Dataset.load("log")
    np.testing.assert_allclose(np.diff(data.obs[:, 0]), np.diff(cells), rtol=1e-4)
    assert data.obs.dtype == DQNAgent.for_env(data).spec.observations.storage == dtype


def in_order(times, **roles):
    count = len(times)
    table = {"when": times, "x": np.arange(count), "a": np.zeros(count), "id": ["a"] * count}
    roles = {"obs": "x", "action": "a", "reward": "a", "episode": "id", "time": "when"} | roles
    return rl.Dataset.from_table(table, **roles, terminated=True).obs[:, 0].tolist()


@pytest.mark.parametrize(
    "times",
    [
        [10, 9, 11],
        ["10", "09", "11"],
        np.array(["2026-02-01", "2026-01-02", "2027-01-01"], "M8[D]"),
        [datetime.date(2026, 2, 1), datetime.date(2026, 1, 2), datetime.date(2027, 1, 1)],
        ["2026-01-01T09:00Z", "2026-01-01T10:00+02:00", "2026-01-01T09:30Z"],
        ["01.02.2026", "02.01.2026", "01.01.2027"],
        ["01/02/2026", "02/01/2026", "13/02/2026"],
        ["2/1/2026 1:00 PM", "2/1/2026 9:00 AM", "2/13/2026 1:00 AM"],
        ["01/03/2026", "01/02/2026", "01/01/2027"],
        ["01.2026", "12.2025", "02.2026"],
        ["1 Apr 2026", "1 Feb 2026", "1 Aug 2026"],
    ],
)
def test_time_orders_the_rows(times):
    pytest.importorskip("dateutil")
    assert in_order(times) == [1, 0, 2]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2026", "02/01/2026"], "may have the day first or the month first"),
        (["13/02/2026", "02/13/2026"], "the day first and the month first"),
        (["Dec", "Jan"], "row 0, is neither a number nor a date"),
        (["2026-01-01", None], "row 1, has no value"),
    ],
)
def test_unclear_times_are_refused(times, message):
    pytest.importorskip("dateutil")
    with pytest.raises(rl.InputError, match=message):
        in_order(times)


def test_repeated_times_get_a_notice(caplog):
    assert in_order([2, 1, 2]) == [1, 0, 2]
    assert "repeats a time within an episode in 1 row, first at row 2" in caplog.text
