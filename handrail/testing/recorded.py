"""A run as a test: recorded on request, and replayed from then on."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver

from handrail.agents import Turn
from handrail.engine.history import When
from handrail.engine.run import Run
from handrail.engine.team import Team
from handrail.errors import Divergence, InputError, unknown
from handrail.graph import wire
from handrail.graph.replay import replayed_states
from handrail.models import Failed, Goal, Json, Opened, Question, Receipt, Role, Starved
from handrail.models.role import RoleSignature
from handrail.models.values import to_json_value
from handrail.runtime.playback import OF_A_ROLE, Playback
from handrail.state import Roster, StateView
from handrail.state.handoffs import handoff_for
from handrail.state.shared import summarize_shared
from handrail.state.view import Recording
from handrail.views.snapshot import Result

__tracebackhide__ = True  # pytest shows the user's test, and not this


class Recorded:
    """What the `recorded` fixture gives. Set `path` to use another test's recording."""

    def __init__(self, path: Path, *, record: bool = False) -> None:
        self.path = path
        self._records = record
        self._written: set[Path] = set()

    def run(self, team: Team, goal: Goal) -> Result:
        """The replayed result, even just after recording. Raises `Divergence`."""
        try:
            return team.replay(self._file(team, goal), goal=goal)
        except Divergence as error:
            raise _for_pytest(error) from None

    def load(self, team: Team, goal: Goal, step: When | None = None) -> Run:
        """Replayed up to `step`. What has changed since matters only if it comes before that."""
        try:
            return team.load(self._file(team, goal), step, goal=goal)
        except Divergence as error:
            raise _for_pytest(error) from None

    def go_on(self, team: Team, goal: Goal, step: When, *live: Role | str) -> Result:
        """From `step`, with only these roles really called: the team's by id, or in their place.

        Any other gives its recorded return to the same handoff, and raises `Divergence` at a new
        one. A person gives their recorded answer to the same question.
        """
        if not all(isinstance(each, Role | str) for each in live):
            raise InputError("give each live role as an argument of its own: an id, or a Role")
        run, roles = self.load(team, goal, step), team.roster.roles
        for name in (each if isinstance(each, str) else each.id for each in live):
            if name not in roles:
                raise InputError(unknown("role", name, roles))
        stand_in = StandIn(team.recording(self.path), team.roster, run.state.step)
        cast = {
            name: role.model_copy(update={"agent": stand_in, "tools": []})
            for name, role in roles.items()
        }
        given = [roles[each] if isinstance(each, str) else each for each in live]
        fork = run.fork(-1, list((cast | {role.id: role for role in given}).values()))
        result = fork.finish()
        while answers := stand_in.answers_to(result.questions):
            fork.answer(answers)
            result = fork.finish()
        if stand_in.misses:
            raise _for_pytest(stand_in.misses[0])
        return result

    def _file(self, team: Team, goal: Goal) -> Path:
        path = Path(self.path)
        if self._records and path not in self._written:
            # One id for every go keeps the diff small, but a branch needs a name that is free.
            fresh = Team(
                team.roles,
                team.limits,
                team.workspace,
                team.shared,
                team.folder,
                team.roster.orchestration,
            )
            run = fresh.start(goal, run_id=None if team.workspace else "recorded")
            run.finish()
            self._written.add(run.save(path))
        if not path.exists():
            raise AssertionError(
                f"there is no recording at {path}, and no agent was called. "
                "Make it with `pytest --handrail-record`, and commit it"
            )
        return path


def _for_pytest(error: Divergence) -> Divergence:
    error.add_note("If the change is meant, record it again with `pytest --handrail-record`.")
    return error.with_traceback(None)


class StandIn:
    """An agent that knows only what the recorded ones were asked, and what they returned."""

    def __init__(self, recording: Recording, roster: Roster, step: int) -> None:
        self.misses: list[Divergence] = []
        self._roster, self._alike = roster, recording.alike
        self._turns: list[tuple[Json, Receipt]] = []
        self._answers: list[tuple[Question, str]] = []
        roles = recording.opened.roles
        for before, view in _arrivals(recording, roster):
            event = view.event
            roles = event.roles if isinstance(event, Opened) else roles
            if isinstance(event, Receipt) and event.role and view.state["step"] > step:
                shared = event.glimpse.shared if event.glimpse else {}
                asked = _asked(before, roster, event.lease_id, roles[event.role], shared)
                self._turns.append((asked, event))
            given = getattr(event, "answers", {}) if view.state["step"] >= step else {}
            self._answers += [(q, given[q.id]) for q in before.questions() if q.id in given]

    def __call__(self, turn: Turn) -> Any:
        role, shared = self._roster.roles[turn.role.id], summarize_shared({**turn.shared})
        asked = _asked(turn.view, turn.roster, turn.lease.id, role.signature(), shared)
        ours = [
            (recorded, receipt)
            for recorded, receipt in list(self._turns)
            if (receipt.task_id, receipt.role) == (turn.lease.task_id, role.id)
            and not isinstance(receipt.returned, Starved)
        ]
        for recorded, receipt in ours:
            if not self._unlike(recorded, asked):
                self._turns.remove((recorded, receipt))
                for message in receipt.messages:
                    turn.send(message.to, message.payload)
                return receipt.returned
        nearest = min(
            (recorded for recorded, _ in ours),
            key=lambda recorded: len(self._unlike(recorded, asked)),
            default={"handoff.task_id": None},
        )
        field, step = self._unlike(nearest, asked)[0], turn.view.state["step"] + 1
        about = f"\n  {role.id!r} has no recorded return for this; give it as live too"
        self.misses.append(Divergence(step, field, nearest[field], asked.get(field), about))
        return Failed("it is not in the recording", retry=False)

    def answers_to(self, questions: list[Question]) -> dict[str, str]:
        """Each is given once, and an approval only of the same work."""
        answers = {}
        for question in questions:
            for recorded, text in self._answers:
                if self._alike(*(each.model_dump(exclude={"id"}) for each in (recorded, question))):
                    answers[question.id] = text
                    self._answers.remove((recorded, text))
                    break
        return answers

    def _unlike(self, recorded: Json, asked: Json) -> list[str]:
        return [name for name in recorded if not self._alike(recorded[name], asked.get(name))]


def _arrivals(recording: Recording, roster: Roster) -> Iterator[tuple[StateView, StateView]]:
    """The states before and after each, as far as today's gates still take the recorded way."""
    states = replayed_states(Playback(recording), partial(wire, roster), InMemorySaver(), "exit")
    with suppress(Divergence):
        for before, view in pairwise(map(StateView, states)):
            if before.state.get("arrivals") and view.now > before.now:
                yield before, view


def _asked(
    view: StateView, roster: Roster, lease_id: str, role: RoleSignature, shared: Json
) -> Json:
    lease = view.leases[lease_id]
    groups = {
        f"roles.{lease.role}": role.model_dump(include={*OF_A_ROLE}),
        "handoff": to_json_value(handoff_for(view, roster, lease)) | {"budget": None},
        "shared": shared,
    }
    fields = {f"{group}.{name}": value for group in groups for name, value in groups[group].items()}
    inbox = [view.receipt(posted.receipt).messages[posted.place] for posted in lease.inbox]
    return fields | {"inbox": to_json_value(inbox)}
