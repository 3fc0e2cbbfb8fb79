"""Record a run of a team or a workflow on request, and replay it as a test from then on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from handrail.agents.turn import Turn, inbox_of
from handrail.engine.edits import checked_shared
from handrail.engine.history import StepRef
from handrail.engine.run import Run
from handrail.engine.runner import without_runs
from handrail.engine.team import Team
from handrail.engine.workflow import Workflow
from handrail.errors import Divergence, InputError, unknown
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

__tracebackhide__ = True  # makes pytest leave this module out of tracebacks

Shared = Mapping[str, Any] | None
"""The first values of the shared keys, as for `Team.run`."""


class Recorded:
    """A test's recording of a run. The pytest fixture `recorded` gives one.

    Its methods take a team and a goal. Except for `go_on`, they also take a `Workflow` and its
    graph's input.

    Args:
        path: The recording's file. Set the attribute `path` to use another test's recording.
        record: Whether to run the real agents first, and write the file.

    Example:
        >>> from pathlib import Path
        >>> from handrail import Goal, Role, Task, Team
        >>> from handrail.testing import Recorded
        >>> team = Team([Role(id="writer", agent=lambda turn: "Owls hunt.")])
        >>> goal = Goal(id="birds", tasks=[Task(id="owls")])
        >>> Recorded(Path("owls.jsonl"), record=True).run(team, goal).tasks["owls"].output
        'Owls hunt.'
    """

    def __init__(self, path: Path, *, record: bool = False) -> None:
        self.path = path
        self._should_record = record
        self._written: set[Path] = set()

    def run(self, team: Team | Workflow, goal: Any, *, shared: Shared = None) -> Result:
        """Replay the whole recording, even if it was just made. Raise `Divergence` at a change."""
        try:
            return team.replay(self._recording_path(team, goal, shared), **_named(team, goal))
        except Divergence as error:
            raise self._with_advice(error) from None

    def rerun(
        self, team: Team | Workflow, goal: Any, *, ignore: Sequence[str] = (), shared: Shared = None
    ) -> Result:
        """Do the same as `run`, and run your agents' own code too, as `Team.rerun` does."""
        try:
            path = self._recording_path(team, goal, shared)
            return team.rerun(path, **_named(team, goal), ignore=ignore)
        except Divergence as error:
            raise self._with_advice(error) from None

    def load(
        self,
        team: Team | Workflow,
        goal: Any,
        step: StepRef | None = None,
        *,
        shared: Shared = None,
    ) -> Run:
        """Replay up to `step`, and return the run. Only an earlier change raises `Divergence`."""
        try:
            return team.load(self._recording_path(team, goal, shared), step, **_named(team, goal))
        except Divergence as error:
            raise self._with_advice(error) from None

    def go_on(
        self, team: Team, goal: Goal, step: StepRef, *live: Role | str, shared: Shared = None
    ) -> Result:
        """Replay up to `step`, and then finish the run, really calling only the `live` roles.

        Each is the id of one of the team's roles, or a `Role` that replaces one. Other roles give
        their recorded returns, and questions get their recorded answers.

        Raises:
            Divergence: A role that is not live got a handoff that is not in the recording.
        """
        if isinstance(team, Workflow):
            raise InputError("a workflow has no roles; use `load(flow, input, step).finish()`")
        if not all(isinstance(each, Role | str) for each in live):
            raise InputError("give each live role as an argument of its own: an id, or a Role")
        run, roles = self.load(team, goal, step, shared=shared), team.roster.roles
        for name in (each if isinstance(each, str) else each.id for each in live):
            if name not in roles:
                raise InputError(unknown("role", name, roles))
        replayer = _ReplayAgent(team.recording(self.path), team, run.state.step)
        replayed = {
            name: role.model_copy(update={"agent": replayer, "tools": []})
            for name, role in roles.items()
        }
        live_roles = [roles[each] if isinstance(each, str) else each for each in live]
        fork = run.fork(-1, list((replayed | {role.id: role for role in live_roles}).values()))
        result = fork.finish()
        while answers := replayer.answers_to(result.questions):
            fork.answer(answers)
            result = fork.finish()
        if replayer.divergences:
            raise self._with_advice(replayer.divergences[0])
        return result

    def _with_advice(self, error: Divergence) -> Divergence:
        if error.failure:  # it has its own advice, and a new recording would not help
            return error.with_traceback(None)
        error.add_note(
            "The recording is new, so something in your code differs on each run. Mark a function "
            "whose result changes as `@handrail.durable`, or give `rerun` an `ignore`."
            if Path(self.path) in self._written
            else "If the change is intended, record it again with `pytest --handrail-record`."
        )
        return error.with_traceback(None)

    def _recording_path(self, team: Team | Workflow, goal: Any, shared: Shared) -> Path:
        path = Path(self.path)
        if self._should_record and path not in self._written:
            run = _new_run(team, goal, shared)
            run.finish()
            self._written.add(run.save(path))
        if not path.exists():
            raise AssertionError(
                f"there is no recording at {path}, and no agent was called. "
                "Make it with `pytest --handrail-record`, and commit it"
            )
        if isinstance(team, Team) and (team.shared or shared):
            recording, given = team.recording(path), checked_shared(team.roster, shared or {}, {})
            if not recording.alike(recording.opened.shared, given):
                raise Divergence(0, "shared", recording.opened.shared, given)
        return path


