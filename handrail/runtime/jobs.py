"""Doing what one lease is for. Each job has a thread of its own."""

import json
from dataclasses import dataclass
from pathlib import Path

from handrail.agents import Agent, Frontier, Turn
from handrail.agents.function import failure
from handrail.budget import Budget
from handrail.runtime import landing
from handrail.runtime.checks import run_check
from handrail.runtime.git import GitError
from handrail.runtime.workspace import GitWorkspace
from handrail.state import (
    Audit,
    Change,
    CheckRun,
    Done,
    Failed,
    Finished,
    Lease,
    Receipt,
    Return,
    Roster,
    Stage,
    Starved,
    StateView,
    Work,
    handoff_for,
)
from handrail.state.plain import NotJson, as_text, plain
from handrail.state.scopes import forbidden
from handrail.store import Payer
from handrail.threads import Leash, OutOfTime, Stopped


@dataclass(frozen=True)
class Means:
    """What all of a run's jobs work with."""

    run_id: str
    roster: Roster
    agents: dict[str, Agent]
    budget: Budget
    folder: Path
    workspace: GitWorkspace | None


@dataclass(frozen=True)
class Job:
    means: Means
    view: StateView
    lease: Lease
    leash: Leash

    def __call__(self) -> Finished:
        """What the journal has is not done again, so a stop during a check keeps the work."""
        journal = self.means.budget.journal
        if (finished := journal.recorded(self.lease.id)) is None:
            journal.record(finished := self._do())
        if isinstance(finished, Receipt) and not finished.check and (ran := self._check(finished)):
            journal.record(finished := finished.model_copy(update={"check": ran}))
        return finished

    def _do(self) -> Finished:
        workspace = self.means.workspace
        if self.lease.is_turn:
            return self._turn()
        if workspace is None:
            return self._check_goal()
        if self.lease.stage == Stage.LAND:
            return landing.land(workspace, self.view, self.lease, self.means.roster)
        return landing.audit(workspace, self.view, self.lease)

    def _turn(self) -> Receipt:
        lease, workspace = self.lease, self.means.workspace
        change = None
        try:
            if workspace is None:
                returned = self._call_agent(self.means.folder)
            else:
                returned, change = self._call_agent_in_clone(workspace)
        except OutOfTime:
            returned = Failed(f"turn_seconds: it took over {self.view.limits.turn_seconds:g} s")
        return Receipt(
            lease_id=lease.id,
            task_id=lease.task_id,
            role=lease.role,
            returned=returned,
            change=change,
        )

    def _call_agent_in_clone(
        self, workspace: GitWorkspace
    ) -> tuple[Return | Starved, Change | None]:
        view, task_id = self.view, self.lease.task_id
        work = view.progress(task_id).work
        so_far = None if work is None else view.receipt(work).change
        is_review = self.lease.stage == Stage.REVIEW
        base = so_far.base if so_far and is_review else view.head
        assert base is not None
        writes, protected = view.task(task_id).writes, workspace.settings.protected
        with workspace.for_agents.at(base, so_far) as clone:
            returned = self._call_agent(clone.path)
            if is_review or not isinstance(returned, Work):
                return returned, None
            try:
                change = clone.change(base, lambda path: bool(forbidden([path], writes, protected)))
            except GitError as error:
                return Failed(f"its work cannot be read: {error}"), None
            return returned, change

    def _call_agent(self, workdir: Path) -> Return | Starved:
        means, view, lease = self.means, self.view, self.lease
        self.leash.check()
        account = means.budget.open(Payer(lease.id, lease.task_id, lease.role))
        is_review = lease.stage == Stage.REVIEW
        turn = Turn(
            id=f"{means.run_id}/{lease.id}",
            run_id=means.run_id,
            goal_id=view.goal.id,
            role=means.roster.roles[lease.role],
            handoff=handoff_for(view, lease),
            limits=view.limits,
            workdir=workdir,
            frontier=Frontier(view),
            protected=tuple(means.workspace.settings.protected) if means.workspace else None,
            account=account,
            read_shared=lambda: {} if is_review else means.roster.shared.read(view.state["shared"]),
        )
        try:
            leash = self.leash.within(view.limits.turn_seconds, excused=account.seconds_waited)
            returned = _storable(means.agents[lease.role](turn, leash))
        except (OutOfTime, Stopped):
            raise
        except Exception as error:
            returned = _storable(failure(error))
        finally:
            account.close()
        if isinstance(returned, Failed):
            self.leash.check()  # the stop itself may be why it failed
        return account.starved or returned

    def _check(self, receipt: Receipt) -> CheckRun | None:
        """Run the task's check, unless the gate will refuse the work before it looks at that."""
        view, lease, means = self.view, self.lease, self.means
        command, work, change = view.task(lease.task_id).check, receipt.returned, receipt.change
        if command is None or lease.stage != Stage.WORK or not isinstance(work, Work):
            return None
        if not means.roster.hands_in(lease.role, work) or (change and change.forbidden):
            return None
        if means.workspace and change:
            return means.workspace.check(command, change.base, change)
        keeps_output = not isinstance(work, Done) and work.output is None
        output = view.output(lease.task_id) if keeps_output else work.output
        return self._run_here(command, "" if output is None else as_text(output))

    def _check_goal(self) -> Audit:
        view = self.view
        if view.goal.check is None or not view.all_accepted():
            return Audit(lease_id=self.lease.id)
        outputs = {task_id: view.output(task_id) for task_id in view.state["tasks"]}
        ran = self._run_here(view.goal.check, json.dumps(outputs, ensure_ascii=False))
        return Audit(lease_id=self.lease.id, red=None if ran.passed else ran)

    def _run_here(self, command: str, stdin: str) -> CheckRun:
        seconds = self.view.limits.check_seconds
        return run_check(command, self.means.folder, self.leash, seconds, stdin)


def _storable(returned: Return) -> Return:
    try:
        return type(returned).model_validate(plain(dict(returned)))
    except NotJson as error:
        return Failed(str(error))
