"""A rerun overlooks a date only if it has moved with the clock."""

import re
from datetime import UTC, datetime, timedelta, timezone
from types import SimpleNamespace

import pytest

from handrail.calls import dates
from handrail.calls.dates import Period
from handrail.calls.matching import RerunRules

FORMS = [
    *("%F", "%F (%A)", "%A %F", "%A, %B %d, %Y", "%d %b %Y", "%B %Y", "%m/%d/%Y", "%d.%m.%Y"),
    *("%Y/%m/%d", "%c", "%a %b %-d %T %Y %z", "%FT%T.%f%z", "%F 09:00", "%Y%m%d_%H%M%S", "%s"),
    *("%I:%M %p", "%B %-dth, %Y at %I:%M %p", "date(%Y, %-m, %-d)"),
]
NOON = datetime(2026, 3, 10, 12, tzinfo=UTC)
EVERY_HOUR = [NOON + timedelta(hours=hour, minutes=10) for hour in range(-12, 12)]
HONOLULU, TOKYO, FIJI = (timezone(timedelta(hours=hours)) for hours in (-10, 9, 12))


@pytest.fixture
def is_overlooked(monkeypatch, set_time_zone):
    def compare(old, new, ago, now=NOON, recorded_in=UTC):
        set_time_zone(now.tzinfo)
        monkeypatch.setattr(dates, "time", SimpleNamespace(time=now.timestamp))
        start = ago and (now - ago).astimezone(recorded_in)
        then = start and Period(start, start + timedelta(seconds=5))
        comparison = RerunRules(re.compile("/nowhere"), [], then).comparison
        return not any(comparison.differences(f"It is {old}, so go.", f"It is {new}, so go."))

    return compare


@pytest.mark.parametrize("hours", [0.05, 20, 24 * 45 + 3, 24 * 400])
@pytest.mark.parametrize("days_ahead", [0, -30])
@pytest.mark.parametrize("now", [NOON, datetime(2027, 1, 1, 0, 1, tzinfo=TOKYO)])
def test_a_date_that_has_moved_with_the_clock_may_differ(is_overlooked, hours, days_ahead, now):
    ago, date = timedelta(hours=hours), now + timedelta(days=days_ahead)
    for form in (each for each in FORMS if not (days_ahead and each == "%B %Y")):
        assert is_overlooked(f"{date - ago:{form}}", f"{date:{form}}", ago, now, now.tzinfo)


@pytest.mark.parametrize("form", ["%F", "%F %R"])
@pytest.mark.parametrize(
    ("hours", "then_named", "now_named"),
    [(0.1, HONOLULU, TOKYO), (5, HONOLULU, TOKYO), (5, UTC, UTC), (100, FIJI, FIJI)],
    ids=["each machine's at once", "each machine's", "UTC", "a third, days later"],
)
def test_a_date_may_move_with_the_clock_of_another_time_zone(
    is_overlooked, form, hours, then_named, now_named
):
    ago, month = timedelta(hours=hours), timedelta(days=30)
    for now in EVERY_HOUR:
        old, new = (now - ago + month).astimezone(then_named), (now + month).astimezone(now_named)
        assert is_overlooked(f"{old:{form}}", f"{new:{form}}", ago, now.astimezone(TOKYO), HONOLULU)


@pytest.mark.parametrize("hours", [0.001, 0.5, 2, 8])
def test_a_date_may_be_a_day_later_only_if_midnight_has_passed(is_overlooked, hours):
    ago = timedelta(hours=hours)
    for now in EVERY_HOUR:
        assert is_overlooked("1990-05-04", "1990-05-05", ago, now) == (now.day != (now - ago).day)
        assert not is_overlooked("1990-05-04", "1990-05-03", ago, now)


def test_each_side_may_have_its_own_time_zone_and_files_their_own_times(is_overlooked):
    ago, zone = timedelta(days=9), timedelta(hours=12)
    assert is_overlooked(f"{NOON - ago - zone:%c} -1200", f"{NOON + zone:%c} +1200", ago)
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
def test_any_other_date_is_a_change(is_overlooked, old, new, ago):
    assert not is_overlooked(old, new, ago)


def test_a_time_of_day_is_a_change_too(is_overlooked):
    closing = NOON + timedelta(hours=3)
    old, new = f"{closing:%I:%M %p}", f"{closing + timedelta(hours=4):%I:%M %p}"
    assert not is_overlooked(old, new, timedelta(seconds=9))


def test_if_a_recording_has_no_time_a_date_may_become_todays(is_overlooked):
    assert is_overlooked("2020-01-01", f"{NOON:%F}", None)
