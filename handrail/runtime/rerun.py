"""The executor of a rerun: a replay in which the agents' own code runs, on the recorded calls."""

import os
import re
import tempfile
import zlib
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Self

from handrail.agents import agent_for
from handrail.agents.factory import is_chat_model
from handrail.budget import Budget
from handrail.calls import run_meter
from handrail.calls.dates import Period
from handrail.calls.matching import (
    RerunRules,
    handled_errors,
    is_result_of_a_function,
    not_discarded,
)
from handrail.calls.routes import PROVIDERS
from handrail.errors import Divergence
from handrail.models import (
    GOAL,
    CallRecord,
    Change,
    CodingCli,
    Failed,
    Goal,
    Json,
    Landing,
    Lease,
    Limits,
    Opened,
    Receipt,
    RunEvent,
    Stage,
    Starved,
)
from handrail.process import end_marked, new_mark
from handrail.runtime.cleanup import remove_tree
from handrail.runtime.context import Location, RunContext, as_bad_input
from handrail.runtime.playback import Playback
from handrail.runtime.turns import OUT_OF_TIME, Job, call_agent, start_of, with_edits
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.state.graph_log import joined_notes, latest_notes
from handrail.state.handoffs import answered_interrupt, continued_leases, interrupted_leases
from handrail.state.view import Recording
from handrail.store import Store
from handrail.threads import CancelScope, TurnEnded
from handrail.workspace.repository import Repository
from handrail.workspace.workspace import GitWorkspace

_NO_KEY = "a-rerun-needs-no-key"
_OF_YOUR_CODE = ("tool", "function", "store")
_ADVICE = {
    r"'Unstored' object": (
        "Your code reads a part of a durable function's exception that cannot be recorded. Catch "
        "the exception inside the function, return plain data, and then record again"
    ),
    r"(?i:api[ _-]?key|credential)|[A-Z]_(KEY|TOKEN|SECRET)\b": (
        "Set a dummy key before the client is made, as in ANTHROPIC_API_KEY=none. A rerun sets "
        "them itself only for model providers, and only for clients that are made during it"
    ),
    r"(?i)connect|network|timed? ?out|URLError|gaierror|name resolution|unauthorized": (
        "A rerun answers only model calls, LangChain tools and durable functions. Put "
        "@handrail.durable on the function that needs the network, and then record again"
    ),
}
"""What to tell the user, by a sign in the exception that their code has raised in a rerun."""


