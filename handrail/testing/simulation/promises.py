"""The promises P1 to P9, checked against the simulator's own record of what happened."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from handrail.agents import Turn
from handrail.models import (
    GOAL,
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
from handrail.models.spend import dollars
from handrail.models.values import as_text
from handrail.state import Roster, StateView
from handrail.testing.simulation.fakes import FakeRepository, passes
from handrail.views.snapshot import Result

REASONING = "<private reasoning>"
A_PERSON = "a person"


@dataclass
class ObservedTurn:
    """One call of an agent."""

    lease_id: str
    task_id: str
    role: str
    stage: Stage
    handoff: Handoff
    returned: Return | None = None
    approvals: set[object] = field(default_factory=set)
    """Of its work: the reviewers, the gates and the person that have let it pass."""


class Facts:
    def __init__(
        self, goal: Goal, roster: Roster, workspace: Workspace | None, repository: FakeRepository
    ) -> None:
        self.goal, self.roster, self.repository = goal, roster, repository
        self.limits, self.has_workspace = roster.limits, workspace is not None
        self.listed = {task.id: task for task in goal.tasks}
        commands = [goal.check, workspace and workspace.guard, *(t.check for t in goal.tasks)]
        self.checks = [command for command in commands if isinstance(command, str)]
        self._protected = workspace.protected if workspace else []
        globs = [*goal.writes, *self._protected, *(g for t in goal.tasks for g in t.writes)]
        self.paths = sorted({"stray.txt", *map(_a_path_in, globs)})

        self.is_told_to_stop = False
        self.turns: dict[str, ObservedTurn] = {}
        self.running: dict[str, ObservedTurn] = {}
        self.recorded: set[str] = set()
        """These three are by lease, and the rest by task."""
        self.last_turn: dict[str, ObservedTurn] = {}
        self.work: dict[str, ObservedTurn] = {}
        self.spent: defaultdict[str, Usage] = defaultdict(Usage)
        self.failures: Counter[str] = Counter()
        self.moves: Counter[str] = Counter()
        self.spent_by: defaultdict[str, Usage] = defaultdict(Usage)
        """By role."""
        self.accepted: set[str] = set()

    def files_in(self, globs: Sequence[str]) -> list[str]:
        return [p for p in self.paths if covers(globs, p) and not covers(self._protected, p)]

    def terms(self, view: StateView, task_id: str) -> Task:
        """The user's task that this one is or is a part of, or what they said of planned ones."""
        top = view.ancestry(task_id)[-1].task.id
        reviewers: list[str] | None = None if task_id != GOAL or self.goal.rubric else []
        return self.listed.get(top) or Task(id=top, writes=self.goal.writes, reviewers=reviewers)

    def on_the_branch(self) -> list[str]:
        return list(self.repository.files(self.repository.tip).values())


def _a_path_in(glob: str) -> str:
    filled = glob.strip("/").removeprefix("./").replace("**", "d/f").replace("*", "f")
    return re.sub(r"\?|\[(.)[^\]]*\]", lambda wild: wild[1] or "f", filled)


Breaches = Iterator[tuple[str, str]]


def at_a_turn(facts: Facts, deed: ObservedTurn, turn: Turn) -> Breaches:
    """Before it is in the facts."""
    name, first = deed.lease_id, facts.turns.get(deed.lease_id, deed)
    if name in facts.recorded:
        yield "P9", f"{name} was recorded, and ran again"
    if (first.role, first.handoff.attempt) != (deed.role, deed.handoff.attempt):
        yield "P9", f"{name} ran again, as another role or attempt"
    if len({*facts.turns, name}) > (facts.limits.max_steps or turn.view.state["default_steps"]):
        yield "P1", f"{name} is past max_steps"
    own = {name, *(each.lease_id for each in facts.turns.values() if each.role == deed.role)}
    if len(own) > facts.limits.max_role_steps.get(deed.role, len(own)):
        yield "P1", f"{name} is past the share of {deed.role}"
    if facts.is_told_to_stop:
        yield "P1", f"{name} began after the run was told to stop"
    if deed.stage == Stage.WORK and deed.task_id != GOAL:
        yield from _of_its_assignment(facts, deed)
    yield from _of_its_contract(facts, deed, turn)
    yield from _of_its_company(facts, deed)


