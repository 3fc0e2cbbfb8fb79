"""All that a replay needs of a run."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from handrail.state.arrivals import Opened, is_turn
from handrail.state.record import Json
from handrail.state.view import StateView


@dataclass(frozen=True)
class Recording:
    goal: Json
    arrivals: list[Json]
    """What went in."""
    ledger: list[Json]
    """What was decided."""
    concluded: Json | None
    """The shared keys in brief. None if the run was still under way."""
    alike: Callable[[Any, Any], bool] = operator.eq
    """Whether a value of today's is the same as a recorded one."""

    @classmethod
    def of(cls, view: StateView, *, is_at_rest: bool) -> Self:
        state = view.state
        concluded = state.get("concluded", {}) if is_at_rest else None
        return cls(view.whole_goal().to_json(), state["arrivals"], state["ledger"], concluded)

    @property
    def opened(self) -> Opened:
        return Opened.model_validate(self.arrivals[0])

    @property
    def steps(self) -> int:
        return sum(map(is_turn, self.arrivals))