def _new_run(team: Team | Workflow, goal: Any, shared: Shared) -> Run:
    """Start a run with a fixed id, which keeps diffs small. A branch needs an unused name."""
    if isinstance(team, Workflow):
        return without_runs(team).start(goal, run_id="recorded")
    run_id = None if team.workspace else "recorded"
    return without_runs(team).start(goal, run_id=run_id, shared=shared)


def _named(team: Team | Workflow, goal: Any) -> Json:
    return {"input" if isinstance(team, Workflow) else "goal": goal}


class _ReplayAgent:
    """An agent that gives the recorded return for a turn with the same inputs."""

    def __init__(self, recording: Recording, team: Team, step: int) -> None:
        roster = team.roster
        self.divergences: list[Divergence] = []
        self._roster, self._alike = roster, recording.alike
        self._turns: list[tuple[Json, Receipt]] = []
        self._answers: list[tuple[Question, str]] = []
        roles = recording.opened.roles
        for before, view in _state_changes(recording, team):
            event = view.event
            roles = event.roles if isinstance(event, Opened) else roles
            if isinstance(event, Receipt) and event.role and view.state["step"] > step:
                shared = event.glimpse.shared if event.glimpse else {}
                inputs = _turn_inputs(before, roster, event.lease_id, roles[event.role], shared)
                self._turns.append((inputs, event))
            given = getattr(event, "answers", {}) if view.state["step"] >= step else {}
            self._answers += [(q, given[q.id]) for q in before.questions() if q.id in given]

    def __call__(self, turn: Turn) -> Any:
        role, shared = self._roster.roles[turn.role.id], summarize_shared({**turn.shared})
        inputs = _turn_inputs(turn.view, turn.roster, turn.lease.id, role.signature(), shared)
        candidates = [
            (recorded, receipt)
            for recorded, receipt in list(self._turns)
            if (receipt.task_id, receipt.role) == (turn.lease.task_id, role.id)
            and not isinstance(receipt.returned, Starved)
        ]
        for recorded, receipt in candidates:
            if not self._differences(recorded, inputs):
                self._turns.remove((recorded, receipt))
                for message in receipt.messages:
                    turn.send(message.to, message.payload)
                return receipt.returned
        nearest = min(
            (recorded for recorded, _ in candidates),
            key=lambda recorded: len(self._differences(recorded, inputs)),
            default={"handoff.task_id": None},
        )
        field, step = self._differences(nearest, inputs)[0], turn.view.state["step"] + 1
        advice = f"\n  {role.id!r} has no recorded return for this; give it as live too"
        self.divergences.append(Divergence(step, field, nearest[field], inputs.get(field), advice))
        return Failed("this turn is not in the recording", retry=False)

    def answers_to(self, questions: list[Question]) -> dict[str, str]:
        """Return the recorded answers, each only once. An approval must be of the same work."""
        answers = {}
        for question in questions:
            for recorded, text in self._answers:
                if self._alike(*(each.model_dump(exclude={"id"}) for each in (recorded, question))):
                    answers[question.id] = text
                    self._answers.remove((recorded, text))
                    break
        return answers

    def _differences(self, recorded: Json, inputs: Json) -> list[str]:
        return [name for name in recorded if not self._alike(recorded[name], inputs.get(name))]


def _state_changes(recording: Recording, team: Team) -> Iterator[tuple[StateView, StateView]]:
    """Yield the states before and after each event, until the replay ends or diverges."""
    states = replayed_states(Playback(recording), partial(team.wire, team.roster))
    with suppress(Divergence):
        for before, view in pairwise(map(StateView, states)):
            if before.state.get("arrivals") and view.now > before.now:
                yield before, view


def _turn_inputs(
    view: StateView, roster: Roster, lease_id: str, role: RoleSignature, shared: Json
) -> Json:
    """Return all that a turn was given, under the field names that a `Divergence` shows."""
    lease = view.leases[lease_id]
    groups = {
        f"roles.{lease.role}": role.model_dump(include={*OF_A_ROLE}),
        "handoff": to_json_value(handoff_for(view, roster, lease)) | {"budget": None},
        "shared": shared,
    }
    fields = {f"{group}.{name}": value for group in groups for name, value in groups[group].items()}
    return fields | {"inbox": to_json_value(inbox_of(view, lease))}