def _of_its_assignment(facts: Facts, deed: ObservedTurn) -> Breaches:
    task_id, limits = deed.task_id, facts.limits
    if facts.failures[task_id] >= limits.max_attempts or facts.moves[task_id] > limits.max_handoffs:
        yield "P1", f"{task_id} has a turn past its attempts or its handoffs"
    task, last = facts.listed.get(task_id), facts.last_turn.get(task_id)
    allowed = [task.role] if task and task.role else facts.roster.workers
    if last:
        asked = last.returned.to if isinstance(last.returned, Transfer) else None
        peers = facts.roster.roles[last.role].transfers_to
        hints = facts.roster.roles[last.role].hints
        is_ready = not hints or not {*hints}.isdisjoint(getattr(last.returned, "signals", ()))
        if last.role not in limits.with_shares or (task and task.role):  # else it may move on
            allowed = []
        allowed = [*allowed, last.role, *(peer for peer in peers if peer == asked and is_ready)]
    if deed.role not in allowed:
        yield "P4", f"{deed.role} got {task_id} with no transfer to it"
    if task and not facts.accepted.issuperset(task.after):
        yield "P4", f"{task_id} began before the tasks that it needs were accepted"


def _of_its_contract(facts: Facts, deed: ObservedTurn, turn: Turn) -> Breaches:
    handoff, name, task = deed.handoff, deed.lease_id, facts.listed.get(deed.task_id)
    if handoff.constraints != facts.goal.constraints:
        yield "P5", f"{name} did not get the constraints verbatim"
    terms = (handoff.task_brief, handoff.check, handoff.rubric)
    if task and terms != (task.brief, task.check, task.rubric):
        yield "P5", f"{name} did not get the user's brief, check and rubric"
    given = facts.files_in(facts.terms(turn.view, deed.task_id).writes)
    if wider := {*facts.files_in(handoff.writes)}.difference(given):
        yield "P5", f"{name} may write {sorted(wider)}, which no user gave it"
    if deed.stage == Stage.REVIEW and REASONING in repr((handoff, dict(turn.shared), turn.inbox)):
        yield "P7", f"{name} saw the worker's reasoning"


def _of_its_company(facts: Facts, deed: ObservedTurn) -> Breaches:
    roster, running = facts.roster, [*facts.running.values(), deed]
    is_alone = roster.orchestration and roster.orchestration.why_serial
    lead = roster.coordinator and roster.roles[roster.coordinator]
    busy = [
        each
        for each in running
        if is_alone
        or each.role != roster.coordinator
        or (lead and lead.lane == "worker" and each.task_id != GOAL)
    ]
    if roster.orchestration and [each.role for each in running].count(deed.role) > 1:
        yield "P3", f"the lane of {deed.role} runs two turns at once"
    if len(busy) > facts.limits.max_children:
        yield "P3", f"{len(busy)} turns run at once"
    writing = [each for each in busy if each.stage == Stage.WORK]
    owners = Counter(path for each in writing for path in facts.files_in(each.handoff.writes))
    if shared := [path for path, count in owners.items() if count > 1]:
        yield "P6", f"{deed.lease_id} and another turn both own {shared[0]}"


def at_a_call(facts: Facts, task_id: str, role: str) -> Breaches:
    total, limits = sum(facts.spent.values(), Usage()), facts.limits
    for used, cap in (
        (total.tokens, limits.max_tokens),
        (total.usd, limits.max_usd),
        (facts.spent[task_id].usd, limits.max_task_usd),
        (facts.spent_by[role].usd, limits.max_role_usd.get(role)),
    ):
        if cap and used > dollars(cap):
            yield "P2", f"{used} was spent under a cap of {cap}"


def at_a_wait(facts: Facts, view: StateView, jobs: int) -> Breaches:
    """Near a cap, a lane may be left free so that what is begun can be finished."""
    limits = facts.limits
    is_held_back = limits.max_steps or limits.max_tokens or limits.max_usd or facts.is_told_to_stop
    is_auditing = any(lease.stage == Stage.AUDIT for lease in view.leases.values())
    if jobs < limits.max_children and not (is_held_back or is_auditing):
        begun = {deed.task_id for deed in facts.turns.values()}
        busy = {lease.role for lease in view.leases.values() if facts.roster.orchestration}
        for task in facts.listed.values():
            is_behind = facts.roster.orchestration and facts.roster.reviewers_of(task)
            if (
                limits.with_shares
                or is_behind
                or busy.issuperset([task.role] if task.role else facts.roster.default_workers)
            ):
                continue
            if task.id not in begun and not task.writes and facts.accepted.issuperset(task.after):
                yield "P3", f"{task.id} waits by a free lane"


