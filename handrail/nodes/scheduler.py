"""Which tasks get a lease next, and which role gets each turn."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import compress, count, takewhile
from operator import itemgetter

from handrail.errors import plural
from handrail.models import GOAL, Kind, Lease, Phase, Progress, Reason, Stage
from handrail.models.globs import GlobIndex
from handrail.models.spend import dollars
from handrail.nodes.advance import release_handoff
from handrail.rules.caps import (
    SPARE_TRIES,
    CapScope,
    budget_cap,
    is_metered_review,
    reached,
    share_cap,
    time_cap,
)
from handrail.rules.claims import is_held_back
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.rules.sync import is_sync_ready, next_to_sync
from handrail.state import Draft, Roster
from handrail.state.stored import LeaseJson, PlannedJson, QueueItem, Urgency

# With every other worker busy, how far to look for a task that names the elected coordinator.
_LOOK_AHEAD = 100


class Scheduler:
    """One pass over the queue, which grants what the lanes, the files and the caps allow."""

    def __init__(self, draft: Draft, roster: Roster, writes_index: "WritesIndex") -> None:
        self._draft, self._roster, self._writes_index = draft, roster, writes_index
        self._queue = draft.queue()
        self._leases = draft.open_leases()
        self._busy_lanes = sum(lease.get("takes_lane", False) for lease in self._leases)
        self._owners: set[str] = set()
        self._taken: set[str] = set()
        """The globs that overlap the `writes` of those owners."""
        queued = takewhile(lambda item: item[0] != Urgency.FRESH, self._queue)
        self._waiting = [item[-1] for item in queued]
        """The tasks that have begun, and are queued for their next lease."""
        self._begun = {each["task_id"] for each in self._leases if "task_id" in each}
        self._begun.update(self._waiting)
        self._roles = Availability(draft, roster, self._waiting, self._leases)

    def assign(self) -> None:
        draft = self._draft
        if draft.event.is_stopping or time_cap(draft) or self._has_lease_for(Stage.AUDIT):
            return
        if self._roster.orchestration and not draft.state["step"]:
            # At the start, deferred roles get only the lanes that the peers have no work for.
            peers = self._roster.contract(draft.limits).peer_lanes
            self._roles.defer(self._roster.roles.keys() - peers)
            self._serve_queue()
            self._roles.defer(set())
            self._queue = draft.queue()
        self._serve_queue()
        if not self._leases and (draft.is_audit_due or is_sync_ready(draft)):
            draft.grant(Lease(id=f"audit-{draft.now}", stage=Stage.AUDIT, since=0))

    def _serve_queue(self) -> None:
        has_room = self._has_room()
        for place, item in self._candidates():
            urgency, task_id = item[0], item[-1]
            if urgency != Urgency.LANDING and not has_room:
                break
            if self._next_to_sync not in (None, task_id):
                continue
            if urgency == Urgency.FRESH and not self._roles.can_start(task_id):
                if place == len(self._waiting) + _LOOK_AHEAD and not self._roles.has_free_worker:
                    break
                continue
            if not self._next_to_sync and self._are_files_taken(task_id):
                continue
            if urgency == Urgency.FRESH and not self._can_finish_another(task_id):
                break
            if self._may_start(lease := self._next_lease(task_id)):
                self._draft.dequeue(item)
                self._grant(lease)
                has_room = self._has_room()

    def _candidates(self) -> Iterator[tuple[int, QueueItem]]:
        """One file can hold up the whole queue, so filter its far end without a Python loop."""
        near = len(self._waiting) + _LOOK_AHEAD + 1
        yield from enumerate(self._queue[:near])
        far = self._queue[near:]
        places = zip(count(near), far)
        if self._taken:
            writes = map(self._writes.of.__getitem__, map(itemgetter(-1), far))
            yield from compress(places, map(self._taken.isdisjoint, writes))
        else:
            yield from places

    @cached_property
    def _next_to_sync(self) -> str | None:
        return next_to_sync(self._draft)

    @cached_property
    def _writes(self) -> "_Writes":
        return self._writes_index.of(self._draft.state["tasks"])

    def _has_lease_for(self, stage: Stage) -> bool:
        return stage.value in map(itemgetter("stage"), self._leases)

    def _turns(self) -> list[Lease]:
        return [lease for lease in map(Lease.model_validate, self._leases) if lease.is_turn]

    def _has_room(self) -> bool:
        has_lane = self._busy_lanes < self._draft.limits.max_children
        return has_lane and not reached(self._draft, CapScope.RUN)

    def _next_lease(self, task_id: str) -> Lease:
        """A task's messages are read before it goes on. Its own worker reads them as it works."""
        draft = self._draft
        progress = draft.progress(task_id)
        stage, role = progress.stage, progress.role or draft.task(task_id).role or ""
        if woken := draft.to_wake(task_id):
            stage, role = Stage.WORK if woken == role else Stage.MESSAGE, woken
        elif stage == Stage.REVIEW:
            role = progress.reviewers[0]
        elif stage == Stage.WORK:
            role = self._roles.worker_for(task_id, progress)
        is_turn = bool(role) and stage != Stage.LAND
        # What the coordinator wrote belongs to no one task, so the role's next turn takes it too.
        mail = {*draft.mail(GOAL), *draft.mail(task_id)} if is_turn else set()
        return Lease(
            id=f"{task_id}/{progress.leases + 1}",
            stage=stage,
            task_id=task_id,
            role=role,
            takes_lane=is_turn and self._roster.takes_lane(role, task_id),
            inbox=sorted(message for message in mail if message.to == role),
            since=draft.now + 1,
        )

    def _may_start(self, lease: Lease) -> bool:
        draft = self._draft
        if not lease.is_turn:
            return not (self._has_lease_for(Stage.LAND) or self._is_held_back(lease.task_id))
        if not self._has_room() if lease.takes_lane else reached(draft, CapScope.RUN):
            return False
        progress = draft.progress(lease.task_id)
        if not self._roles.may_take(lease.role, progress):
            return False
        if progress.claims and lease.stage == Stage.WORK and self._is_held_back(lease.task_id):
            return False
        if progress.starved:
            # Run it alone. Then it either gets through, or shows that the budget is too small.
            rivals = self._turns()
            if progress.starved.cap == "max_role_usd":
                has_share = lease.role in draft.limits.max_role_usd
                rivals = [each for each in rivals if has_share and each.role == lease.role]
            return not rivals and not budget_cap(draft, progress.needs)
        is_review = lease.stage == Stage.REVIEW
        return not budget_cap(draft) or (is_review and is_metered_review(progress, self._roster))

    def _is_held_back(self, task_id: str) -> bool:
        draft, is_syncing = self._draft, bool(self._next_to_sync)
        return not is_syncing and is_held_back(draft, task_id, self._leases, self._queue)

    def _are_files_taken(self, task_id: str) -> bool:
        """Whether another task owns a file that this task's `writes` could cover."""
        draft = self._draft
        writes = draft.state["tasks"][task_id]["task"].get("writes")
        if not writes or (task_id in self._begun and draft.progress(task_id).owns):
            return False
        if self._taken.isdisjoint(writes):
            for other in {*self._begun, *draft.waiting_tasks()} - self._owners:
                if self._writes.of[other] and draft.progress(other).owns:
                    self._owners.add(other)
                    self._taken |= self._writes.overlapping(other)
        return not self._taken.isdisjoint(writes)

    def _can_finish_another(self, task_id: str) -> bool:
        """Whether the budget should cover a new task on top of all those that have begun."""
        draft = self._draft
        caps = (draft.progress(name).starved for name in self._waiting)
        starved = sum(each.cap != "max_role_usd" for each in caps if each)
        if budget_cap(draft) or starved >= draft.limits.max_children + SPARE_TRIES:
            return False
        going = self._begun - self._roles.stuck
        return not going or (self._steps_suffice([task_id, *going]) and self._money_suffices(going))

    def _steps_suffice(self, tasks: list[str]) -> bool:
        free = self._draft.max_steps - self._draft.spend.steps
        if len(tasks) * (1 + len(self._roster.reviewers)) <= free:
            return True
        running = {lease.task_id for lease in self._turns()}
        return sum(map(self._turns_to_finish, tasks)) - len(running) <= free

    def _turns_to_finish(self, task_id: str) -> int:
        progress = self._draft.progress(task_id)
        if progress.stage == Stage.WORK:
            return 1 + len(self._roster.reviewers_of(self._draft.task(task_id)))
        return len(progress.reviewers)

    def _money_suffices(self, going: set[str]) -> bool:
        """Expect each begun task, and the new one, to cost the mean of the closed tasks."""
        draft = self._draft
        closed = draft.state["closed"] + draft.writes.get("closed", 0)
        for unit, cap in (("tokens", draft.limits.max_tokens), ("usd", draft.limits.max_usd)):
            if cap is None:
                continue
            if closed <= 0:  # there is no mean yet, so start no more tasks than there are lanes
                return not self._roster.orchestration or len(going) < draft.limits.max_children
            spent = getattr(draft.spend, unit)
            if spent + (1 + len(going)) * spent / closed < cap:  # enough, whatever each has spent
                continue
            so_far = {
                name: getattr(draft.progress(name).spent, unit) for name in sorted(self._begun)
            }
            mean = (spent - sum(so_far.values())) / closed
            to_come = sum(max(mean - so_far[name], 0) for name in sorted(going))
            if dollars(spent + mean + to_come) > cap:
                return False
        return True

    def _grant(self, lease: Lease) -> None:
        draft, task_id = self._draft, lease.task_id
        progress, messages = draft.progress(task_id), len(lease.inbox)
        release_handoff(draft, lease)
        text = f"{lease.stage}, attempt {progress.attempt}"
        reason = Reason(lease.stage.value, text, attempt=progress.attempt)
        if draft.to_wake(task_id):
            draft.patch(task_id, handoffs=progress.handoffs + 1)
            reason = Reason("woken", f"woken by {plural(messages, 'message')}", messages=messages)
        if lease.stage == Stage.WORK and progress.role != lease.role:
            draft.patch(task_id, role=lease.role or None, has_attempted=False)
            draft.patch(task_id, first_attempt=progress.attempt)
        if lease.stage == Stage.WORK:  # a message may wake a worker whose work is in review
            transition(draft, task_id, TaskEvent.SEND_BACK, reviewers=[])
        for owner in (GOAL, task_id) if lease.inbox else ():
            draft.set_mail(owner, [each for each in draft.mail(owner) if each not in lease.inbox])
        draft.patch(task_id, leases=progress.leases + 1, owns=True, starved=None)
        usage = draft.role_usage(lease.role)
        if lease.is_turn and usage.starved and not share_cap(draft, lease.role, usage.needs):
            draft.set_role_usage(lease.role, starved=0, needs=0)  # its share has been raised
        draft.grant(lease)
        self._leases.append(draft.writes["leases"][lease.id])
        self._busy_lanes += lease.takes_lane
        if lease.is_turn:
            self._roles.engage(lease, is_new=task_id not in self._begun)
            if self._roster.orchestration and self._roster.coordinator:
                is_review = task_id == GOAL and draft.task_ids
                enter_phase(draft, Phase.REVIEW if is_review else Phase.ORCHESTRATION)
            draft.log(Kind.ASSIGNED, reason, task_id, lease.role)
        self._begun.add(task_id)


