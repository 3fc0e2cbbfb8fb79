"""From the arms' outcomes to the text that is printed, and to the page."""

from collections.abc import Iterator, Mapping
from math import comb, sqrt
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from benchmarks.evidence.arms import ESCALATION, FEEDBACK, MAX_ATTEMPTS, ONCE, RETRIES, Arm, Outcome
from benchmarks.evidence.bugs import BUGS, TEST_SECONDS

_PAIRS = ((FEEDBACK, ONCE), (RETRIES, ONCE), (FEEDBACK, RETRIES), (ESCALATION, FEEDBACK))
_Z = 1.96  # for 95%


class Pair(NamedTuple):
    """Two arms, with the number of bugs that only the first fixed, and that only the other did."""

    arm: str
    other: str
    gained: int
    lost: int

    @property
    def p(self) -> float:
        """The exact two-sided sign test: how often a fair coin gives so uneven a split."""
        differing = self.gained + self.lost
        tail = sum(comb(differing, count) for count in range(min(self.gained, self.lost) + 1))
        return min(1, 2 * tail / (1 << differing))


def interval(count: int, total: int) -> str:
    """Return Wilson's 95% interval for a share."""
    middle = count + _Z**2 / 2
    margin = _Z * sqrt(count * (total - count) / total + _Z**2 / 4)
    low, high = (max(0, bound / (total + _Z**2)) for bound in (middle - margin, middle + margin))
    return f"{low:.0%} to {high:.0%}"


def pairs(arms: Mapping[str, Arm]) -> Iterator[Pair]:
    fixed = {
        title: {name for name, outcome in arm.outcomes.items() if outcome == Outcome.FIXED}
        for title, arm in arms.items()
    }
    for arm, other in _PAIRS:
        if arm in fixed:
            yield Pair(arm, other, len(fixed[arm] - fixed[other]), len(fixed[other] - fixed[arm]))


def rendered(template: str, arms: Mapping[str, Arm], **given: Any) -> str:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True)
    text = environment.get_template(template).render(
        given,
        arms=arms,
        escalation=arms.get(ESCALATION),
        bugs=[BUGS[name] for name in arms[ONCE].outcomes],
        pairs=pairs(arms),
        interval=interval,
        Outcome=Outcome,
        max_attempts=MAX_ATTEMPTS,
        test_seconds=TEST_SECONDS,
    )
    return text.rstrip() + "\n"
