"""Which roles may take a turn now: each has its share and, under a contract, one lane."""

from collections import Counter

from handrail.state import GOAL, Lease, Progress, Roster, Stage
from handrail.state.draft import Draft
from handrail.state.reached import share_cap


class Staff:
    """`waiting` are the tasks that are begun, and queued."""

    def __init__(self, draft: Draft, roster: Roster, waiting: list[str]) -> None:
        self._draft, self._roster = draft, roster
        self._is_rationed = bool(roster.orchestration or draft.limits.with_shares)
        self._spent = {role for role in draft.limits.with_shares if share_cap(draft, role)}
        self._engaged: set[str] = set()
        self._deferred: set[str] = set()
        self._owed: Counter[str] = Counter()
        """By reviewer, the reviews that begun tasks have yet to start."""
        self._answers: dict[tuple[str | None, ...], bool] = {}
        self.stuck: set[str] = set()
        """The waiting tasks that can go no further until a share is raised."""
        held = draft.held
        self._working = Counter(lease.role for lease in held if _is_at_work(lease))
        if not self._is_rationed:
            return
        for task_id in waiting:
            self._owe(task_id, progress := draft.progress(task_id))
            if self._is_short(self._next_role(task_id, progress), progress):
                self.stuck.add(task_id)
        for lease in held:
            self._ration(lease, is_new=True)

    def engage(self, lease: Lease, *, is_new: bool) -> None:
        """`is_new` unless its task was among the waiting."""
        self._working[lease.role] += _is_at_work(lease)
        if self._is_rationed:
            self._ration(lease, is_new=is_new)

    def _ration(self, lease: Lease, *, is_new: bool) -> None:
        if not lease.is_turn:
            return
        self._answers.clear()
        if is_new:
            self._owe(lease.task_id, self._draft.progress(lease.task_id))
        self._owed[lease.role] -= lease.stage == Stage.REVIEW
        if self._roster.orchestration and not lease.is_checking:
            self._engaged.add(lease.role)
        if share_cap(self._draft, lease.role):
            self._spent.add(lease.role)

    def defer(self, roles: set[str]) -> None:
        self._deferred = roles
        self._answers.clear()

    @property
    def has_a_taker(self) -> bool:
        return any(map(self._is_free, self._roster.takers))

    def may_take(self, role: str, progress: Progress) -> bool:
        return self._is_free(role) and not self._is_short(role, progress)

    def can_start(self, task_id: str) -> bool:
        """Of a fresh task. It is asked of the whole queue, so it parses nothing."""
        task = self._draft.state["tasks"][task_id]["task"]
        worker, *reviewers = key = task.get("role"), *task.get("reviewers", self._roster.reviewers)
        if key not in self._answers:
            has_worker = any(map(self._is_free, [worker] if worker else self._roster.takers))
            self._answers[key] = has_worker and all(map(self._can_review_another, reviewers))
        return self._answers[key]

    def worker_for(self, task_id: str, progress: Progress) -> str:
        """The one that has it. A task that could be anyone's moves on from a spent share."""
        named, takers = self._draft.task(task_id).role, self._roster.takers
        role = progress.role or named or ""
        is_anyones = task_id != GOAL and not named and progress.transfer is None
        if is_anyones and (not role or self._is_short(role, progress)):
            able = [each for each in takers if not self._is_short(each, progress)]
            free = filter(self._is_free, able)
            return min(free, key=self._load, default=(able or [role or takers[0]])[0])
        return role

    def _next_role(self, task_id: str, progress: Progress) -> str:
        is_at_work = progress.stage == Stage.WORK and not self._draft.to_wake(task_id)
        return self.worker_for(task_id, progress) if is_at_work else self._draft.next_role(task_id)

    def _is_free(self, role: str) -> bool:
        return not (role in self._spent or role in self._engaged or role in self._deferred)

    def _is_short(self, role: str, progress: Progress) -> bool:
        if progress.starved:
            return bool(share_cap(self._draft, role, progress.needs.usd))
        return role in self._spent

    def _owe(self, task_id: str, progress: Progress) -> None:
        if progress.stage == Stage.WORK:
            self._owed.update(self._roster.reviewers_of(self._draft.task(task_id)))
        self._owed.update(progress.reviewers)

    def _can_review_another(self, reviewer: str) -> bool:
        """Work that piles up before a reviewer's one lane, or past its share, finishes nothing."""
        limits, owed = self._draft.limits, self._owed[reviewer]
        if self._roster.orchestration and owed >= 2 * limits.max_children:
            return False
        steps = limits.max_role_steps.get(reviewer)
        has_steps = not steps or self._draft.tally(reviewer).steps + owed < steps
        return has_steps and reviewer not in self._spent

    def _load(self, role: str) -> int:
        """Under a contract the roles take turns, so that a deferred one gets to work."""
        return self._draft.tally(role).steps if self._roster.orchestration else self._working[role]


def _is_at_work(lease: Lease) -> bool:
    return lease.stage == Stage.WORK and not lease.is_checking
