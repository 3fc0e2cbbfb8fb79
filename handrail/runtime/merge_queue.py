"""The merge queue: check each waiting task's work on the tree that it would make, ahead of time.

Work still lands one task at a time, in the order that the orchestrator decides, and only a result
on the real head of the branch counts. The queue only has that result ready. So it is no part of the
state, and a kill loses nothing but time.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile

from handrail.calls import Meter, TurnFacts
from handrail.models import Lease, Stage, TaskStatus
from handrail.rules.claims import is_held_back
from handrail.runtime.checks import check_of_files, checker_for
from handrail.runtime.turns import Job
from handrail.state import StateView
from handrail.state.stored import Urgency
from handrail.threads import CancelScope, Stopped, TurnEnded
from handrail.workspace.git import WorkspaceError
from handrail.workspace.landing import Candidate, candidate_for, verify

_MAX_WINDOW = 2
"""The most tasks that are checked ahead, as a multiple of `max_checks`."""

_WAITS_TO_LAND = TaskStatus.OPEN, Stage.LAND

_Key = tuple[str, int | None, str]
"""A task, the index of its work, and the tree that the work is merged into."""


@dataclass(eq=False)
class _Trial:
    """The checks of one task's work on one tree."""

    work: Candidate
    cancel_scope: CancelScope
    result: Future[Candidate] = field(default_factory=Future)
    has_failed_once: bool = False

    def expected_head(self) -> str:
        """Return the commit that the next task will most likely land on."""
        if not self.result.done():
            return self.work.base if self.has_failed_once else self.work.commit
        if self.result.exception() or self.result.result().refusal:
            return self.work.base
        return self.result.result().commit


class MergeQueue:
    """The trials of one session."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` has the driver call `plan` soon."""
        self._wake, self._lock = wake, threading.Lock()
        self._trials: dict[_Key, _Trial] = {}
        self._window: int | None = None

    def verified(self, job: Job) -> Candidate:
        """Return the result for the task that is landing now, on the head of the branch."""
        head, checks = job.view.head or "", job.context.checks
        with self._lock:
            ahead = self._trials.get(key := _key(job, head))
        work = None
        if ahead:
            checks.threads.wait_for(ahead.result, job.cancel_scope)
            # After an error, the job does it again, and so has the error as its own.
            work = None if ahead.result.exception() else ahead.result.result()
        if work is None:
            # Not the job's own scope, since `plan` must never cancel a landing.
            trial, slot = _Trial(_candidate(job, head), CancelScope()), checks.ask_for_slot()
            with self._lock:
                self._trials[key] = trial
            self._wake()
            work = self._run(job, trial, slot)
        most, has_failed = _MAX_WINDOW * checks.limit, work.refusal and not work.conflicts
        window = self._window or most
        self._window = max(window // 2, 1) if has_failed else min(window + 1, most)
        return work

    def plan(self, view: StateView, job_for: Callable[[Lease], Job], limit: int) -> None:
        """Start the trials that the tasks in line need, and end those that they no longer do."""
        landing = next(
            (key for key, each in view.state["leases"].items() if each["stage"] == "land"), None
        )
        with self._lock, suppress(WorkspaceError, OSError):  # the landing itself will report it
            wanted: dict[_Key, _Trial] = {}
            if landing and view.head:
                front = job_for(view.lease(landing))
                if not (trial := self._trials.get(key := _key(front, view.head))):
                    return  # its job has only just begun
                wanted[key] = trial
                window = (self._window or _MAX_WINDOW * limit) if limit > 1 else 1
                for lease in _next_in_line(view, front.lease.task_id):
                    job, base = job_for(lease), trial.expected_head()
                    # A smaller window starts fewer trials, but wastes none that has begun.
                    if (key := _key(job, base)) not in self._trials and len(wanted) >= window:
                        break
                    wanted[key] = trial = self._trials.get(key) or self._start(job, base)
                    self._trials[key] = trial
            self._keep_only(wanted)

    def _keep_only(self, wanted: dict[_Key, _Trial]) -> None:
        for key, trial in self._trials.items():
            if key not in wanted and not trial.result.done():
                trial.cancel_scope.cancel()
        self._trials = wanted

    def _start(self, job: Job, base: str) -> _Trial:
        trial, checks = _Trial(_candidate(job, base), job.cancel_scope), job.context.checks
        checks.threads.start_beside(partial(self._run_ahead, job, trial, checks.ask_for_slot()))
        return trial

    def _run_ahead(self, job: Job, trial: _Trial, slot: Future[None]) -> None:
        meter = Meter(job.context.meter, job.payer, TurnFacts(notify=job.notify))
        with suppress(Stopped, TurnEnded, WorkspaceError, OSError), meter.in_use():
            self._run(job, trial, slot)

    def _run(self, job: Job, trial: _Trial, slot: Future[None]) -> Candidate:
        def on_failure() -> None:
            trial.has_failed_once = True
            self._wake()

        work = trial.work
        try:
            checker = replace(checker_for(job), on_failure=on_failure)
            work = verify(checker, job.view, check_of_files(job, work.task_id), work, slot)
        except BaseException as error:
            trial.result.set_exception(error)
            raise
        else:
            trial.result.set_result(work)
        finally:
            self._wake()
        return work


def _next_in_line(view: StateView, landing: str) -> Iterator[Lease]:
    """Yield the leases that the tasks which wait to land will get, in order."""
    for task_id in _in_sync_order(view, landing) or _in_queue_order(view):
        progress = view.progress(task_id)
        if (progress.status, progress.stage) == _WAITS_TO_LAND and not view.mail(task_id):
            name, role = f"{task_id}/{progress.leases + 1}", progress.role or ""
            yield Lease(id=name, stage=Stage.LAND, task_id=task_id, role=role, since=view.now)


def _in_sync_order(view: StateView, landing: str) -> list[str]:
    order: list[str] = view.sync.get("tasks", [])
    return order[order.index(landing) + 1 :] if landing in order else []


def _in_queue_order(view: StateView) -> Iterator[str]:
    leases, queue = view.state["leases"].values(), view.state["queue"]
    for *_, task_id in takewhile(lambda item: item[0] == Urgency.LANDING, queue):
        if not is_held_back(view, task_id, leases, queue):
            yield task_id


def _key(job: Job, base: str) -> _Key:
    assert job.context.workspace is not None
    task_id = job.lease.task_id
    return task_id, job.view.progress(task_id).work, job.context.workspace.trees.tree_of(base)


def _candidate(job: Job, base: str) -> Candidate:
    assert job.context.workspace is not None
    return candidate_for(job.context.workspace, job.view, job.lease.task_id, base)