class Rerun(Playback):
    """Takes each recorded turn again, and raises `Divergence` if its agent does something else."""

    def __init__(
        self,
        recording: Recording,
        roster: Roster,
        location: Location,
        goal: Goal | None,
        ignore: Sequence[str],
        last_step: int | None = None,
    ) -> None:
        super().__init__(recording, roster, goal, last_step)
        self._team, self._location = roster, location
        patterns = [ignore] if isinstance(ignore, str) else ignore
        self._rules = RerunRules(location.paths().local, patterns, _period_of(recording))
        self._calls: defaultdict[str, list[CallRecord]] = defaultdict(list)
        for call in recording.calls:
            self._calls[call.lease_id].append(call)
        self._views: defaultdict[str, dict[int, StateView]] = defaultdict(dict)
        """By lease, the state at which its turn may have begun in each session of the run."""
        self._sessions = 0
        self._commits: dict[str, str] = {}
        """The commit that stands for each one of the run, which the repository may not have."""

    def __enter__(self) -> Self:
        with ExitStack() as held, as_bad_input():
            held.enter_context(_with_some_keys())
            self._context = self._build_context(held)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._context.meter.is_over = True
        self._held.close()

    def collect(self, view: StateView, *, wind_up: bool) -> RunEvent:
        for lease_id in view.state["leases"]:
            self._views[lease_id].setdefault(self._sessions, view)
        event = super().collect(view, wind_up=wind_up)
        self._sessions += isinstance(event, Opened)
        if isinstance(event, Landing) and event.head != event.base:
            self._land(event, view.change(event.task_id))
        if isinstance(event, Receipt) and self._can_run_again(event):
            lease, step = view.leases[event.lease_id], view.state["step"] + 1
            differences = []
            for began in reversed(self._views[lease.id].values()):
                if not (found := self._take_again(began, lease, event, step)):
                    break
                differences.append(found)
            else:
                raise differences[0]
        self._views.pop(event.lease_id if isinstance(event, Receipt | Landing) else "", None)
        return event

    def _can_run_again(self, receipt: Receipt) -> bool:
        """Return False for a turn that a cap cut short, and for an agent that is not your code."""
        returned = receipt.returned
        was_late = isinstance(returned, Failed) and returned.reason.startswith(OUT_OF_TIME)
        is_cut_short = was_late or isinstance(returned, Starved)
        return receipt.role in self._context.agents and not is_cut_short

    def _take_again(
        self, view: StateView, lease: Lease, recorded: Receipt, step: int
    ) -> Divergence | None:
        answers = Answers(
            self._earlier_calls(view, lease), self._calls[lease.id], self._rules, step
        )
        job = Job(self._context, view, lease, CancelScope(), rerun=answers)
        if workspace := self._context.workspace:
            base, so_far = start_of(job)
            commit = self._commit_for(base)
            with as_bad_input(), workspace.for_agents.at(commit, _with_patch(so_far)) as clone:
                attempt = call_agent(job, clone.path)
                receipt, clone.is_abandoned = attempt.receipt, attempt.is_abandoned
                is_work = lease.stage == Stage.WORK and lease.task_id != GOAL
                if is_work and attempt.keeps_edits and not answers.has_tools:
                    receipt = with_edits(job, workspace, clone, commit, receipt)
        else:
            receipt = call_agent(job, self._context.folder).receipt
        old, new = (_outcome(each, has_edits=bool(receipt.change)) for each in (recorded, receipt))
        found = next(
            self._rules.comparison.differences(old, self._context.secrets.redact(new)), None
        )
        if found and found.field == "returned.kind" and isinstance(receipt.returned, Failed):
            # That is also why it made fewer calls.
            return answers.divergence or failed_in_rerun(step, *found, receipt.returned.reason)
        return (
            answers.divergence or answers.missing() or (Divergence(step, *found) if found else None)
        )

    def _earlier_calls(self, view: StateView, lease: Lease) -> list[CallRecord]:
        """Return the calls of the turns that began this lease's work, if it may use them."""
        continued, interrupted = (
            [call for name in reversed(leases(view, lease)) for call in self._calls[name]]
            for leases in (continued_leases, interrupted_leases)
        )
        # After a question its graph goes on at that node, so the nodes before it do not run.
        asked = answered_interrupt(view, lease)
        entries = joined_notes(latest_notes(self._calls[asked[0]] if asked else ()))["entries"]
        finished = {e["id"] for e in entries if e["kind"] == "node" and "in_place" not in e}
        results = filter(is_result_of_a_function, continued)
        return [call for call in results if call.node_id not in finished] + interrupted

    def _build_context(self, held: ExitStack) -> RunContext:
        roster, folder, store, mark = self._team, self._location.folder, Store(), new_mark()
        run_id, limits = self.recording.opened.run_id, Limits()
        roles = [role for role in roster.roles.values() if not isinstance(role.agent, CodingCli)]
        agents = {role.id: agent_for(role, limits, folder) for role in roles}
        shell = self._location.shell(mark, CancelScope(), roster.limits)
        settings, workspace = self._location.workspace, None
        if settings and self.recording.opened.branch:
            held.callback(
                remove_tree, home := Path(tempfile.gettempdir(), f"handrail-{mark}").resolve()
            )
            if all(is_chat_model(role) for role in roles if role.lane == "worker"):
                settings = settings.model_copy(update={"setup": None, "copy": []})  # nothing runs
            repository = Repository(settings.repo, run_id)
            workspace = GitWorkspace(settings, repository, home, shell, self.goal, None)
            shell = workspace.shell
        held.callback(end_marked, mark)
        log = store.calls(run_id)
        log.add_all(call for call in self.recording.calls if call.kind in ("memory", "graph"))
        secrets = Secrets(role.agent for role in roles)
        meter = run_meter(Budget(store.journal(run_id), limits), log, secrets)
        return RunContext(run_id, None, roster, agents, meter, folder, shell, workspace, [])

    def _commit_for(self, commit: str) -> str:
        assert self._context.workspace is not None
        repository = self._context.workspace.repository
        if commit not in self._commits:
            self._commits[commit] = commit if repository.has_commit(commit) else repository.start
        return self._commits[commit]

    def _land(self, landing: Landing, change: Change | None) -> None:
        if (workspace := self._context.workspace) and not workspace.repository.has_commit(
            landing.head
        ):
            base = self._commit_for(landing.base)
            tree = workspace.trees.tree(base, _with_patch(change)) or base
            made = base if tree == base else workspace.trees.commit(tree, base, "rerun", "rerun")
            self._commits[landing.head] = made


