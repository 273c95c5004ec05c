from datetime import UTC, datetime

import pytest

from snugfit.data.schema.dates import clock_for


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2024/01/02", (2024, 1, 2)),
        ("1.2.2024", (2024, 2, 1)),
        ("13/01/70", (1970, 1, 13)),
        ("Feb 2024", (2024, 2, 1)),
        ("5-Jan-24", (2024, 1, 5)),
        ("March 5, 2024 3:04 PM", (2024, 3, 5, 15, 4)),
        ("Wed, 10 Oct 2018 20:19:24 +0200", (2018, 10, 10, 18, 19, 24)),
    ],
)
def test_a_date_is_its_moment(text, moment):
    assert clock_for("day", [text], "a.csv")(text) == datetime(*moment, tzinfo=UTC).timestamp()


@pytest.mark.parametrize("text", ["May", "Mon", "10:30", "45-3", "7-1001", "T-1001", "May 5", "5 May 2024 10:00 IST"])
def test_ids_and_parts_of_dates_are_groups(text):
    assert clock_for("day", [text], "a.csv") is None


def test_the_day_comes_first_in_every_row_or_in_none():
    clock = clock_for("day", ["13/01/2024"], "a.csv")
    assert clock("01/13/2024") is None
    assert clock("2024/01/02") == clock("02/01/2024")