def at_a_landing(facts: Facts, view: StateView, task_id: str) -> Breaches:
    repository = facts.repository
    new = repository.files(repository.tip)
    old = repository.files(repository.commits[repository.tip].parent or repository.start)
    for path in [path for path in new if new[path] != old.get(path)]:
        if "by a reviewer" in new[path]:
            yield "P7", f"a reviewer's edit of {path} landed"
        if path not in facts.files_in(facts.terms(view, task_id).writes):
            yield "P6", f"{task_id} landed {path}"


def at_an_acceptance(facts: Facts, view: StateView, task_id: str) -> Breaches:
    roster, terms, work = facts.roster, facts.terms(view, task_id), facts.work.get(task_id)
    listed = facts.goal if task_id == GOAL else facts.listed.get(task_id)
    output = as_text(getattr(work and work.returned, "output", ""))
    checked = facts.on_the_branch() if facts.has_workspace else [output]
    if listed and listed.check and not passes(listed.check, *checked):
        yield "P7", f"{task_id} was accepted with a red check"
    is_idle = facts.has_workspace and view.task(task_id).writes and not view.parts(task_id)
    if (
        is_idle
        and task_id != GOAL
        and not view.commit_of(task_id)
        and view.status(task_id) == TaskStatus.ACCEPTED
    ):
        yield "P7", f"{task_id} was accepted, though it changed nothing"
    if work is None:
        if task_id != GOAL or roster.coordinator:
            yield "P7", f"{task_id} was accepted with no work"
        return
    reviewers = roster.reviewers if terms.reviewers is None else terms.reviewers
    gates = [
        gate for role in (work.role, *reviewers) for gate in roster.acting(role, task_id).gates
    ]
    for judge in (*reviewers, *gates, *[A_PERSON] * terms.approval):
        if judge not in work.approvals:
            yield "P7", f"{task_id} was accepted without {getattr(judge, '__name__', judge)}"


def at_an_ending(facts: Facts, view: StateView, result: Result, seconds: float) -> Breaches:
    """Of a session that was not killed, and took so long."""
    limits = facts.limits
    if seconds > limits.max_seconds + 0.01 or len(result.tasks) > view.max_tasks:
        yield "P1", f"it was driven for {seconds} s, and has {len(result.tasks)} tasks"
    if result.reason in ("cancelled", "workspace") and not facts.is_told_to_stop:
        yield "P1", f"it stopped for no good reason: {result.ledger[-1].reason}"
    if (real := sum(facts.spent.values(), Usage())).beyond(result.spend) != Usage():
        yield "P2", f"{real} was spent, which is more than was charged"
    red = [check for check in facts.checks if not passes(check, *facts.on_the_branch())]
    if red and result.status == "done":
        yield "P7", f"it is done, and {red[0]!r} is red on its branch"
    yield from _of_the_ledger(facts, view, result)
    commits = {task.commit for task in result.tasks.values() if task.commit}
    is_landing = any(not lease.is_turn for lease in view.leases.values())  # until the next resume
    if commits != set(facts.repository.history()) and not is_landing:
        yield "P9", "the branch does not have each landing once"


def _of_the_ledger(facts: Facts, view: StateView, result: Result) -> Breaches:
    owed: Counter[tuple[Kind, str | None, str | None]] = Counter()
    for deed in facts.turns.values():
        kinds = [Kind.ASSIGNED]
        if deed.lease_id not in view.leases:
            is_no = isinstance(deed.returned, Verdict) and not deed.returned.approved
            kinds += [Kind.RETURNED, *[Kind.REFUSED] * is_no]
        owed.update((kind, deed.task_id, deed.role) for kind in kinds)
    for kind, task_id, role in owed - Counter((e.kind, e.task_id, e.role) for e in result.ledger):
        yield "P8", f"the ledger lacks an entry: {kind}, {task_id}, {role}"
    charged = sum((entry.usage for entry in result.ledger if entry.usage), Usage())
    if (charged.tokens, charged.usd) != (result.spend.tokens, result.spend.usd):
        yield "P8", f"the ledger's charges come to {charged}, not to the spend"
    if result.ledger[-1].kind.value != result.status.value:
        yield "P8", "the ledger lacks the ending"
    if not all(entry.reason for entry in result.ledger):
        yield "P8", "an entry of the ledger has no reason"
