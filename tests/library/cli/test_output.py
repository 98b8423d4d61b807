import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranklink.cli.output import brief, duration, table, users


def test_columns_line_up_under_wide_and_combining_characters():
    rows = [("训练", 1), ("e\u0301\u0e31", 2), ("a\n", 3)]
    assert table(("JOB", "N"), rows) == ["JOB   N", "训练  1", "e\u0301\u0e31     2", "a\\n   3"]


def test_a_long_name_keeps_both_ends():
    assert brief("a" * 100 + "_0_1") == "a" * 18 + "..." + "a" * 14 + "_0_1"
    assert brief("训" * 100) == "训" * 9 + "..." + "训" * 9


@given(st.text())
def test_no_name_steers_a_terminal(name):
    assert all(line.isprintable() for line in table(["JOB"], [[brief(name)], [name]]))


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.4, "0s"), (61, "1m01s"), (3600, "1h00m"), (90000, "1d01h")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_a_user_with_no_name_is_a_number():
    assert (users([0, 3_999_999]), users([])) == ("root,3999999", "-")
