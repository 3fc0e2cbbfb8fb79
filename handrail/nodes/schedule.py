"""Who gets a lease next. The scheduler finishes before it starts."""

from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property, lru_cache
from itertools import compress, count, takewhile
from operator import attrgetter, itemgetter
from typing import Any

from handrail.errors import plural
from handrail.nodes.clearance import release
from handrail.nodes.mail import inbox_for, take
from handrail.nodes.phases import note_phase
from handrail.nodes.staffing import Staff
from handrail.state import GOAL, Json, Kind, Lease, Planned, Progress, Reason, Roster, Stage
from handrail.state.draft import Draft
from handrail.state.reached import SPARE_TRIES, budget_cap, is_metered_review, share_cap, time_cap
from handrail.state.scopes import GlobIndex
from handrail.state.spend import dollars

# With every peer busy, how far to look for a task that names the elected coordinator.
_LOOK_AHEAD = 100
_RUNS_AT_ONCE = 8


class Urgency(IntEnum):
    LANDING = 0
    """And the goal's own turn: neither waits for a lane."""
    REVIEW = 1
    REWORK = 2
    FRESH = 3


def queue_item(planned: Planned, progress: Progress) -> list[Any]:
    """A task's place in the queue. Landings keep the order in which their work was done."""
    task = planned.task
    if progress.stage == Stage.LAND or task.id == GOAL:
        return [Urgency.LANDING.value, progress.work or 0, task.id]
    if progress.stage == Stage.REVIEW:
        urgency = Urgency.REVIEW
    else:
        urgency = Urgency.REWORK if progress.leases else Urgency.FRESH
    return [urgency.value, -task.priority, -planned.path, planned.order, task.id]


class _Writes:
    """The `writes` of all of a run's tasks, indexed once for all the passes over its queue."""

    def __init__(self, tasks: dict[str, Json]) -> None:
        self.tasks = tasks  # while it is held, no reducer changes it or reuses its id
        self.of = {name: planned["task"].get("writes", ()) for name, planned in tasks.items()}
        index = GlobIndex(glob for writes in self.of.values() for glob in writes)
        self.overlapping = lru_cache(256)(lambda name: frozenset(index.overlapping(self.of[name])))


_known: dict[int, _Writes] = {}


