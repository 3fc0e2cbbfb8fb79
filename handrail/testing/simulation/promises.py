"""Check the promises P1 to P9 of docs/guarantees.md against what the simulator observed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from handrail.agents import Turn
from handrail.models import (
    GOAL,
    PASSED,
    Goal,
    Handoff,
    Kind,
    Return,
    Stage,
    Task,
    TaskStatus,
    Transfer,
    Usage,
    Verdict,
    Workspace,
)
from handrail.models.globs import covers
from handrail.models.spend import NO_USAGE, dollars
from handrail.models.values import as_text
from handrail.state import Roster, StateView
from handrail.testing.simulation.fakes import FakeRepository, passes
from handrail.views.snapshot import Result

REASONING = "<private reasoning>"
PERSON = "a person"


@dataclass
class ObservedTurn:
    """One call of an agent."""

    lease_id: str
    task_id: str
    role: str
    stage: Stage
    handoff: Handoff
    owned: list[str]
    """The globs of the files that its task owns, and does not just share."""
    returned: Return | None = None
    approvals: set[object] = field(default_factory=set)
    """The reviewers, gates and person that have approved this turn's work."""


class Facts:
    """The simulator's own record of what happened, to check the run's state and ledger against."""

    def __init__(
        self, goal: Goal, roster: Roster, workspace: Workspace | None, repository: FakeRepository
    ) -> None:
        self.goal, self.roster, self.repository = goal, roster, repository
        self.limits, self.has_workspace = roster.limits, workspace is not None
        self.listed = {task.id: task for task in goal.tasks}
        commands = [goal.check, workspace and workspace.guard, *(t.check for t in goal.tasks)]
        self.checks = [command for command in commands if isinstance(command, str)]
        self._protected = workspace.protected if workspace else []
        self._shared = workspace.shares if workspace else []
        self._guard = workspace and workspace.guard
        globs = [*goal.all_globs(workspace), *self._protected]
        self.paths = sorted({"stray.txt", *map(_example_path, globs)})

        self.stop_requested = False
        self.former_checks: set[str] = set()
        self.dropped: dict[str, Task] = {}
        """`former_checks` and `dropped` are what amendments have taken out of the goal."""
        # By lease id.
        self.turns: dict[str, ObservedTurn] = {}
        self.running: dict[str, ObservedTurn] = {}
        self.recorded: set[str] = set()
        self.called_off: set[str] = set()
        # By task id.
        self.notes: defaultdict[str, list[str]] = defaultdict(list)
        self.last_turn: dict[str, ObservedTurn] = {}
        self.work: dict[str, ObservedTurn] = {}
        self.spent: defaultdict[str, Usage] = defaultdict(Usage)
        self.failures: Counter[str] = Counter()
        self.handoffs: Counter[str] = Counter()
        self.accepted: set[str] = set()
        self.have_stopped: set[str] = set()
        """The tasks that have ever failed or been blocked."""
        self.escalated_to: dict[str, str] = {}
        """Who must take a task's next turn, because it has been escalated."""
        # By role id.
        self.spent_by: defaultdict[str, Usage] = defaultdict(Usage)

    def amend(self, goal: Goal, view: StateView) -> None:
        """Follow an amendment, in which a task that has passed and was not restarted stays."""
        given, before = {task.id: task for task in goal.tasks}, self.listed
        kept = [name for name in before if name in self.accepted and view.status(name) in PASSED]
        self.listed = given | {name: view.task(name) for name in kept}
        self.dropped |= {name: before[name] for name in before.keys() - self.listed.keys()}
        self.former_checks.update(self.checks)
        lost = {self.goal.check, *(task.check for task in before.values())}
        checks = [*(c for c in self.checks if c not in lost), goal.check]
        checks += [task.check for task in self.listed.values()]
        self.goal, self.checks = goal, [check for check in checks if isinstance(check, str)]

    def restart(self, task_id: str) -> None:
        self.accepted.discard(task_id)
        for by_task in (self.last_turn, self.work, self.failures, self.handoffs, self.escalated_to):
            by_task.pop(task_id, None)

    def files_in(self, globs: Sequence[str]) -> list[str]:
        return [p for p in self.paths if covers(globs, p) and not covers(self._protected, p)]

    def terms(self, view: StateView, task_id: str) -> Task:
        """Return the user's task that `task_id` is or is part of, or else the goal's defaults."""
        top = view.ancestry(task_id)[-1].task.id
        reviewers: list[str] | None = None if task_id != GOAL or self.goal.rubric else []
        task = self.listed.get(top) or self.dropped.get(top)
        return task or Task(id=top, writes=self.goal.writes, reviewers=reviewers)

    def may_change(self, view: StateView, task_id: str) -> list[str]:
        """Return the files that the user lets a task change."""
        terms = self.terms(view, task_id)
        shared = [] if terms.shares == [] else [*(terms.shares or ()), *self._shared]
        return self.files_in([*terms.writes, *shared])

    def is_green(self, *texts: str) -> bool:
        return not self._guard or passes(self._guard, *texts)

    def has_what_it_needs(self, task: Task) -> bool:
        if task.need is None:
            return self.accepted.issuperset(task.after)
        have_ended = (self.accepted | self.have_stopped).issuperset(task.after)
        return have_ended and len(self.accepted.intersection(task.after)) >= task.need

    def branch_texts(self) -> list[str]:
        return list(self.repository.files(self.repository.tip).values())


