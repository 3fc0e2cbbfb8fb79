"""The meters: what the model calls of one run share, and what those of one turn share."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from itertools import count
from typing import Any, NoReturn

from handrail import tracing
from handrail.budget import Account, Budget, enclosing_reservations
from handrail.calls.bounds import History
from handrail.calls.errors import ProviderError
from handrail.calls.matching import DISCARD, ReusableCalls, is_result_of_a_function
from handrail.calls.outages import QUIET_RETRIES, Outages, PassedErrors
from handrail.calls.protocols import Outcome
from handrail.calls.routes import Routes
from handrail.errors import StorageError, printable
from handrail.models import CallRecord, Json, Role
from handrail.models.calls import CallKind
from handrail.models.graphs import GRAPH
from handrail.models.spend import NO_USAGE
from handrail.patches.pregel import current_parent
from handrail.patches.stdlib import hook_threads
from handrail.secrets import Secrets
from handrail.store import Payer
from handrail.store.calls import Bases, CallLog
from handrail.threads import THREAD_NAME, CancelScope, TurnEnded, locked_property, setting

IN_ANOTHER_THREAD = "(or other code did) in a thread or a task that no turn started"

_MAX_RECONNECTIONS = 4
_MAX_RESTARTS = 4
_MAX_REFUSED_LOGINS = 2  # Codex first reads its login again, and only then renews it
_KEPT_CHARACTERS = 4_000
_LONG_PAUSE = 120  # seconds

_notices = logging.getLogger("handrail.notices")
_current: ContextVar["Meter | None"] = ContextVar("handrail_meter", default=None)
_is_child_thread = ContextVar("handrail_meter_is_inherited", default=False)
_listings: ContextVar[tuple[list[CallKind], ...]] = ContextVar("handrail_listings", default=())
enclosing_functions: ContextVar[tuple[str, ...]] = ContextVar("handrail_functions", default=())
"""The `call_key` of each call of a durable function that this code runs in."""
_running: dict["Meter", None] = {}
"""The meters that are in use in this process, oldest first."""

# A forked process must not write to the database through its copy of our connection.
os.register_at_fork(after_in_child=partial(_current.set, None))
os.register_at_fork(after_in_child=_running.clear)


class TurnFailed(Exception):
    """The model cannot finish this turn."""


@dataclass
class RunMeter:
    """What the model calls of one run share, in one process."""

    budget: Budget
    log: CallLog
    secrets: Secrets
    routes_for: Callable[["Meter"], Routes]
    outer: "Meter | None" = None
    """The meter of the turn that this run is nested in."""
    history: History = field(default_factory=History)
    first_calls: Bases = field(default_factory=Bases)
    cut_at: dict[str, int] = field(default_factory=dict)
    """By task, the highest output limit of ours that has cut a stream off."""
    restarts: dict[str, int] = field(default_factory=dict)
    """By lease, how often the provider's trouble has made the turn start again."""
    outages: Outages = field(default_factory=Outages)
    is_over: bool = False


@dataclass(frozen=True)
class TurnFacts:
    """What a meter needs to know of its turn. A check's meter has none of it."""

    role: Role | None = None
    lanes: int = 1
    """How many turns were running when this one began, itself included."""
    node: str = ""
    """In a workflow, the name of the node."""
    steps: Callable[[], int | None] = lambda: None
    """In a workflow, gives the number of steps that have finished."""
    interrupted: Callable[[], Sequence[str]] = list
    """Gives the leases that began the same work, and that the budget ended."""
    continued: Callable[[], Sequence[str]] = list
    """Gives other leases that began the same work. Only their durable functions' results hold."""
    previous: Callable[[], str | None] = lambda: None
    """Gives the lease of the role's previous attempt, if this turn continues it."""
    notify: Callable[[str], object] = lambda text: None
    """Adds a notice to the ledger."""
    rerun: Callable[[CallRecord], CallRecord] | None = None
    """In a rerun, gives the recorded call for a request, or ends the turn."""


def current_meter() -> "Meter | None":
    """Return the meter of the turn or the check that this code runs in, if there is one."""
    meter = _current.get()
    if meter and meter.has_returned and _is_child_thread.get():
        if not meter.run.is_over:
            return meter.for_late_calls
        # It may be a worker thread that the agent started once, and uses in each run.
        return next((m for m in _running_turns() if m.payer.role == meter.payer.role), None)
    return meter


def turns_it_may_serve() -> list["Meter"]:
    """For a thread with no meter, return the turns whose work it may be doing, as from a queue."""
    thread = threading.current_thread()
    is_anyones = thread.name not in ("MainThread", THREAD_NAME)
    turns = (each for each in _running_turns() if is_anyones or each.thread is thread)
    return [each for each in turns if not each.account.holds]


