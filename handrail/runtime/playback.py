"""The executor of a replay. It hands out the recorded events for as long as nothing differs.

All other limits are applied by nodes, so a change to them shows in the ledger.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable
from itertools import zip_longest

from handrail.errors import Divergence, InputError
from handrail.models import (
    GOAL,
    Answered,
    Checking,
    Entry,
    Finished,
    Goal,
    Halt,
    Json,
    Limits,
    Opened,
    Receipt,
    RunEvent,
    RunReason,
    Task,
    is_turn,
    read_event,
)
from handrail.models.events import has_user_input
from handrail.models.role import RoleSignature
from handrail.state import Roster, StateView
from handrail.state.shared import summarize_shared
from handrail.state.view import Recording, amendments_in

# The fields that a turn is told or judged by. A change to any other shows in the ledger.
_OF_A_TASK = ("brief", "rubric", "check", "writes", "shares", "after")
_OF_THE_GOAL = ("objective", "constraints")
_OF_THE_WHOLE = ("rubric", "check", "writes")
OF_A_ROLE = [name for name in RoleSignature.model_fields if name != "lane"]

_NO_ENTRY = "nothing more"
ENDS_HERE = "the recording ends here"


class ReachedLastStep(Exception):
    """Raised when a playback comes to the end of its `last_step`."""


class Playback:
    """Replays a recording, and raises `Divergence` at the first difference.

    With no `roster`, only the decisions are compared. A `goal` takes the place of the recorded one,
    or of the latest amendment's.
    """

    def __init__(
        self,
        recording: Recording,
        roster: Roster | None = None,
        goal: Goal | None = None,
        last_step: int | None = None,
    ) -> None:
        self.recording, self._roster, self._last_step = recording, roster, last_step
        self._amendments = amendments_in(recording.arrivals)
        """The amendments that are still to come."""
        first = Goal.model_validate(recording.goal)
        self._recorded_goal = self.given_goal = self.goal = first
        if goal is not None and Goal.model_validate(goal).to_json() != first.to_json():
            self.given_goal = Goal.model_validate(goal)
            if self._amendments:
                self._recorded_goal = Goal.model_validate(self._amendments[-1].goal)
            else:
                self.goal = self.given_goal
        elif goal is not None:
            self.given_goal = self.goal = Goal.model_validate(goal)  # it has the checks' functions
        both = (self._recorded_goal, self.given_goal)
        self._tasks = [{task.id: task for task in each.tasks} for each in both]
        self._roles = {r.id: r.signature() for r in roster.roles.values()} if roster else {}
        self._opened = recording.opened
        origin = recording.opened.origin
        self._handed_out, self._compared = (origin.arrivals, origin.entries) if origin else (0, 0)
        self._shared_read_at = {
            each["glimpse"]["at"] for each in recording.arrivals if "glimpse" in each
        }
        self._shared_values: dict[int, Json] = defaultdict(dict)

    @property
    def is_exhausted(self) -> bool:
        return self._handed_out == len(self.recording.arrivals)

    @property
    def handed_out(self) -> list[Json]:
        return self.recording.arrivals[: self._handed_out]

    @property
    def _is_at_a_new_step(self) -> bool:
        coming, place = self.recording.arrivals[self._handed_out], self._handed_out
        is_earlier = (self._last_step or 0) < self.recording.steps
        return is_turn(coming) or bool(place and is_earlier and has_user_input(coming))

    def start(self) -> Json | None:
        """Give the first state, if the run is a fork. Its goal cannot be changed."""
        if (origin := self.recording.opened.origin) is None:
            return None
        recorded, given = self._tasks
        self._require_same(origin.step, "tasks", list(recorded), list(given))
        for name in recorded:
            both = recorded[name], given[name]
            self._require_alike(origin.step, f"tasks.{name}", Task.model_fields, *both)
        self._compare_goal(origin.step, [name for name in Goal.model_fields if name != "tasks"])
        limits = (
            self._roster
            and self._roster.limits.model_dump() | self._former_limits() | origin.limits
        )
        return origin.start | {
            "limits": limits or origin.start["limits"],
            "arrivals": self.recording.arrivals[: origin.arrivals],
            "ledger": self.recording.ledger[: origin.entries],
        }

    def collect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        self.compare(view)
        if self._roster and view.now in self._shared_read_at:
            self._shared_values[view.now] = summarize_shared(
                self._roster.shared.read(view.state["shared"])
            )
        if view.state["step"] == self._last_step and (self.is_exhausted or self._is_at_a_new_step):
            raise ReachedLastStep
        if self.is_exhausted and view.state["phase"] == "opening":
            raise InputError("this fork has taken no step of its own, so there is none to replay")
        if self.is_exhausted:
            if self.recording.concluded is not None:
                self._compare_goal(view.state["step"], _OF_THE_WHOLE)
            return Halt(reason=RunReason.CANCELLED, detail=ENDS_HERE, seconds=view.spend.seconds)
        event, step = read_event(self.recording.arrivals[self._handed_out]), view.state["step"]
        self._handed_out += 1
        if isinstance(event, Answered | Opened):
            event = self._with_given_terms(event)
        if isinstance(event, Opened):
            self._opened = event
        elif view.state["phase"] == "opening":
            raise Divergence(step, "status", "running", "stopped")
        if isinstance(event, Finished | Checking) and event.lease_id not in view.leases:
            raise Divergence(step, "lease", event.lease_id, list(view.leases))
        if isinstance(event, Receipt):
            step += is_turn(self.recording.arrivals[self._handed_out - 1])
            self._compare_turn(step, event)
        if not isinstance(event, Opened):
            _require_same_effect(step, event, self._opened.caps, view.limits)
        return event

    async def acollect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        return self.collect(view, wind_up=wind_up)

    def answer(self, view: StateView, answers: dict[str, str]) -> None:
        """The recorded events have the answers already."""

    def close(self, view: StateView) -> None:
        """Nothing is running."""

    def compare(self, view: StateView, *, is_last: bool = False) -> None:
        """Raise at the first entry that differs. Until the end, either ledger may be the longer."""
        ours, theirs = view.state["ledger"], self.recording.ledger
        concluded = self.recording.concluded if is_last else None
        unseen = slice(self._compared, min(len(ours), len(theirs)) if concluded is None else None)
        for recorded, replayed in zip_longest(theirs[unseen], ours[unseen]):
            if recorded != replayed:
                self._compare_entries(
                    *(Entry.model_validate(each) if each else None for each in (recorded, replayed))
                )
            self._compared += 1
        self._compare_shared(view.state["step"], concluded or {}, view.state.get("concluded", {}))

    def _with_given_terms(self, event: Answered | Opened) -> Answered | Opened:
        """Fit an event to the team and the goal of the replay, which are those after amendments."""
        if isinstance(event, Opened) and self._handed_out == 1:
            event = event.model_copy(update={"limits": self._former_limits() | event.limits})
        if not event.amendment or event.amendment.refusal:
            return event
        del self._amendments[0]
        if not self._amendments and self.given_goal is not self.goal:
            amendment = event.amendment.model_copy(update={"goal": self.given_goal.to_json()})
            return event.model_copy(update={"amendment": amendment})
        return event

    def _former_limits(self) -> Json:
        """Return what the spec or the workflow had for the limits that were edited later."""
        edited = {name for each in self.recording.arrivals for name in each.get("edited_caps", ())}
        first = {name: cap for name, cap in self.recording.opened.caps.items() if name in edited}
        return dict(ChainMap(first, *(each.former_limits for each in self._amendments)))

    def _compare_turn(self, step: int, receipt: Receipt) -> None:
        """Check that the agent would be asked the same, or its recorded return proves nothing."""
        task_id = receipt.task_id
        self._compare_goal(step, _OF_THE_GOAL + (_OF_THE_WHOLE if task_id == GOAL else ()))
        both = (tasks.get(task_id) for tasks in self._tasks)
        self._require_alike(step, f"tasks.{task_id}", _OF_A_TASK, *both)
        roles = self._opened.roles.get(receipt.role), self._roles.get(receipt.role)
        if not any(f"roles.{receipt.role}" in each.settings for each in self._amendments):
            self._require_alike(step, f"roles.{receipt.role}", OF_A_ROLE, *roles)
        if self._roster and (glimpse := receipt.glimpse):
            self._compare_shared(step, glimpse.shared, self._shared_values[glimpse.at])

    def _compare_goal(self, step: int, fields: Iterable[str]) -> None:
        self._require_alike(step, "goal", fields, self._recorded_goal, self.given_goal)

    def _compare_shared(self, step: int, recorded: Json, replayed: Json) -> None:
        for name, value in recorded.items():
            self._require_same(step, f"shared.{name}", value, replayed.get(name))

    def _require_alike(self, step: int, name: str, fields: Iterable[str], *both: object) -> None:
        for field in fields if None not in both else ():
            self._require_same(step, f"{name}.{field}", *(getattr(each, field) for each in both))

    def _require_same(self, step: int, field: str, recorded: object, replayed: object) -> None:
        if not self.recording.alike(recorded, replayed):
            raise Divergence(step, field, recorded, replayed)

    def _compare_entries(self, recorded: Entry | None, replayed: Entry | None) -> None:
        alike = self.recording.alike
        if field := recorded.difference(replayed, alike) if recorded and replayed else "kind":
            step = min(entry.step for entry in (recorded, replayed) if entry)
            values = (entry and entry.to_json().get(field) for entry in (recorded, replayed))
            about = f"\n  recorded: {recorded or _NO_ENTRY}\n  replayed: {replayed or _NO_ENTRY}"
            raise Divergence(step, f"ledger.{field}", next(values), next(values), about)


def _require_same_effect(step: int, event: RunEvent, recorded: Json, limits: Limits) -> None:
    """Raise if one of the executor's caps has changed so that this job would end differently."""
    for name, old in recorded.items():
        new = getattr(limits, name)
        if isinstance(old, dict):  # by role
            old, new = (shares.get(getattr(event, "role", "")) for shares in (old, new))
        if new == old:
            continue
        if name.endswith("_seconds"):
            matters = _seconds(event, name, old) >= min(old, new)
        else:  # a turn that was ended goes back to the orchestrator, which sees a raised cap
            needed = event.needed.get(name, 0) if isinstance(event, Receipt) else 0
            matters = new is not None and new < min(needed, old or math.inf)
        if matters:
            about = "\n  by this step, the run has reached the lower of the two"
            raise Divergence(step, f"limits.{name}", old, new, about)


def _seconds(event: RunEvent, name: str, cap: float) -> float:
    if name == "max_seconds":
        return event.seconds
    if not isinstance(event, Receipt):
        return 0
    if name == "turn_seconds":
        return event.seconds - event.began
    return cap if event.check and event.check.exit_code is None else 0
