"""The caps that the executor applies, held against what the recorded jobs took.

All other limits are applied by nodes, so a change to them shows in the ledger.
"""

import math

from handrail.errors import Divergence
from handrail.state import Arrival, Json, Limits, Receipt


def require_same_effect(step: int, arrival: Arrival, recorded: Json, limits: Limits) -> None:
    """Raise if a cap that has changed would have ended this job, or would have let it go on."""
    for name, old in recorded.items():
        new = getattr(limits, name)
        if isinstance(old, dict):  # by role
            old, new = (shares.get(getattr(arrival, "role", "")) for shares in (old, new))
        if new == old:
            continue
        if name.endswith("_seconds"):
            matters = _seconds(arrival, name, old) >= min(old, new)
        else:  # a turn that was ended goes back to the orchestrator, which sees a raised cap
            needed = arrival.needed.get(name, 0) if isinstance(arrival, Receipt) else 0
            matters = new is not None and new < min(needed, old or math.inf)
        if matters:
            about = "\n  by this step, the run has reached the lower of the two"
            raise Divergence(step, f"limits.{name}", old, new, about)


def _seconds(arrival: Arrival, name: str, cap: float) -> float:
    if name == "max_seconds":
        return arrival.seconds
    if not isinstance(arrival, Receipt):
        return 0
    if name == "turn_seconds":
        return arrival.seconds - arrival.began
    return cap if arrival.check and arrival.check.exit_code is None else 0