def _running_turns() -> list["Meter"]:
    """Return the meters of the turns whose own Python code is running in this process."""
    return [m for m in _running.copy() if m.role and m.thread and not m.has_returned]


@contextmanager
def listing_calls() -> Iterator[list[CallKind]]:
    """Yield a list that gets an item for each model call or tool call that the block makes."""
    with setting(_listings, (*_listings.get(), made := list[CallKind]())):
        yield made


class Meter:
    """What the model calls of one turn, or of one check, share."""

    def __init__(
        self, run: RunMeter, payer: Payer, facts: TurnFacts, bases: Bases | None = None
    ) -> None:
        """Meters whose calls continue one conversation share their `bases`."""
        self.run, self.payer, self.facts, self.role = run, payer, facts, facts.role
        self.account = Account(run.budget, payer)
        self.trace = tracing.current()
        self.max_calls = self.role and self.role.max_model_calls
        self.ended: Future[None] = Future()
        """Done once a call has found that the turn cannot go on."""
        self.failure: Exception | None = None
        """The error that fails the turn, even if the agent catches it."""
        self.was_cut_off = False
        """Whether our output limit cut off a stream, so that the turn must start again."""
        self.has_lost_a_stream = False
        """Whether the `trouble` broke off a stream that the agent was reading."""
        self.trouble: ProviderError | None = None
        """The provider's latest error, unless a call has succeeded since."""
        caller = facts.node or payer.lease_id
        self.passed = PassedErrors(run.outages, payer.role if self.role else "", caller)
        self.unfinished: list[Outcome] = []
        """The replies that the provider did not finish, as when a filter stopped them."""
        self.latest: Outcome | None = None
        self.used = NO_USAGE
        """What the calls cost, including those that were answered from the journal."""
        self.unread: dict[object, Callable[[], None]] = {}
        """For each stream that its caller may have left, a function that records it so far."""
        self.functions_under_way: dict[object, str] = {}
        """The name of each durable function that has begun, and has not returned or raised."""
        self.thread: threading.Thread | None = None
        """The thread that the turn's own Python code runs in, once it has begun."""
        self.has_reusable_calls = self.has_reused = self.has_returned = False
        self._numbers, self._bases = count(1), bases or Bases(run.first_calls)
        self._changed, self._recording = threading.Condition(), threading.RLock()
        self._has_recorded = self._has_asked_anew = False
        self._sending = self._waiting = self._refused_logins = 0
        self._unmeasured: set[str] = set()
        self.account.on_close += [partial(run.history.forget, payer.lease_id), self._note_cut_short]

    def switch_on(self) -> None:
        """Meter the calls of this thread or task, and of the threads and tasks that it starts."""
        hook_threads(_child_thread_setup)
        self.trace, self.thread = tracing.current(), threading.current_thread()
        _current.set(self)
        _is_child_thread.set(False)

    @contextmanager
    def in_use(self) -> Iterator["Meter"]:
        """Meter the processes that this thread starts, and then close the account."""
        _running[self] = None
        try:
            with setting(_current, self), setting(enclosing_reservations, ()):
                yield self
        finally:
            _running.pop(self, None)
            with closing(self.account):
                for record_so_far in self.unread.copy().values():
                    record_so_far()

    @locked_property
    def for_late_calls(self) -> "Meter":
        """The meter for a thread that outlives its turn, which still spends the run's budget."""
        late = Meter(self.run, self.payer, self.facts)
        late._has_recorded, late.reusable = True, ReusableCalls([])
        late.passed.may_be_handled = False
        return late

    def require_live(self) -> None:
        if self.ended.done():
            raise TurnEnded("the turn is over")

    def begin_call(self) -> None:
        self.require_live()
        if self.max_calls and next(self._numbers) > self.max_calls:
            message = f"it used its {self.max_calls} model calls without finishing"
            self.fail(TurnFailed(f"{message}; raise the role's max_model_calls to allow more"))

    def fail(self, error: Exception) -> NoReturn:
        raise TurnEnded(str(self.failed_by(error)))

    def failed_by(self, error: Exception) -> Exception:
        """Return the error, after making it fail the turn even if the agent catches it."""
        self.failure = self.failure or error
        self.end()
        return error

    def end(self) -> None:
        with suppress(InvalidStateError):
            self.ended.set_result(None)

    def stop_run(self, cause: object) -> NoReturn:
        self.end()
        who = f"role {self.role.id!r}" if self.role else "a check"
        self.account.stop_run(str(cause) if self.payer.role == GRAPH else f"{who}: {cause}")

    def back_off(self, error: ProviderError, failures: int) -> float:
        """Return the seconds to wait before a retry, or stop the run if a retry cannot help."""
        if error.remedy == "stop" or (
            error.remedy == "reconnect" and failures > _MAX_RECONNECTIONS
        ):
            self.stop_run(error)
        outage = self.run.outages.of(error)
        self.trouble = outage.waited_for = error
        if (seconds := error.pause(failures)) > _LONG_PAUSE:
            until = (datetime.now() + timedelta(seconds=seconds)).astimezone()
            self._warn(f"{error}, so the turn waits until {until:%Y-%m-%d %H:%M %Z}")
        elif failures > QUIET_RETRIES and error.remedy == "retry" and not outage.is_announced:
            outage.is_announced = True
            self._warn(f"{error}. The call is retried until it succeeds, or until max_seconds")
        return seconds

    def _warn(self, text: str) -> None:
        self.facts.notify(text)
        _notices.warning("%s", printable(text))

    def lets_login_be_renewed(self, error: ProviderError) -> bool:
        """Return whether a process may see that its own login was refused, and so renew it."""
        self._refused_logins = self._refused_logins + 1 if self.trouble else 1
        self.trouble = error
        return self._refused_logins <= _MAX_REFUSED_LOGINS

    def count_sending(self, more: int) -> None:
        with self._changed:
            self._sending += more
            self._changed.notify_all()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Note that a call waits for the budget or the provider. Its caller may give up."""
        with self._changed:
            self._waiting += 1
        try:
            yield
        finally:
            with self._changed:
                self._waiting -= 1

    @property
    def has_swallowed_an_error(self) -> bool:
        """Whether no model has answered since an error that the code did not ask to handle."""
        return self.passed.is_swallowed or bool(self.trouble and self.has_lost_a_stream)

    @property
    def is_sending(self) -> bool:
        return bool(self._sending)

    @property
    def must_stop(self) -> bool:
        """Whether the turn cannot go on, and no reply that is being paid for is on its way."""
        return self.ended.done() and not self._sending

    def wait_for_replies(self, cancel_scope: CancelScope) -> None:
        """Let the replies that are on their way arrive, so that they are settled and recorded."""
        patience = cancel_scope.within(60 if self.ended.done() else 5)
        with self._changed:
            while self._sending and min(patience.seconds_left(), cancel_scope.seconds_left()) > 0:
                cancel_scope.check()
                self._changed.wait(0.05)

    def pause_before_restart(self, *, has_failed: bool) -> float | None:
        """If the turn must start again, through no fault of its agent, return the pause first."""
        if self.account.ending:
            return None
        if self.was_cut_off and not self.failure:
            return 0
        if (has_failed or self.failure) and (passed := self.passed.unhandled):
            self.run.outages.without_fallback.add((passed.caller, passed.error.source))
            return self.back_off(passed.error, 1)
        if self.failure or not (has_failed and (self.trouble or self._waiting)):
            return None
        if self.trouble and self.trouble.remedy == "stop":
            self.stop_run(self.trouble)
        restarts = self.run.restarts
        restarts[self.payer.lease_id] = failures = restarts.get(self.payer.lease_id, 0) + 1
        if self.trouble and failures > _MAX_RESTARTS:
            self.stop_run(f"{self.trouble}, and the turn failed {failures} times for it")
        return self.trouble.pause(failures) if self.trouble else 0

    def unmeasured(self, reason: str) -> None:
        """Note in the ledger, once, that the turn may spend what handrail cannot see."""
        if reason not in self._unmeasured and not self.account.is_closed:
            self._unmeasured.add(reason)
            self.account.charge(NO_USAGE, "unmeasured", reason)

    def new_record(self, kind: CallKind, **fields: Any) -> CallRecord:
        payer = self.payer
        for listing in _listings.get():
            listing.append(kind)
        kind = "check" if kind == "model" and not self.role else kind
        who = {"lease_id": payer.lease_id, "task_id": payer.task_id, "role": payer.role}
        node_id = getattr(current_parent.get(), "id", "")
        node_id = "" if node_id == payer.lease_id else node_id  # a workflow's node is the payer
        where = {"node_id": node_id, "inside": list(enclosing_functions.get())}
        return CallRecord(kind=kind, **who, **where | fields, steps_before=self.facts.steps())

    def record(self, call: CallRecord) -> None:
        """Store a call. The turn that a team is nested in has that team's calls too."""
        self.has_reusable_calls |= call.is_reusable
        self._has_asked_anew |= call.is_reusable and call.kind == "model"
        # A run whose store fails stops at its next charge. One that has ended needs no record.
        with suppress(StorageError), self._recording:
            marked = call.model_copy(update={"is_first": not self._has_recorded})
            self.run.log.add(marked, self._bases, self.run.secrets.redact)
            self._has_recorded = True
        if not call.is_note and (outer := self.run.outer):
            outer.record(outer.new_record(call.kind, **_own_fields(call)))

    def recorded(self, asked: CallRecord, *, may_reuse: bool = True) -> CallRecord | None:
        """Return the call that answers this request, if the turn has made it before."""
        if self.facts.rerun:
            return self.facts.rerun(self._redacted(asked))
        if (
            may_reuse
            and self.reusable.unused
            and (call := self.reusable.take(self._redacted(asked)))
        ):
            self.has_reusable_calls = True
            self.has_reused |= call.kind == "model" or call.is_error
            return call
        return self.run.outer.recorded(asked, may_reuse=may_reuse) if self.run.outer else None

    def earlier_cut(self, asked: CallRecord) -> int:
        """Return the limit that cut this request's reply off before the turn started again."""
        return self.reusable.highest_cut(self._redacted(asked)) if self.reusable.cut_off else 0

    def note_if_repeated(self, function: str) -> None:
        """Warn if a durable function is to run after the turn has gone another way than before."""
        unused = (call.request.get("function") for call in self.reusable.unused)
        if self._has_asked_anew and function in unused:
            self._warn(
                f"{function} had run before this turn started again, and now runs with other "
                "arguments, as a prompt or the result of a tool that is not durable has changed"
            )

    def _note_cut_short(self) -> None:
        names, self.functions_under_way = [*self.functions_under_way.values()], {}
        for name in () if self.has_returned else names:
            self._warn(f"{name} was cut short. It may have had its effect, and may run again")

    def discard_replies(self) -> None:
        """Let no later try get the replies that are recorded so far."""
        self.record(self.new_record("graph", response=DISCARD))

    def remember(self, note: Json) -> None:
        """Store what the agent needs to continue its conversation in a later turn."""
        self.record(self.new_record("memory", response=note))

    def keep_printed(self, *streams: str) -> None:
        """Store the end of what the agent's process printed, for `handrail show`."""
        hidden = (self.run.secrets.redact(each.strip()) for each in streams)  # before it is cut
        if text := "\n".join(each[-_KEPT_CHARACTERS:] for each in hidden if each):
            self.record(self.new_record("printed", response={"text": text}))

    def recall(self, *, is_finished: bool = False) -> Json | None:
        """Return the latest note of this work, or else of the role's previous attempt.

        With `is_finished`, only a previous attempt counts.
        """
        leases = [] if is_finished else [self.payer.lease_id, *self.facts.interrupted()]
        calls = self.run.log.of_turns([*leases, *filter(None, [self.facts.previous()])])
        return next((call.response for call in reversed(calls) if call.kind == "memory"), None)

    @property
    def token(self) -> str:
        """The secret that the gateway accepts from this turn's processes."""
        return self._routes.token

    def address_of(self, url: str, key: str | None = None, takes_limit: bool = True) -> str:
        """Return the gateway's URL for a provider's. It sends `key` in place of `token`."""
        return self._routes.address_of(url, {self.token: key} if key else {}, takes_limit)

    def variables(self, environment: Mapping[str, str], program: str = "") -> dict[str, str]:
        """Return the changes to a process's environment that send its calls to the gateway."""
        self.trace = tracing.current() or self.trace
        return self._routes.variables(environment, program)

    @locked_property
    def _routes(self) -> Routes:
        return self.run.routes_for(self)

    def _redacted(self, asked: CallRecord) -> CallRecord:
        return asked.model_copy(update={"request": self.run.secrets.redact(asked.request)})

    @locked_property
    def reusable(self) -> ReusableCalls:
        """The calls that this work made before it was interrupted."""
        leases = [self.payer.lease_id, *self.facts.interrupted()] if self.role else []
        results = filter(is_result_of_a_function, self.run.log.of_turns(self.facts.continued()))
        return ReusableCalls([*results, *self.run.log.of_turns(leases)])


def _own_fields(call: CallRecord) -> Json:
    return {
        k: v for k, v in call if k not in ("kind", "lease_id", "task_id", "role", "steps_before")
    }


def _child_thread_setup() -> Callable[[], None] | None:
    if not (meter := _current.get()):
        return None
    reservations, listings = enclosing_reservations.get(), _listings.get()
    graphs, functions = current_parent.get(), enclosing_functions.get()

    def setup() -> None:
        _current.set(meter)
        enclosing_reservations.set(reservations)
        _listings.set(listings)
        current_parent.set(graphs)
        enclosing_functions.set(functions)
        _is_child_thread.set(True)

    return setup