def _example_path(glob: str) -> str:
    filled = glob.strip("/").removeprefix("./").replace("**", "d/f").replace("*", "f")
    return re.sub(r"\?|\[(.)[^\]]*\]", lambda match: match[1] or "f", filled)


Violations = Iterator[tuple[str, str]]
"""Each is a promise's number and what went wrong."""


def check_turn(facts: Facts, seen: ObservedTurn, turn: Turn) -> Violations:
    """Yield each promise that a starting turn breaks. Call this before adding it to the facts."""
    name, first = seen.lease_id, facts.turns.get(seen.lease_id, seen)
    if name in facts.recorded:
        yield "P9", f"{name} was recorded, and ran again"
    if (first.role, first.handoff.attempt) != (seen.role, seen.handoff.attempt):
        yield "P9", f"{name} ran again, as another role or attempt"
    if len({*facts.turns, name}) > (facts.limits.max_steps or turn.view.state["default_steps"]):
        yield "P1", f"{name} is past max_steps"
    own = {name, *(each.lease_id for each in facts.turns.values() if each.role == seen.role)}
    if len(own) > facts.limits.max_role_steps.get(seen.role, len(own)):
        yield "P1", f"{name} is past the share of {seen.role}"
    if facts.stop_requested:
        yield "P1", f"{name} began after the run was told to stop"
    if seen.task_id in facts.dropped.keys() - facts.listed.keys() or name in facts.called_off:
        yield "P4", f"{name} began after an amendment had ended it"
    if seen.stage == Stage.WORK and seen.task_id != GOAL:
        yield from _check_assignment(facts, seen)
    yield from _check_handoff(facts, seen, turn)
    yield from _check_concurrency(facts, seen)


def _check_assignment(facts: Facts, seen: ObservedTurn) -> Violations:
    task_id, limits = seen.task_id, facts.limits
    failures, handoffs = facts.failures[task_id], facts.handoffs[task_id]
    if failures >= limits.max_attempts or handoffs > limits.max_handoffs:
        yield "P1", f"{task_id} has a turn past its attempts or its handoffs"
    task, last = facts.listed.get(task_id), facts.last_turn.get(task_id)
    workers = facts.roster.default_workers if task else facts.roster.workers
    allowed = [task.role] if task and task.role else workers
    if last:
        asked = last.returned.to if isinstance(last.returned, Transfer) else None
        peers = facts.roster.roles[last.role].transfers_to
        hints = facts.roster.roles[last.role].hints
        is_ready = not hints or not {*hints}.isdisjoint(getattr(last.returned, "signals", ()))
        kept = [last.role, *(peer for peer in peers if peer == asked and is_ready)]
        may_be_reassigned = last.role in limits.roles_with_shares and not (task and task.role)
        allowed = [*allowed, *kept] if may_be_reassigned else kept
    if task_id in facts.escalated_to:
        allowed = [facts.escalated_to[task_id]]
    if seen.role not in allowed:
        yield "P4", f"{seen.role} got {task_id} with no transfer to it"
    if task and not facts.has_what_it_needs(task):
        yield "P4", f"{task_id} began before the tasks that it needs were accepted"


