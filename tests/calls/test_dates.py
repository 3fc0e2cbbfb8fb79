"""A rerun overlooks a date only if it has moved with the clock."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from handrail.calls.dates import Period
from handrail.calls.matching import RerunRules

FORMS = [
    *("%F", "%F (%A)", "%A %F", "%A, %B %d, %Y", "%d %b %Y", "%B %Y", "%m/%d/%Y", "%d.%m.%Y"),
    *("%Y/%m/%d", "%c", "%a %b %-d %T %Y %z", "%FT%T.%f%z", "%F 09:00", "%Y%m%d_%H%M%S", "%s"),
    *("%I:%M %p", "%B %-dth, %Y at %I:%M %p", "date(%Y, %-m, %-d)"),
]


def is_overlooked(old, new, ago):
    then = ago and Period(datetime.now(UTC) - ago, datetime.now(UTC) - ago + timedelta(seconds=5))
    comparison = RerunRules(re.compile("/nowhere"), [], then).comparison
    return not any(comparison.differences(f"It is {old}, so go.", f"It is {new}, so go."))


@pytest.mark.parametrize("hours", [0.05, 20, 24 * 45 + 3, 24 * 400])
@pytest.mark.parametrize("days_ahead", [0, -30])
def test_a_date_that_has_moved_with_the_clock_may_differ(hours, days_ahead):
    ago, now = timedelta(hours=hours), datetime.now().astimezone() + timedelta(days=days_ahead)
    forms = [form for form in FORMS if not (days_ahead and form == "%B %Y")]
    assert [f for f in forms if not is_overlooked(f"{now - ago:{f}}", f"{now:{f}}", ago)] == []


def test_each_side_may_have_its_own_time_zone_and_files_their_own_times():
    now, ago, zone = datetime.now(UTC), timedelta(days=9), timedelta(hours=12)
    assert is_overlooked(f"{now - ago - zone:%c} -1200", f"{now + zone:%c} +1200", ago)
    assert is_overlooked("Oct  3 10:15 a.py", "Dec 31 03:50 a.py", ago)


@pytest.mark.parametrize("ago", [timedelta(seconds=9), timedelta(days=200), None])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2026-01-01", "2019-06-30"),
        ("2024-01-01", "2024-01-02"),
        ("2024-01-01 09:00", "2024-01-01 17:00"),
        ("June 2020", "August 2020"),
        ("2024-13-01", "2024-14-01"),
        ("call 1650555010", "call 1650555999"),
        ("Marketing 2020", "Decision 2020"),
    ],
)
def test_any_other_date_is_a_change(old, new, ago):
    assert not is_overlooked(old, new, ago)


def test_a_time_of_day_is_a_change_too():
    closing = datetime.now() + timedelta(hours=3)
    old, new = f"{closing:%I:%M %p}", f"{closing + timedelta(hours=4):%I:%M %p}"
    assert not is_overlooked(old, new, timedelta(seconds=9))


def test_if_a_recording_has_no_time_a_date_may_become_todays():
    assert is_overlooked("2020-01-01", f"{datetime.now():%F}", None)
