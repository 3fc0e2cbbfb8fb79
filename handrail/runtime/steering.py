"""The driver's side of steering: which stored notes and amendments can enter the state, and when.

The turns of a task that an amendment changes are cancelled first. A landing is never cancelled,
because its commit may be on the branch already. So the amendment waits for it.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass

from handrail.errors import InputError, RunStopped
from handrail.models import Goal, Json, Stage
from handrail.models.steering import Amendment
from handrail.rules.amendments import changes_of
from handrail.runtime.context import RunContext
from handrail.state import StateView
from handrail.store.steering import StoredSteering


@dataclass(frozen=True)
class _Pending:
    """An amendment that is not in the state yet, as it applies to one state."""

    amendment: Amendment
    goal: Goal
    """The run's goal once the amendment is taken up."""
    called_off: Set[str] = frozenset()
    waits_for_landing: bool = False

    @classmethod
    def of(cls, view: StateView, amendment: Amendment) -> "_Pending":
        try:
            changes = changes_of(view, amendment)
        except InputError as error:
            return cls.refused(view, amendment, str(error))
        leases = changes.affected_leases(view)
        called_off = {lease.id for lease in leases if lease.stage != Stage.LAND}
        return cls(amendment, changes.goal, called_off, len(called_off) < len(leases))

    @classmethod
    def refused(cls, view: StateView, amendment: Amendment, why: str) -> "_Pending":
        return cls(amendment.model_copy(update={"refusal": why}), view.whole_goal())


class Steering:
    """Takes the notes and amendments of one session's run from the store."""

    def __init__(self, stored: StoredSteering, context_for: Callable[[Goal], RunContext]) -> None:
        """`context_for` raises `InputError` if the checks of an amended goal cannot run."""
        self.stored, self._context_for = stored, context_for
        self.context: RunContext | None = None
        """The context for the jobs that start after the pending amendment, if that differs."""
        self.needs_new_session = False
        """Whether the pending amendment changes something that a session cannot change."""
        self.is_sparse = False
        """Whether the clones have only the files that the goal's `writes` name."""
        self._pending: _Pending | None = None
        self._pending_at: tuple[str, int] | None = None
        self._prepared_for: str | None = None
        self._refusals: dict[tuple[str, bool], str | None] = {}

    @property
    def called_off(self) -> Set[str]:
        """The leases whose jobs must end, and not start again, before the pending amendment."""
        return self._pending.called_off if self._pending else frozenset()

    def goal_to_prepare(self, view: StateView) -> Goal:
        """Return the goal that the run will have once this session has opened it."""
        if (amendment := self.stored.amendment(view)) is None:
            return view.whole_goal()
        self._prepared_for = amendment.id
        if (pending := _Pending.of(view, amendment)).waits_for_landing:
            return view.whole_goal()
        self._refusals[amendment.id, False] = None
        return pending.goal

    def due(self, view: StateView, running: Set[str]) -> Json:
        """Return what can enter the state now, as the fields of a `FromPeople` event."""
        self._update(view)
        pending, due = self._pending, Json()
        if pending and not pending.waits_for_landing and pending.called_off.isdisjoint(running):
            former = {"former_goal": view.whole_goal().to_json()}
            due["amendment"] = pending.amendment.model_copy(update=former)
        notes = self.stored.notes(view)
        if notes and self._pending_at and not due:  # the amendment may add a note's task
            listed = {task.id for task in view.whole_goal().tasks}
            notes = [note for note in notes if note.task_id in listed]
        return due | {"notes": notes} if notes else due

    def _update(self, view: StateView) -> None:
        if (amendment := self.stored.amendment(view)) is None:
            self._pending = self._pending_at = self.context = None
        elif self._pending_at != (at := (amendment.id, view.now)):
            self._pending, self._pending_at = None, at
            has_new_limits = dict(view.limits.changed(amendment.limits)) != dict(view.limits)
            is_deep = has_new_limits or amendment.settings or self.is_sparse
            self.needs_new_session |= bool(is_deep) and amendment.id != self._prepared_for
            if not self.needs_new_session:
                self._pending = self._vetted(view, _Pending.of(view, amendment))

    def _vetted(self, view: StateView, pending: _Pending) -> _Pending | None:
        """Refuse an amendment whose checks cannot run, before it costs any running turn."""
        # A landing that is accepted keeps its old check, so look again once it has ended.
        if (key := (pending.amendment.id, pending.waits_for_landing)) not in self._refusals:
            try:
                self.context, self._refusals[key] = self._context_for(pending.goal), None
            except InputError as error:
                self.context, self._refusals[key] = None, str(error)
            except RunStopped:
                return None
        why = self._refusals[key]
        return _Pending.refused(view, pending.amendment, why) if why else pending