class Scheduler:
    """One pass over the queue, granting what the lanes, the scopes and the budget allow."""

    def __init__(self, draft: Draft, roster: Roster) -> None:
        self._draft, self._roster = draft, roster
        self._queue = draft.queue()
        self._leases = draft.held
        self._busy = sum(lease.takes_lane for lease in self._leases)
        self._owners: set[str] = set()
        self._taken: set[str] = set()
        """The globs that overlap the `writes` of those owners."""
        self._steps = draft.spend.steps
        queued = takewhile(lambda item: item[0] != Urgency.FRESH, self._queue)
        self._waiting = [item[-1] for item in queued]
        self._begun = {lease.task_id for lease in self._leases if lease.task_id} | {*self._waiting}
        self._staff = Staff(draft, roster, self._waiting)

    def assign(self) -> None:
        if self._draft.arrival.is_stopping or time_cap(self._draft) or self._holds(Stage.AUDIT):
            return
        if self._roster.orchestration and not self._draft.state["step"]:
            # The others get only the lanes that the peers have no work for.
            peers = self._roster.contract(self._draft.limits).peer_lanes
            self._staff.defer(self._roster.roles.keys() - peers)
            self._serve()
            self._staff.defer(set())
            self._queue = self._draft.queue()
        self._serve()
        if not self._leases and self._draft.is_audit_due:
            self._record(Lease(id=f"audit-{self._draft.now}", stage=Stage.AUDIT, since=0))

    def _serve(self) -> None:
        has_room = self._has_room()
        for place, item in self._worth_a_look():
            urgency, task_id = item[0], item[-1]
            if urgency != Urgency.LANDING and not has_room:
                break
            if urgency == Urgency.FRESH and not self._staff.can_start(task_id):
                if place == len(self._waiting) + _LOOK_AHEAD and not self._staff.has_a_taker:
                    break
                continue
            if self._scope_is_taken(task_id):
                continue
            if urgency == Urgency.FRESH and not self._can_finish_another(task_id):
                break
            if self._may_go(lease := self._next_lease(task_id)):
                self._draft.dequeue(item)
                self._grant(lease)
                has_room = self._has_room()

    def _worth_a_look(self) -> Iterator[tuple[int, list[Any]]]:
        """One shared file can hold up the whole queue, so its far end is sifted in bulk."""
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
    def _writes(self) -> _Writes:
        tasks = self._draft.state["tasks"]
        if (writes := _known.get(id(tasks))) is None:
            if len(_known) >= _RUNS_AT_ONCE:
                _known.clear()
            writes = _known[id(tasks)] = _Writes(tasks)
        return writes

    def _holds(self, stage: Stage) -> bool:
        return stage in map(attrgetter("stage"), self._leases)

    def _turns(self) -> list[Lease]:
        return [lease for lease in self._leases if lease.is_turn]

    def _has_room(self) -> bool:
        return self._busy < self._draft.limits.max_children and self._steps < self._draft.max_steps

    def _next_lease(self, task_id: str) -> Lease:
        """A task's messages are read before it goes on. Its own worker reads them at work."""
        draft = self._draft
        progress = draft.progress(task_id)
        stage, role = progress.stage, progress.role or draft.task(task_id).role or ""
        if woken := draft.to_wake(task_id):
            stage, role = Stage.WORK if woken == role else Stage.MESSAGE, woken
        elif stage == Stage.REVIEW:
            role = progress.reviewers[0]
        elif stage == Stage.WORK:
            role = self._staff.worker_for(task_id, progress)
        is_turn = bool(role) and stage != Stage.LAND
        return Lease(
            id=f"{task_id}/{progress.leases + 1}",
            stage=stage,
            task_id=task_id,
            role=role,
            takes_lane=is_turn and self._roster.takes_lane(role, task_id),
            inbox=inbox_for(draft, task_id, role) if is_turn else [],
            since=draft.now + 1,
        )

    def _may_go(self, lease: Lease) -> bool:
        draft = self._draft
        if not lease.is_turn:
            return not self._holds(Stage.LAND)
        if self._steps >= draft.max_steps or (lease.takes_lane and not self._has_room()):
            return False
        progress = draft.progress(lease.task_id)
        if not self._staff.may_take(lease.role, progress):
            return False
        if progress.starved:
            # Alone, it either gets through or shows that the budget really is too small.
            rivals = self._turns()
            if progress.starved.cap == "max_role_usd":
                has_share = lease.role in draft.limits.max_role_usd
                rivals = [each for each in rivals if has_share and each.role == lease.role]
            return not rivals and not budget_cap(draft, progress.needs)
        is_review = lease.stage == Stage.REVIEW
        return not budget_cap(draft) or (is_review and is_metered_review(progress, self._roster))

    def _scope_is_taken(self, task_id: str) -> bool:
        draft = self._draft
        writes = draft.state["tasks"][task_id]["task"].get("writes")
        if not writes or (task_id in self._begun and draft.progress(task_id).owns):
            return False
        if self._taken.isdisjoint(writes):
            for other in {*self._begun, *draft.parked()} - self._owners:
                if draft.progress(other).owns and draft.task(other).writes:
                    self._owners.add(other)
                    self._taken |= self._writes.overlapping(other)
        return not self._taken.isdisjoint(writes)

    def _can_finish_another(self, task_id: str) -> bool:
        """Whether the budget should cover a fresh task on top of all that are begun."""
        draft = self._draft
        caps = (draft.progress(name).starved for name in self._waiting)
        starved = sum(each.cap != "max_role_usd" for each in caps if each)
        if budget_cap(draft) or starved >= draft.limits.max_children + SPARE_TRIES:
            return False
        going = self._begun - self._staff.stuck
        return not going or (self._steps_suffice([task_id, *going]) and self._money_suffices(going))

    def _steps_suffice(self, tasks: list[str]) -> bool:
        free = self._draft.max_steps - self._steps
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
        """Each begun task, and the fresh one, is expected to cost the mean of those closed."""
        draft = self._draft
        closed = draft.state["closed"] + draft.writes.get("closed", 0)
        for unit, cap in (("tokens", draft.limits.max_tokens), ("usd", draft.limits.max_usd)):
            if cap is None:
                continue
            if closed <= 0:  # only one wave goes blind, which a contract's lanes would not ensure
                return not self._roster.orchestration or len(going) < draft.limits.max_children
            spent = getattr(draft.spend, unit)
            if spent + (1 + len(going)) * spent / closed < cap:  # ample, whatever each has spent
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
        progress = draft.progress(task_id)
        release(draft, lease)
        reason = Reason(
            lease.stage.value,
            f"{lease.stage}, attempt {progress.attempt}",
            attempt=progress.attempt,
        )
        if draft.to_wake(task_id):
            draft.patch(task_id, handoffs=progress.handoffs + 1)
            reason = Reason(
                "woken",
                f"woken by {plural(len(lease.inbox), 'message')}",
                messages=len(lease.inbox),
            )
        if lease.stage == Stage.WORK:
            if progress.role != lease.role:
                draft.patch(task_id, role=lease.role or None, has_attempted=False)
            draft.patch(task_id, stage=Stage.WORK, reviewers=[])
        take(draft, lease)
        draft.patch(task_id, leases=progress.leases + 1, owns=True, starved=None)
        is_new = task_id not in self._begun
        self._begun.add(task_id)
        self._record(lease)
        if lease.is_turn:
            self._steps += 1
            draft.merge("spend", {"steps": self._steps})
            tally = draft.tally(lease.role)
            if tally.starved and not share_cap(draft, lease.role, tally.needs):  # it was raised
                draft.set_tally(lease.role, starved=0, needs=0)
            draft.set_tally(lease.role, steps=tally.steps + 1)
            self._staff.engage(lease, is_new=is_new)
            note_phase(draft, self._roster, lease)
            draft.log(Kind.ASSIGNED, reason, task_id, lease.role)

    def _record(self, lease: Lease) -> None:
        self._leases.append(lease)
        self._busy += lease.takes_lane
        self._draft.merge("leases", {lease.id: lease.to_json()})
