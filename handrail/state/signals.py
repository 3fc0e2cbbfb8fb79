"""A role's hints are the signals that it may raise. Its handoff is ready once it raises one."""

from collections.abc import Sequence

from handrail.state.record import spelling
from handrail.state.returns import Done, Verdict, Work


def raised(hints: Sequence[str], returned: Work | Verdict) -> list[str]:
    """In the hints' own words. A plain `Done`, or a plain approval, raises the first."""
    if not returned.signals and isinstance(returned, Done | Verdict):
        return list(hints[:1])
    signals = {*map(spelling, returned.signals)}
    return [hint for hint in hints if spelling(hint) in signals]


def not_its_own(hints: Sequence[str], returned: Work | Verdict) -> list[str]:
    own = {*map(spelling, hints)}
    return [signal for signal in returned.signals if hints and spelling(signal) not in own]


def why_not_ready(hints: Sequence[str], returned: Work | Verdict) -> str | None:
    if not hints or raised(hints, returned):
        return None
    return f"not ready: its return must carry one of the signals {', '.join(hints)}"
