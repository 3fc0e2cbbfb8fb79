"""Which roles may take a turn now: each has its share and, under a contract, one lane."""

from collections import Counter

from handrail.nodes.draft import Draft
from handrail.nodes.limits import share_cap
from handrail.state import GOAL, Lease, Progress, Roster, Stage


class Staff:
    def __init__(self, draft: Draft, roster: Roster) -> None:
        self._draft, self._roster = draft, roster
        self._working: Counter[str] = Counter()
        self._spent = {role for role in draft.limits.with_shares if share_cap(draft, role)}
        self._engaged: set[str] = set()
        self.deferred: set[str] = set()
        """Those that are passed over for now."""
        for lease in draft.leases.values():
            self.engage(lease)

    def engage(self, lease: Lease) -> None:
        self._working[lease.role] += lease.stage == Stage.WORK
        if self._roster.orchestration and lease.is_turn:
            self._engaged.add(lease.role)
        if share_cap(self._draft, lease.role):
            self._spent.add(lease.role)

    def is_free(self, role: str) -> bool:
        return not (role in self._spent or role in self._engaged or role in self.deferred)

    def can_start(self, task_id: str) -> bool:
        """Of a fresh task. It is asked of the whole queue, so it parses nothing."""
        if not (self._spent or self._engaged or self.deferred):
            return True
        task = self._draft.state["tasks"][task_id]["task"]
        workers = [task["role"]] if "role" in task else self._roster.takers
        reviewers = task.get("reviewers", self._roster.reviewers)
        return any(map(self.is_free, workers)) and self._spent.isdisjoint(reviewers)

    def worker_for(self, task_id: str, progress: Progress) -> str:
        """The one that has it. A task that could be anyone's moves on from a spent share."""
        named = self._draft.task(task_id).role
        role = progress.role or named or ""
        is_anyones = task_id != GOAL and not named and progress.transfer is None
        if is_anyones and (not role or role in self._spent):
            free = filter(self.is_free, self._roster.takers)
            return min(free, key=self._load, default=role or self._roster.takers[0])
        return role

    def _load(self, role: str) -> int:
        """Under a contract the roles take turns, so that a deferred one gets to work."""
        return self._draft.tally(role).steps if self._roster.orchestration else self._working[role]
