"""The simulator's own record of what really happened, and the promises that are held against it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps

from handrail.agents import Turn
from handrail.state import (
    GOAL,
    Entry,
    Failed,
    Gate,
    Goal,
    Handoff,
    Kind,
    Limits,
    Result,
    Return,
    Roster,
    Stage,
    StateView,
    Task,
    Transfer,
    Usage,
    Verdict,
    Work,
    Workspace,
)
from handrail.state.plain import as_text
from handrail.state.scopes import covers
from handrail.testing.simulation.mortal import Life
from handrail.testing.simulation.world import FakeRepository, passes

REASONING = "<private reasoning>"
_NODES_A_TURN = 100  # far more than a turn, its landing and the heartbeats between them take


class BrokenPromise(AssertionError):
    def __init__(self, promise: str, what: str) -> None:
        super().__init__(promise, what)
        self.promise, self.what = promise, what
        self.seed: int | None = None

    def __str__(self) -> str:
        return f"{self.promise} is broken: {self.what}"


@dataclass
class Deed:
    """One call of an agent."""

    lease_id: str
    task_id: str
    role: str
    stage: Stage
    handoff: Handoff
    returned: Return | None = None
    approvals: set[object] = field(default_factory=set)
    """Of its work: the reviewers, the gates and the person that have let it pass."""


class Witness:
    """What goes wrong in a job's thread is only noted. The next look at the state raises it."""

    def __init__(self, goal: Goal, roster: Roster, workspace: Workspace | None, life: Life) -> None:
        self.life, self.repository = life, FakeRepository(life)
        self.limits: Limits = roster.limits
        self.is_told_to_stop = False
        self.turns: dict[str, Deed] = {}
        commands = [goal.check, workspace and workspace.guard, *(t.check for t in goal.tasks)]
        self.checks = [command for command in commands if isinstance(command, str)]
        self._protected = workspace.protected if workspace else []
        globs = [*goal.writes, *self._protected, *(g for t in goal.tasks for g in t.writes)]
        self.paths = sorted({"stray.txt", *map(_a_path_in, globs)})
        self._goal, self._roster, self._has_workspace = goal, roster, workspace is not None
        self._listed = {task.id: task for task in goal.tasks}
        self._running: dict[str, Deed] = {}
        self._recorded: set[str] = set()
        self._last_turn: dict[str, Deed] = {}
        self._work: dict[str, Deed] = {}
        self._output: dict[str, object] = {}
        self._spent: defaultdict[str, Usage] = defaultdict(Usage)
        self._setbacks: Counter[tuple[str, str]] = Counter()
        self.accepted: set[str] = set()
        self._ledger: list[Entry] = []
        self._view: StateView | None = None
        self._looks = 0
        self._broken: BrokenPromise | None = None

    def files_in(self, globs: Sequence[str]) -> list[str]:
        return [p for p in self.paths if covers(globs, p) and not covers(self._protected, p)]

    def require(self, holds: object, promise: str, what: str) -> None:
        if not holds and self._broken is None:
            self._broken = BrokenPromise(promise, what)

    def raise_if_broken(self) -> None:
        if self._broken:
            raise self._broken

    # What the agents, the checks and the person did.

    @contextmanager
    def watching(self, turn: Turn) -> Iterator[Deed]:
        lease = turn.lease
        deed = Deed(lease.id, lease.task_id, lease.role, lease.stage, turn.handoff)
        self._may_begin(deed, turn)
        self._keeps_the_contract(deed, turn)
        self.turns[lease.id] = self._running[lease.id] = deed
        self._leaves_room(deed, turn.view)
        try:
            yield deed
        except Exception:
            deed.returned = Failed()
            raise
        finally:
            del self._running[lease.id]

    def spent(self, turn: Turn, usage: Usage) -> None:
        self._spent[turn.lease.task_id] += usage
        total, limits = sum(self._spent.values(), Usage()), self.limits
        for used, cap in (
            (total.tokens, limits.max_tokens),
            (total.usd, limits.max_usd),
            (self._spent[turn.lease.task_id].usd, limits.max_task_usd),
        ):
            self.require(not cap or used <= cap, "P2", f"{used} was spent under a cap of {cap}")

    def recorded(self, lease_id: str) -> None:
        deed = None if lease_id in self._recorded else self.turns.get(lease_id)
        self._recorded.add(lease_id)
        if deed is None:
            return
        returned = deed.returned
        if deed.stage == Stage.WORK:
            self._last_turn[deed.task_id] = deed
            self._setbacks[deed.task_id, Kind.RETURNED] += isinstance(returned, Failed)
        if deed.stage == Stage.WORK and isinstance(returned, Work):
            self._work[deed.task_id] = deed
            self._output[deed.task_id] = returned.output
        if isinstance(returned, Verdict) and returned.approved:
            self.approved(deed.task_id, deed.role)

    def approved(self, task_id: str, by: object) -> None:
        if work := self._work.get(task_id):
            work.approvals.add(by)

    def overheard(self, gate: Gate) -> Gate:
        @wraps(gate)
        def judge(handoff: Handoff) -> str | None:
            if (said := gate(handoff)) is None:
                self.approved(handoff.task_id, gate)
            return said

        return judge

    def check_ran(self, command: str) -> None:
        self.require(command in self.checks, "P5", f"{command!r} was run, and is not the user's")

    # What the driver made of it.

    def idle(self, jobs: int) -> None:
        """Time is about to pass."""
        view, limits = self._view, self.limits
        is_capped = limits.max_steps or limits.max_tokens or limits.max_usd or self.is_told_to_stop
        if view is None or is_capped or jobs >= limits.max_children:
            return
        if any(lease.stage == Stage.AUDIT for lease in view.leases.values()):
            return
        begun = {deed.task_id for deed in self.turns.values()}
        for task in self._listed.values():
            is_ready = not task.writes and self.accepted.issuperset(task.after)
            self.require(task.id in begun or not is_ready, "P3", f"{task.id} waits by a free lane")

    def look(self, view: StateView) -> None:
        """After each node."""
        self._view, self._looks = view, self._looks + 1
        most = _NODES_A_TURN * (len(self.turns) + 10)
        self.require(self._looks < most, "P1", "the graph goes round with no turn to show for it")
        stored = view.state["ledger"]
        self.require(len(stored) >= len(self._ledger), "P9", "the ledger has lost entries")
        for entry in view.ledger(len(self._ledger)):
            self._ledger.append(entry)
            self._read(entry, view)
        self.raise_if_broken()

    def concluded(self, result: Result, seconds: float) -> None:
        """After a session that was not killed, and took so long."""
        limits, last = self.limits, result.ledger[-1]
        self.require(seconds <= limits.max_seconds + 0.01, "P1", f"it was driven for {seconds} s")
        is_explained = result.reason not in ("cancelled", "workspace") or self.is_told_to_stop
        self.require(is_explained, "P1", f"it stopped for no good reason: {last.reason}")
        self.require(
            len(result.tasks) <= (limits.max_tasks or len(result.tasks)), "P1", "max_tasks"
        )
        real = sum(self._spent.values(), Usage())
        self.require(real.beyond(result.spend) == Usage(), "P2", f"{real} is more than was charged")
        self._is_all_in_the_ledger(result)
        self._agrees_with_the_branch(result)
        self.raise_if_broken()

    def _may_begin(self, deed: Deed, turn: Turn) -> None:
        name, task_id, limits = deed.lease_id, deed.task_id, self.limits
        self.require(name not in self._recorded, "P9", f"{name} was recorded, and ran again")
        if first := self.turns.get(name):
            is_same = (first.role, first.handoff.attempt) == (deed.role, deed.handoff.attempt)
            self.require(is_same, "P9", f"{name} ran again, as another role or attempt")
        most = limits.max_steps or turn.view.state["default_steps"]
        self.require(len({*self.turns, name}) <= most, "P1", f"{name} is past max_steps, {most}")
        self.require(not self.is_told_to_stop, "P1", f"{name} began after the run was told to stop")
        if deed.stage != Stage.WORK or task_id == GOAL:
            return
        refusals = self._setbacks[task_id, Kind.RETURNED]
        self.require(refusals < limits.max_attempts, "P1", f"{task_id} has failed {refusals} times")
        moves = self._setbacks[task_id, Kind.HANDED_OFF]
        self.require(moves <= limits.max_handoffs, "P1", f"{task_id} has had {moves} handoffs")
        task, last = self._listed.get(task_id), self._last_turn.get(task_id)
        allowed = [task.role] if task and task.role else self._roster.workers
        if last:
            allowed = [last.role]
            if isinstance(moved := last.returned, Transfer):
                allowed += [
                    to for to in self._roster.roles[last.role].transfers_to if to == moved.to
                ]
        self.require(
            deed.role in allowed, "P4", f"{deed.role} got {task_id} with no transfer to it"
        )
        is_ready = not task or self.accepted.issuperset(task.after)
        self.require(
            is_ready, "P4", f"{task_id} began before the tasks that it needs were accepted"
        )

    def _keeps_the_contract(self, deed: Deed, turn: Turn) -> None:
        handoff, name = deed.handoff, deed.lease_id
        is_whole = handoff.constraints == self._goal.constraints
        self.require(is_whole, "P5", f"{name} did not get the constraints verbatim")
        if task := self._listed.get(deed.task_id):
            terms = (handoff.task_brief, handoff.check, handoff.rubric)
            self.require(terms == (task.brief, task.check, task.rubric), "P5", f"{name}'s terms")
        wider = {*self.files_in(handoff.writes)} - {*self._scope(turn.view, deed.task_id)}
        self.require(not wider, "P5", f"{name} may write {sorted(wider)}, which no user gave it")
        if deed.stage == Stage.REVIEW:
            seen = repr((handoff, dict(turn.shared), turn.inbox))
            self.require(REASONING not in seen, "P7", f"{name} saw the worker's reasoning")

    def _leaves_room(self, deed: Deed, view: StateView) -> None:
        busy = [each for each in self._running.values() if each.role != self._roster.coordinator]
        self.require(len(busy) <= self.limits.max_children, "P3", f"{len(busy)} turns run at once")
        writing = [each for each in busy if each.stage == Stage.WORK]
        owners = Counter(path for each in writing for path in self.files_in(each.handoff.writes))
        for path, count in owners.items():
            self.require(count == 1, "P6", f"{deed.lease_id} and another turn both own {path}")

    def _terms(self, view: StateView, task_id: str) -> Task:
        """The user's task that this one is or is a part of, or what they said of planned ones."""
        top = view.lineage(task_id)[-1].task.id
        reviewers: list[str] | None = None if task_id != GOAL or self._goal.rubric else []
        return self._listed.get(top) or Task(id=top, writes=self._goal.writes, reviewers=reviewers)

    def _scope(self, view: StateView, task_id: str) -> list[str]:
        return self.files_in(self._terms(view, task_id).writes)

    def _read(self, entry: Entry, view: StateView) -> None:
        task_id = entry.task_id or ""
        match entry.kind:
            case Kind.ACCEPTED:
                self.accepted.add(task_id)
                self._was_checked(task_id, view)
            case Kind.UNDONE:
                self.accepted.discard(task_id)
            case Kind.LANDED:
                self._kept_to_its_files(task_id, view)
            case Kind.REOPENED:
                self._setbacks[task_id, Kind.RETURNED] = self._setbacks[
                    task_id, Kind.HANDED_OFF
                ] = 0
            case Kind.HANDED_OFF if not entry.reason.endswith("review"):
                self._setbacks[task_id, entry.kind] += 1

    def _was_checked(self, task_id: str, view: StateView) -> None:
        terms, work = self._terms(view, task_id), self._work.get(task_id)
        listed = self._goal if task_id == GOAL else self._listed.get(task_id)
        if listed and listed.check and (work or self._has_workspace):
            texts = list(self.repository.files(self.repository.tip).values())
            is_green = passes(
                listed.check, *(texts if self._has_workspace else [as_text(self._output[task_id])])
            )
            self.require(is_green, "P7", f"{task_id} was accepted with a red check")
        if task_id == GOAL and not self._roster.coordinator:
            return
        self.require(work, "P7", f"{task_id} was accepted with no work")
        if work:
            reviewers = self._roster.reviewers if terms.reviewers is None else terms.reviewers
            judges = [
                *reviewers,
                *(
                    gate
                    for role in (work.role, *reviewers)
                    for gate in self._roster.roles[role].gates
                ),
                *(["a person"] if terms.approval else []),
            ]
            for judge in judges:
                said = f"{task_id} was accepted without {getattr(judge, '__name__', judge)}"
                self.require(judge in work.approvals, "P7", said)

    def _kept_to_its_files(self, task_id: str, view: StateView) -> None:
        repository = self.repository
        new = repository.files(repository.tip)
        old = repository.files(repository.commits[repository.tip].parent or repository.start)
        for path in [path for path in new if new[path] != old.get(path)]:
            self.require("reviewer," not in new[path], "P7", f"a reviewer's edit of {path} landed")
            self.require(path in self._scope(view, task_id), "P6", f"{task_id} landed {path}")

    def _is_all_in_the_ledger(self, result: Result) -> None:
        logged = Counter((entry.kind, entry.task_id, entry.role) for entry in result.ledger)
        owed: Counter[tuple[Kind, str | None, str | None]] = Counter()
        for deed in self.turns.values():
            owed[Kind.ASSIGNED, deed.task_id, deed.role] += 1
            if self._view and deed.lease_id not in self._view.leases:
                is_no = isinstance(deed.returned, Verdict) and not deed.returned.approved
                owed[Kind.RETURNED, deed.task_id, deed.role] += 1
                owed[Kind.REFUSED, deed.task_id, deed.role] += is_no
        for kind, task_id, role in owed - logged:
            self.require(False, "P8", f"the ledger lacks an entry: {kind}, {task_id}, {role}")
        charged = sum((entry.usage for entry in result.ledger if entry.usage), Usage())
        is_level = (charged.tokens, charged.usd) == (result.spend.tokens, result.spend.usd)
        self.require(is_level, "P8", f"the ledger's charges come to {charged}, not to the spend")
        self.require(
            result.ledger[-1].kind.value == result.status.value, "P8", "the ledger lacks the ending"
        )
        self.require(all(entry.reason for entry in result.ledger), "P8", "an entry has no reason")

    def _agrees_with_the_branch(self, result: Result) -> None:
        commits = {task.commit for task in result.tasks.values() if task.commit}
        on_branch = set(self.repository.history())
        # A landing or an audit that was cut short is taken up by the next resume.
        if self._view and all(lease.is_turn for lease in self._view.leases.values()):
            self.require(commits == on_branch, "P9", "the branch does not have each landing once")
        if result.status == "done" and self._has_workspace:
            texts = self.repository.files(self.repository.tip).values()
            red = [check for check in self.checks if not passes(check, *texts)]
            self.require(not red, "P7", f"it is done, and {red} is red on its branch")


def _a_path_in(glob: str) -> str:
    filled = glob.strip("/").removeprefix("./").replace("**", "d/f").replace("*", "f")
    return re.sub(r"\?|\[(.)[^\]]*\]", lambda wild: wild[1] or "f", filled)
