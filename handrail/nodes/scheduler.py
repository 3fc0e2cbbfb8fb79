"""Who gets a lease next. Tasks that are under way go before new ones."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import compress, count, takewhile
from operator import attrgetter, itemgetter
from typing import Any

from handrail.errors import plural
from handrail.models import GOAL, Entry, Json, Kind, Lease, Phase, Progress, Reason, Stage
from handrail.models.globs import GlobIndex
from handrail.models.handoff import MessageRef
from handrail.models.spend import dollars
from handrail.nodes.advance import release
from handrail.nodes.queue import Urgency
from handrail.rules.caps import SPARE_TRIES, budget_cap, is_metered_review, share_cap, time_cap
from handrail.state import Draft, Roster

# With every peer busy, how far to look for a task that names the elected coordinator.
_LOOK_AHEAD = 100
_RUNS_AT_ONCE = 8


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
        self._availability = Availability(draft, roster, self._waiting)

    def assign(self) -> None:
        if self._draft.event.is_stopping or time_cap(self._draft) or self._holds(Stage.AUDIT):
            return
        if self._roster.orchestration and not self._draft.state["step"]:
            # The others get only the lanes that the peers have no work for.
            peers = self._roster.contract(self._draft.limits).peer_lanes
            self._availability.defer(self._roster.roles.keys() - peers)
            self._serve()
            self._availability.defer(set())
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
            if urgency == Urgency.FRESH and not self._availability.can_start(task_id):
                if (
                    place == len(self._waiting) + _LOOK_AHEAD
                    and not self._availability.has_free_worker
                ):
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
            role = self._availability.worker_for(task_id, progress)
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
        if not self._availability.may_take(lease.role, progress):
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
        going = self._begun - self._availability.stuck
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
            role_usage = draft.role_usage(lease.role)
            if role_usage.starved and not share_cap(
                draft, lease.role, role_usage.needs
            ):  # it was raised
                draft.set_role_usage(lease.role, starved=0, needs=0)
            draft.set_role_usage(lease.role, steps=role_usage.steps + 1)
            self._availability.engage(lease, is_new=is_new)
            note_phase(draft, self._roster, lease)
            draft.log(Kind.ASSIGNED, reason, task_id, lease.role)

    def _record(self, lease: Lease) -> None:
        self._leases.append(lease)
        self._busy += lease.takes_lane
        self._draft.merge("leases", {lease.id: lease.to_json()})


class Availability:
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
    def has_free_worker(self) -> bool:
        return any(map(self._is_free, self._roster.default_workers))

    def may_take(self, role: str, progress: Progress) -> bool:
        return self._is_free(role) and not self._is_short(role, progress)

    def can_start(self, task_id: str) -> bool:
        """Of a fresh task. It is asked of the whole queue, so it parses nothing."""
        task = self._draft.state["tasks"][task_id]["task"]
        worker, *reviewers = key = task.get("role"), *task.get("reviewers", self._roster.reviewers)
        if key not in self._answers:
            has_worker = any(
                map(self._is_free, [worker] if worker else self._roster.default_workers)
            )
            self._answers[key] = has_worker and all(map(self._can_review_another, reviewers))
        return self._answers[key]

    def worker_for(self, task_id: str, progress: Progress) -> str:
        """The one that has it. A task that could be anyone's moves on from a spent share."""
        named, default_workers = self._draft.task(task_id).role, self._roster.default_workers
        role = progress.role or named or ""
        is_anyones = task_id != GOAL and not named and progress.transfer is None
        if is_anyones and (not role or self._is_short(role, progress)):
            able = [each for each in default_workers if not self._is_short(each, progress)]
            free = filter(self._is_free, able)
            return min(free, key=self._load, default=(able or [role or default_workers[0]])[0])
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
        has_steps = not steps or self._draft.role_usage(reviewer).steps + owed < steps
        return has_steps and reviewer not in self._spent

    def _load(self, role: str) -> int:
        """Under a contract the roles take turns, so that a deferred one gets to work."""
        return (
            self._draft.role_usage(role).steps
            if self._roster.orchestration
            else self._working[role]
        )


def _is_at_work(lease: Lease) -> bool:
    return lease.stage == Stage.WORK and not lease.is_checking


def inbox_for(draft: Draft, task_id: str, role: str) -> list[MessageRef]:
    """What the coordinator wrote belongs to no one task, so the role's next turn takes it too."""
    waiting = {*draft.mail(GOAL), *draft.mail(task_id)}
    return sorted(posted for posted in waiting if posted.to == role)


def take(draft: Draft, lease: Lease) -> None:
    for task_id in (GOAL, lease.task_id) if lease.inbox else ():
        draft.set_mail(task_id, [each for each in draft.mail(task_id) if each not in lease.inbox])


def open_contract(draft: Draft, roster: Roster) -> None:
    if not roster.orchestration:
        return
    contract = roster.contract(draft.limits)
    reason = Reason("contract", str(contract), **contract.model_dump(mode="json"))
    told = (entry for entry in reversed(draft.state["ledger"]) if entry["kind"] == Kind.CONTRACT)
    last = next(map(Entry.model_validate, told), None)
    if last is None or not last.data.items() <= reason.data.items():
        draft.log(Kind.CONTRACT, reason)
    _enter(draft, draft.contract_phase or Phase.ORCHESTRATION)


def note_phase(draft: Draft, roster: Roster, lease: Lease) -> None:
    """Call as a turn is granted. A new plan takes the run back to the first phase."""
    if roster.orchestration and roster.coordinator:
        is_weighing = lease.task_id == GOAL and draft.task_ids
        _enter(draft, Phase.REVIEW if is_weighing else Phase.ORCHESTRATION)


def _enter(draft: Draft, phase: Phase) -> None:
    if phase != draft.writes.get("contract_phase", draft.contract_phase):
        draft.writes["contract_phase"] = phase.value
        draft.log(Kind.PHASE, Reason(phase.value, phase.value))