def enter_phase(draft: Draft, phase: Phase) -> None:
    """Log a phase of the orchestration contract, unless the run is in it already."""
    if phase != draft.writes.get("contract_phase", draft.contract_phase):
        draft.writes["contract_phase"] = phase.value
        draft.log(Kind.PHASE, Reason(phase.value, phase.value))


class _Writes:
    def __init__(self, tasks: Mapping[str, PlannedJson]) -> None:
        self.tasks = tasks
        self.of = {name: planned["task"].get("writes", []) for name, planned in tasks.items()}
        index = GlobIndex(glob for writes in self.of.values() for glob in writes)
        self.overlapping = lru_cache(256)(lambda name: frozenset(index.overlapping(self.of[name])))


class WritesIndex:
    """An index of all tasks' `writes`. The orchestrator keeps it for as long as the tasks stay."""

    def __init__(self) -> None:
        self._latest = _Writes({})

    def of(self, tasks: Mapping[str, PlannedJson]) -> _Writes:
        if (writes := self._latest).tasks is not tasks:
            writes = self._latest = _Writes(tasks)
        return writes


class Availability:
    """Which roles may take a turn now.

    A role may have a share of the turns or dollars. With `orchestration`, it also takes only one
    turn at a time.
    """

    def __init__(
        self, draft: Draft, roster: Roster, waiting: list[str], leases: list[LeaseJson]
    ) -> None:
        self._draft, self._roster = draft, roster
        self._is_limited = bool(roster.orchestration or draft.limits.roles_with_shares)
        self._spent = {role for role in draft.limits.roles_with_shares if share_cap(draft, role)}
        self._engaged: set[str] = set()
        self._deferred: set[str] = set()
        self._reviews_due: Counter[str] = Counter()
        """By reviewer, the reviews that begun tasks have not started yet."""
        self._can_start: dict[tuple[str | None, ...], bool] = {}
        self._working = Counter(
            lease.get("role", "")
            for lease in leases
            if lease["stage"] == "work" and not lease.get("is_checking")
        )
        self.stuck: set[str] = set()
        """The waiting tasks that can go no further until a share is raised."""
        if not self._is_limited:
            return
        for task_id in waiting:
            self._expect_reviews(task_id, progress := draft.progress(task_id))
            if self._lacks_share(self._next_role(task_id, progress), progress):
                self.stuck.add(task_id)
        for lease in map(Lease.model_validate, leases):
            self._count(lease, is_new=True)

    def engage(self, lease: Lease, *, is_new: bool) -> None:
        """Count a turn that was just granted. `is_new` is false if its task was waiting."""
        self._working[lease.role] += lease.stage == Stage.WORK
        if self._is_limited:
            self._count(lease, is_new=is_new)

    def defer(self, roles: set[str]) -> None:
        self._deferred = roles
        self._can_start.clear()

    @property
    def has_free_worker(self) -> bool:
        return any(map(self._is_free, self._roster.default_workers))

    def may_take(self, role: str, progress: Progress) -> bool:
        return self._is_free(role) and not self._lacks_share(role, progress)

    def can_start(self, task_id: str) -> bool:
        """Whether a new task has a worker and reviewers. It parses nothing, as queues are long."""
        task, roster = self._draft.state["tasks"][task_id]["task"], self._roster
        worker, reviewers = task.get("role"), task.get("reviewers", roster.reviewers)
        if (key := (worker, *reviewers)) not in self._can_start:
            has_worker = self._is_free(worker) if worker else self.has_free_worker
            self._can_start[key] = has_worker and all(map(self._can_review_another, reviewers))
        return self._can_start[key]

    def worker_for(self, task_id: str, progress: Progress) -> str:
        """Give the task's worker. A task that names none leaves a worker whose share is spent.

        A task that was escalated stays, as the other workers have failed at it or would.
        """
        named, workers = self._draft.task(task_id).role, self._roster.default_workers
        role = progress.role or named or ""
        is_for_anyone = task_id != GOAL and not named and progress.transfer is None
        must_leave = not progress.escalated_by and self._lacks_share(role, progress)
        if is_for_anyone and (not role or must_leave):
            able = [each for each in workers if not self._lacks_share(each, progress)]
            free = filter(self._is_free, able)
            return min(free, key=self._load, default=(able or [role or workers[0]])[0])
        return role

    def _count(self, lease: Lease, *, is_new: bool) -> None:
        if not lease.is_turn:
            return
        self._can_start.clear()
        if is_new:
            self._expect_reviews(lease.task_id, self._draft.progress(lease.task_id))
        self._reviews_due[lease.role] -= lease.stage == Stage.REVIEW
        if self._roster.orchestration and not lease.is_checking:
            self._engaged.add(lease.role)
        if share_cap(self._draft, lease.role):
            self._spent.add(lease.role)

    def _next_role(self, task_id: str, progress: Progress) -> str:
        is_working = progress.stage == Stage.WORK and not self._draft.to_wake(task_id)
        return self.worker_for(task_id, progress) if is_working else self._draft.next_role(task_id)

    def _is_free(self, role: str) -> bool:
        return not (role in self._spent or role in self._engaged or role in self._deferred)

    def _lacks_share(self, role: str, progress: Progress) -> bool:
        if progress.starved:
            return bool(share_cap(self._draft, role, progress.needs.usd))
        return role in self._spent

    def _expect_reviews(self, task_id: str, progress: Progress) -> None:
        if progress.stage == Stage.WORK:
            self._reviews_due.update(self._roster.reviewers_of(self._draft.task(task_id)))
        self._reviews_due.update(progress.reviewers)

    def _can_review_another(self, reviewer: str) -> bool:
        """Start no work that would only queue for this reviewer, or that its share cannot cover."""
        limits, due = self._draft.limits, self._reviews_due[reviewer]
        if self._roster.orchestration and due >= 2 * limits.max_children:
            return False
        steps = limits.max_role_steps.get(reviewer)
        has_steps = not steps or self._draft.role_usage(reviewer).steps + due < steps
        return has_steps and reviewer not in self._spent

    def _load(self, role: str) -> int:
        """With `orchestration`, go by turns taken, so that a deferred role gets to work too."""
        if self._roster.orchestration:
            return self._draft.role_usage(role).steps
        return self._working[role]
