"""Find the dates in a text, and decide whether a date has only moved with the clock."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"\b(?P<month>Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = r"\b(?:Mon|Tues?|Wed|Wednes|Thu|Thurs|Fri|Sat|Satur|Sun)(?:day)?\b"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<year>\d{4})(?!\d)"
_HOUR = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::\d\d(?:[.,]\d+)?)?"
_HALF, _ZONE = r" ?(?P<half>[AP])M\b", r"(?: ?(?:Z\b|[+-]\d\d:?\d\d))?"
_TIME = rf"(?:(?:T|,? | at ){_HOUR}(?:{_HALF})?{_ZONE})?"
_FORMS = [
    rf"(?:{_WEEKDAY},? )?(?<!\d){form}(?:,? {_WEEKDAY}| \({_WEEKDAY}\))?"
    for form in (
        rf"{_YEAR}[-/](?P<month>\d\d)[-/](?P<day>\d\d)(?!\d){_TIME}",
        rf"{_DAY}[/.](?P<month>\d\d?)[/.]{_YEAR}{_TIME}",
        rf"(?P<month>\d\d?)[/.]{_DAY}[/.]{_YEAR}{_TIME}",
        rf"{_DAY} {_MONTH},? {_YEAR}{_TIME}",
        rf"{_MONTH} +{_DAY},? {_YEAR}{_TIME}",
        rf"{_MONTH} +{_DAY} {_HOUR}(?: \w+)? {_YEAR}{_ZONE}",  # as `date` and `git log` print it
        rf"{_MONTH} {_YEAR}",
        rf"{_HOUR}{_HALF}",
        r"(?P<year>20\d\d)(?P<month>\d\d)(?P<day>\d\d)[_T-](?P<hour>\d\d)(?P<minute>\d\d)\d\d(?!\d)",
        rf"date(?:time)?\({_YEAR}, (?P<month>\d\d?), {_DAY}"
        r"(?:, (?P<hour>\d\d?), (?P<minute>\d\d?)(?:, \d+){0,2})?",
        r"\b(?P<since_1970>1[6-9]\d{8})(?:\d{3}|\.\d+)?\b",
    )
]
DATE = re.sub(r"\?P<\w+>", "?:", f"(?:{'|'.join(_FORMS)})")
"""Matches a date in any usual form, with its weekday and time if it has them. It has no groups."""

_ANY_ZONE = timedelta(hours=14)
_RECENT = timedelta(days=4)
_MINUTES_A_DAY = 24 * 60


@dataclass(frozen=True)
class Period:
    """When a recorded run was running, in its machine's time zone."""

    start: datetime
    end: datetime


def has_moved_with_the_clock(old: str, new: str, then: Period | None) -> bool:
    """Return whether two matches of `DATE` may be the same code's, `then` and now.

    They may if the date has moved by the time that has passed, or if each is near its own time.
    """
    now = datetime.fromtimestamp(time.time(), UTC).astimezone()
    for form in _FORMS:
        if (before := re.fullmatch(form, old)) and (after := re.fullmatch(form, new)):
            with suppress(ValueError):  # it is no date when it is read in this form
                if _has_moved(before.groupdict(), after.groupdict(), then, now):
                    return True
    return False


def _has_moved(
    before: dict[str, str], after: dict[str, str], then: Period | None, now: datetime
) -> bool:
    old, new = _read(before), _read(after)
    if "year" not in before and "hour" in before:
        return _has_time_of_day_moved(old, new, then, now)
    unit = _minutes if old.time() != new.time() else datetime.toordinal
    unit = _months if "year" in before and "day" not in before else unit
    if _is_near(new, Period(now, now), unit) and (not then or _is_near(old, then, unit)):
        return True
    if not then:
        return False
    # Code may name a third time zone. Soon after a recording, room for that would hide a date
    # that is off by one day.
    margin = timedelta(minutes=1) if now - then.end < _RECENT else _ANY_ZONE
    return any(
        unit(clock(now - margin)) - unit(clock(then.end + margin))
        <= unit(new) - unit(old)
        <= unit(clock(now + margin)) - unit(clock(then.start - margin))
        for clock in (_in_utc, _in_local_time)
    )


def _has_time_of_day_moved(
    old: datetime, new: datetime, then: Period | None, now: datetime
) -> bool:
    lateness = _minutes(_in_local_time(now)) - _minutes(new)
    if lateness % _MINUTES_A_DAY <= 2:
        return True
    if not then:
        return False
    beyond_least = _minutes(new) - _minutes(old) - (_minutes(now) - _minutes(then.end)) + 2
    return beyond_least % _MINUTES_A_DAY <= _minutes(then.end) - _minutes(then.start) + 4


def _is_near(date: datetime, period: Period, unit: Callable[[datetime], int]) -> bool:
    start, end = _in_utc(period.start), _in_utc(period.end)
    return unit(start - _ANY_ZONE) <= unit(date) <= unit(end + _ANY_ZONE)


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC)


def _in_local_time(moment: datetime) -> datetime:
    """Return what the machine's clock showed, in the form that `_read` gives."""
    return moment.replace(tzinfo=UTC)


def _read(parts: dict[str, str]) -> datetime:
    """Return the date that a form has matched, as if its time zone were UTC."""
    if seconds := parts.get("since_1970"):
        return datetime.fromtimestamp(int(seconds), UTC)
    name, hour = parts.get("month", "1"), int(parts.get("hour") or 0)
    month = int(name) if name.isdigit() else _MONTHS.index(name[:3].lower()) + 1
    if half := parts.get("half"):
        hour = hour % 12 + 12 * (half == "P")
    year, day = int(parts.get("year", 2000)), int(parts.get("day", 1))
    return datetime(year, month, day, hour, int(parts.get("minute") or 0), tzinfo=UTC)


def _minutes(date: datetime) -> int:
    return int(date.timestamp() // 60)


def _months(date: datetime) -> int:
    return 12 * date.year + date.month