def _check_handoff(facts: Facts, seen: ObservedTurn, turn: Turn) -> Violations:
    handoff, name, task = seen.handoff, seen.lease_id, facts.listed.get(seen.task_id)
    if handoff.constraints != facts.goal.constraints:
        yield "P5", f"{name} did not get the constraints verbatim"
    told = {answer.text for answer in handoff.answers}
    if seen.stage == Stage.WORK and not told.issuperset(facts.notes[seen.task_id]):
        yield "P5", f"{name} did not get a person's note"
    terms = (handoff.task_brief, handoff.check, handoff.rubric)
    if task and terms != (task.brief, task.check, task.rubric):
        yield "P5", f"{name} did not get the user's brief, check and rubric"
    given = facts.may_change(turn.view, seen.task_id)
    if extra := {*facts.files_in(handoff.writes)}.difference(given):
        yield "P5", f"{name} may write {sorted(extra)}, which no user gave it"
    if seen.stage == Stage.REVIEW and REASONING in repr((handoff, dict(turn.shared), turn.inbox)):
        yield "P7", f"{name} saw the worker's reasoning"


def _check_concurrency(facts: Facts, seen: ObservedTurn) -> Violations:
    roster, running = facts.roster, [*facts.running.values(), seen]
    is_serial = roster.orchestration and roster.orchestration.why_serial
    lead = roster.coordinator and roster.roles[roster.coordinator]
    busy = [
        each
        for each in running
        if is_serial
        or each.role != roster.coordinator
        or (lead and lead.lane == "worker" and each.task_id != GOAL)
    ]
    if roster.orchestration and [each.role for each in running].count(seen.role) > 1:
        yield "P3", f"the lane of {seen.role} runs two turns at once"
    if len(busy) > facts.limits.max_children:
        yield "P3", f"{len(busy)} turns run at once"
    writing = [each for each in busy if each.stage == Stage.WORK]
    owners = Counter(path for each in writing for path in facts.files_in(each.owned))
    if shared := [path for path, count in owners.items() if count > 1]:
        yield "P6", f"{seen.lease_id} and another turn both own {shared[0]}"


def check_spend(facts: Facts, task_id: str, role: str) -> Violations:
    total, limits = sum(facts.spent.values(), NO_USAGE), facts.limits
    for used, cap in (
        (total.tokens, limits.max_tokens),
        (total.usd, limits.max_usd),
        (facts.spent[task_id].usd, limits.max_task_usd),
        (facts.spent_by[role].usd, limits.max_role_usd.get(role)),
    ):
        if cap and used > dollars(cap):
            yield "P2", f"{used} was spent under a cap of {cap}"


def check_idle(facts: Facts, view: StateView, jobs: int) -> Violations:
    """Check that no ready task waits while a lane is free. Near a cap, that is allowed."""
    limits = facts.limits
    is_held_back = limits.max_steps or limits.max_tokens or limits.max_usd or facts.stop_requested
    is_auditing = any(lease.stage == Stage.AUDIT for lease in view.leases.values())
    if jobs < limits.max_children and not (is_held_back or is_auditing):
        begun = {seen.task_id for seen in facts.turns.values()}
        busy = {lease.role for lease in view.leases.values() if facts.roster.orchestration}
        for task in facts.listed.values():
            may_wait_for_review = facts.roster.orchestration and facts.roster.reviewers_of(task)
            roles = [task.role] if task.role else facts.roster.default_workers
            if limits.roles_with_shares or may_wait_for_review or busy.issuperset(roles):
                continue
            if task.id not in begun and not task.writes and facts.accepted.issuperset(task.after):
                yield "P3", f"{task.id} waits although a lane is free"


def check_landing(facts: Facts, view: StateView, task_id: str) -> Violations:
    repository = facts.repository
    new = repository.files(repository.tip)
    old = repository.files(repository.commits[repository.tip].parent or repository.start)
    for path in [path for path in new if new[path] != old.get(path)]:
        if "by a reviewer" in new[path]:
            yield "P7", f"a reviewer's edit of {path} landed"
        if path not in facts.may_change(view, task_id):
            yield "P6", f"{task_id} landed {path}"
    if not facts.is_green(*new.values()):
        yield "P7", f"the guard is red at the commit of {task_id}"


def check_blame(facts: Facts, view: StateView, task_id: str) -> Violations:
    """No check may send work back unless some edit of the run has a real fault."""
    patches = [each["change"]["patch"] for each in view.state["arrivals"] if "change" in each]
    if view.change(task_id) and all(passes(check, *patches) for check in facts.checks):
        yield "P7", f"{task_id} was blamed for a flake"


