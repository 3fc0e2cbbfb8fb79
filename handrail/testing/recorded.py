"""A run as a test: recorded on request, and replayed from then on."""

from pathlib import Path

from handrail.errors import Divergence, InputError, unknown
from handrail.graph import Run, Team
from handrail.state import Goal, Result, Role
from handrail.state.step import When
from handrail.testing.stand_in import StandIn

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