class Answers:
    """Answers the calls of one turn from the recording."""

    def __init__(
        self, earlier: list[CallRecord], own: list[CallRecord], rules: RerunRules, step: int
    ) -> None:
        """`earlier` are the calls of the turns that began this work, until a cap ended them."""
        own = not_discarded(own)
        starts = [place for place, call in enumerate(own) if call.is_first and call.kind != "check"]
        start = max(starts, default=0)  # the turn may have started again, as after a kill
        seen = (call for call in own[start:] if not (call.is_note or call.cut_at or call.inside))
        last = [call for call in seen if call.ending != "failed"]
        before = [call for call in (*earlier, *own[:start]) if not call.inside]
        # If its graph went on at a node, the nodes before that ran their tools only once.
        is_resumed = any(note.get("is_resumed") for note in latest_notes(own[start:]))
        notes = (at for at, call in enumerate(before) if call.kind == "graph" and is_resumed)
        resumed_at, again = max(notes, default=0), rules.match(last, rules.without_dates)
        reused, made_again = list[CallRecord](), list[CallRecord]()
        errors = handled_errors(before)
        for at, call in enumerate(before):
            # A request with the time in it is no longer the same when it is made again.
            if call.is_reusable and (twin := again.take(call)) and twin.request != call.request:
                made_again.append(call)
            elif (
                call.is_reusable
                or (id(call) in errors and (call.kind == "function" or not again.take(call)))
                or (at < resumed_at and call.kind in _OF_YOUR_CODE)
            ):
                reused.append(call)
        self._all = reused + last + made_again
        self._expected = [call for call in last if call.kind != "check"]
        self._recorded, self._step = rules.match(self._all), step
        self.divergence: Divergence | None = None
        self.has_tools = any(call.kind == "tool" and not call.runs_again for call in self._all)
        """Whether tools are answered from the recording, so that their edits are not made."""

    def __call__(self, asked: CallRecord) -> CallRecord:
        if not self.divergence and (found := self._recorded.take(asked)):
            return found
        if nearest := not self.divergence and self._recorded.nearest(asked):
            call, (field, old, new) = nearest
            self.divergence = Divergence(self._step, f"{self._name(call)}.{field}", old, new)
        about = "\n  the agent made a call that the recording does not have"
        extra = Divergence(self._step, self._name(asked), None, asked.request, about)
        self.divergence = self.divergence or extra
        raise TurnEnded("the call is not in the recording")

    def missing(self) -> Divergence | None:
        unused = {id(call) for call in self._recorded.unused}
        call = next((call for call in self._expected if id(call) in unused), None)
        about = "\n  the agent did not make this call"
        return Divergence(self._step, self._name(call), call.request, None, about) if call else None

    def _name(self, call: CallRecord) -> str:
        ids = [id(each) for each in self._all if each.kind == call.kind] + [id(call)]
        group = f"{call.kind}_calls" if call.kind in _OF_YOUR_CODE else "calls"
        return f"{group}[{ids.index(id(call))}]"


def failed_in_rerun(
    step: int, field: str, recorded: object, replayed: object, reason: str
) -> Divergence:
    """Return the `Divergence` for code that fails where the recorded run went on."""
    advice = next((text for sign, text in _ADVICE.items() if re.search(sign, reason)), "")
    return Divergence(step, field, recorded, replayed, advice and f"\n  {advice}", reason)


def _period_of(recording: Recording) -> Period | None:
    times = [_opened_at(event) for event in recording.arrivals if "opened_at" in event]
    if not times:
        return None
    seconds = recording.arrivals[-1].get("seconds", 0)
    return Period(min(times), max(times) + timedelta(seconds=seconds))


def _opened_at(event: Json) -> datetime:
    zone = timezone(timedelta(seconds=event.get("utc_offset", 0)))
    return datetime.fromtimestamp(event["opened_at"], zone)


def _outcome(receipt: Receipt, has_edits: bool) -> Json:
    """Return what a turn gave. A failure's reason is left out, as it has line numbers."""
    returned = receipt.returned
    fields = {"kind": returned.kind} if isinstance(returned, Failed) else returned.to_json()
    diff = receipt.change.diff if has_edits and receipt.change else ""
    return {
        "returned": {"kind": returned.kind, **fields},
        "messages": [message.to_json() for message in receipt.messages],
        "diff": re.sub(r"^index .*\n", "", diff, flags=re.MULTILINE),
    }


def _with_patch(change: Change | None) -> Change | None:
    """Use the diff as the patch, which a recording file lacks. That works for text files."""
    if change is None or change.patch:
        return change
    patch = b64encode(zlib.compress(change.diff.encode(errors="replace"))).decode()
    return change.model_copy(update={"patch": patch})


@contextmanager
def _with_some_keys() -> Iterator[None]:
    """Set a key for each provider that has none, since a client cannot be made without one."""
    missing = [each.keys[0] for each in PROVIDERS if not any(map(os.environ.get, each.keys))]
    os.environ.update({name: f"{_NO_KEY}-{name}" for name in missing})
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)