def check_acceptance(facts: Facts, view: StateView, task_id: str) -> Violations:
    roster, terms, work = facts.roster, facts.terms(view, task_id), facts.work.get(task_id)
    listed = facts.goal if task_id == GOAL else facts.listed.get(task_id)
    output = as_text(getattr(work and work.returned, "output", ""))
    checked = facts.branch_texts() if facts.has_workspace else [output]
    if listed and listed.check and not passes(str(listed.check), *checked):
        yield "P7", f"{task_id} was accepted with a failing check"
    must_edit = facts.has_workspace and view.must_edit(task_id) and not view.parts(task_id)
    is_accepted = task_id != GOAL and view.status(task_id) == TaskStatus.ACCEPTED
    if must_edit and is_accepted and not (view.commit_of(task_id) or view.edits(task_id)):
        yield "P7", f"{task_id} was accepted, though it changed nothing"
    if work is None:
        if task_id != GOAL or roster.coordinator:
            yield "P7", f"{task_id} was accepted with no work"
        return
    reviewers = roster.reviewers if terms.reviewers is None else terms.reviewers
    roles = [roster.role_for(name, task_id) for name in (work.role, *reviewers)]
    gates = [gate for role in roles for gate in role.gates]
    for approver in (*reviewers, *gates, *[PERSON] * terms.approval):
        if approver not in work.approvals:
            yield "P7", f"{task_id} was accepted without {getattr(approver, '__name__', approver)}"


def check_ending(facts: Facts, view: StateView, result: Result, seconds: float) -> Violations:
    """Check the result of a session that ran for `seconds` and was not killed."""
    limits = facts.limits
    if seconds > limits.max_seconds + 0.01 or len(result.tasks) > view.max_tasks:
        yield "P1", f"the run took {seconds} s, and has {len(result.tasks)} tasks"
    if result.reason in ("cancelled", "workspace") and not facts.stop_requested:
        yield "P1", f"the run stopped without a stop request: {result.ledger[-1].reason}"
    if (real := sum(facts.spent.values(), NO_USAGE)).beyond(result.spend) != NO_USAGE:
        yield "P2", f"{real} was spent, which is more than was charged"
    left_out = {task.check for task in facts.listed.values() if task.id not in facts.accepted}
    checks = (check for check in facts.checks if check not in left_out)
    failing = [check for check in checks if not passes(check, *facts.branch_texts())]
    if failing and result.status == "done":
        yield "P7", f"the run is done, but {failing[0]!r} fails on its branch"
    yield from _check_unfinished(facts, result)
    yield from _check_ledger(facts, view, result)
    commits = {task.commit for task in result.tasks.values() if task.commit}
    is_landing = any(not lease.is_turn for lease in view.leases.values())  # until the next resume
    if commits != set(facts.repository.history()) and not is_landing:
        yield "P9", "the branch does not have each landing once"


def _check_unfinished(facts: Facts, result: Result) -> Violations:
    """Only a task that a later one comes after may be left out, and no ready task is forgotten."""
    earlier = {name for task in facts.listed.values() for name in task.after}
    for name in facts.listed:
        if result.status == "done" and name not in facts.accepted | earlier:
            yield "P7", f"the run is done, but {name} is not accepted"
        has_ended = result.status == "done" or result.reason == "tasks_failed"
        if has_ended and result.tasks[name].status == TaskStatus.OPEN:
            yield "P1", f"the run has ended, and {name} is neither finished nor blocked"


def _check_ledger(facts: Facts, view: StateView, result: Result) -> Violations:
    expected: Counter[tuple[Kind, str | None, str | None]] = Counter()
    for seen in facts.turns.values():
        kinds = [Kind.ASSIGNED]
        if seen.lease_id not in {*view.leases, *facts.called_off}:
            is_rejection = isinstance(seen.returned, Verdict) and not seen.returned.approved
            kinds += [Kind.RETURNED, *[Kind.REFUSED] * is_rejection]
        expected.update((kind, seen.task_id, seen.role) for kind in kinds)
    logged = Counter((entry.kind, entry.task_id, entry.role) for entry in result.ledger)
    for kind, task_id, role in expected - logged:
        yield "P8", f"the ledger lacks an entry: {kind}, {task_id}, {role}"
    charged = sum((entry.usage for entry in result.ledger if entry.usage), NO_USAGE)
    if (charged.tokens, charged.usd) != (result.spend.tokens, result.spend.usd):
        yield "P8", f"the ledger's charges come to {charged}, not to the spend"
    if result.ledger[-1].kind.value != result.status.value:
        yield "P8", "the ledger lacks the ending"
    if not all(entry.reason for entry in result.ledger):
        yield "P8", "an entry of the ledger has no reason"
