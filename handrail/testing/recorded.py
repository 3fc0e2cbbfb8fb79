"""A run as a test: recorded on request, and replayed from then on."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver

from handrail.agents import Turn
from handrail.errors import Divergence, InputError, unknown
from handrail.graph import Run, Team, wire
from handrail.graph.playback import Playback
from handrail.graph.replay import replayed_states
from handrail.state import (
    Failed,
    Goal,
    Json,
    Receipt,
    Recording,
    Result,
    Role,
    Roster,
    Starved,
    StateView,
    handoff_for,
)
from handrail.state.arrivals import is_turn
from handrail.state.plain import plain
from handrail.state.shared import in_brief
from handrail.store.paths import fits
from handrail.store.recording_file import read_recording


class Recorded:
    """What the `recorded` fixture gives. Set `path` to use another test's recording."""

    def __init__(self, path: Path, *, record: bool = False) -> None:
        self.path = path
        self._records = record
        self._written: set[Path] = set()

    def run(self, team: Team, goal: Goal) -> Result:
        """The replayed result, even just after recording. Raises `Divergence`."""
        return team.replay(self._file(team, goal), goal=goal)

    def load(self, team: Team, goal: Goal, step: int | None = None) -> Run:
        """Replayed up to `step`. What has changed since matters only if it comes before that."""
        return team.load(self._file(team, goal), step, goal=goal)

    def go_on(self, team: Team, goal: Goal, step: int, *live: Role | str) -> Result:
        """From `step`, with only these roles really called: the team's by id, or in their place.

        Any other gives its recorded return to the same handoff. A new one raises `Divergence`.
        """
        run, roles = self.load(team, goal, step), team.roster.roles
        for name in (each if isinstance(each, str) else each.id for each in live):
            if name not in roles:
                raise InputError(unknown("role", name, roles))
        stand_in = _StandIn(read_recording(Path(self.path)), team.roster, step)
        cast = {
            name: role.model_copy(update={"agent": stand_in, "tools": []})
            for name, role in roles.items()
        }
        given = [roles[each] if isinstance(each, str) else each for each in live]
        result = run.fork(step, list((cast | {role.id: role for role in given}).values())).finish()
        if stand_in.misses:
            raise stand_in.misses[0]
        return result

    def _file(self, team: Team, goal: Goal) -> Path:
        path = Path(self.path)
        if self._records and path not in self._written:
            # One id for every go keeps the diff small, but a branch needs a name that is free.
            fresh = Team(team.roles, team.limits, team.workspace, team.shared, team.folder)
            run = fresh.start(goal, run_id=None if team.workspace else "recorded")
            run.finish()
            self._written.add(run.save(path))
        if not path.exists():
            raise AssertionError(
                f"there is no recording at {path}, and no agent was called. "
                "Make it with `pytest --handrail-record`, and commit it"
            )
        return path


class _StandIn:
    """An agent that knows only what the recorded ones were asked, and what they returned."""

    def __init__(self, recording: Recording, roster: Roster, step: int) -> None:
        self.misses: list[Divergence] = []
        self._turns = [turn for number, turn in _turns(recording, roster) if number > step]

    def __call__(self, turn: Turn) -> Any:
        asked = _question(turn.view, turn.roster, turn.lease.id)
        asked |= {f"shared.{name}": value for name, value in in_brief({**turn.shared}).items()}
        ours = [
            (question, receipt)
            for question, receipt in list(self._turns)
            if (receipt.task_id, receipt.role) == (turn.lease.task_id, turn.role.id)
            and not isinstance(receipt.returned, Starved)
        ]
        for question, receipt in ours:
            if not _unlike(asked, question):
                self._turns.remove((question, receipt))
                for message in receipt.messages:
                    turn.send(message.to, message.payload)
                return receipt.returned
        nearest = min(
            (question for question, _ in ours),
            key=lambda each: len(_unlike(asked, each)),
            default=None,
        )
        field = next(iter(_unlike(asked, nearest))) if nearest else "handoff.task_id"
        about = f"\n  {turn.role.id!r} has no recorded return for this; give it as live too"
        step = turn.view.state["step"] + 1
        recorded = nearest[field] if nearest else None
        self.misses.append(Divergence(step, field, recorded, asked.get(field), about))
        return Failed("it is not in the recording", retry=False)


def _turns(recording: Recording, roster: Roster) -> Iterator[tuple[int, tuple[Json, Receipt]]]:
    """As far as today's gates still take the recorded way."""
    states = replayed_states(Playback(recording), partial(wire, roster), InMemorySaver(), "exit")
    step, before = 0, StateView({})
    with suppress(Divergence):
        for view in map(StateView, states):
            if view.state["step"] > step and before.state and is_turn(view.state["arrivals"][-1]):
                receipt = view.receipt()
                question = _question(before, roster, receipt.lease_id)
                for name, value in receipt.glimpse.shared.items() if receipt.glimpse else ():
                    question[f"shared.{name}"] = value
                yield view.state["step"], (question, receipt)
            step, before = view.state["step"], view


def _question(view: StateView, roster: Roster, lease_id: str) -> Json:
    lease = view.leases[lease_id]
    handoff = plain(handoff_for(view, roster, lease))
    inbox = [view.receipt(posted.receipt).messages[posted.place] for posted in lease.inbox]
    fields = {f"handoff.{name}": value for name, value in handoff.items() if name != "budget"}
    return fields | {"inbox": plain(inbox)}


def _unlike(asked: Json, recorded: Json) -> list[str]:
    return [name for name, value in recorded.items() if not fits(value, asked.get(name))]
