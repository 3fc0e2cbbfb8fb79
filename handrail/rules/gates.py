"""What each gate refuses, and what a refusal costs the task. The table, `RULES`, is at the end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Flag, StrEnum, auto
from functools import cached_property
from typing import NamedTuple, TypeVar, assert_never

from handrail.errors import plural
from handrail.models import (
    GOAL,
    Ask,
    Audit,
    Decision,
    Done,
    Failed,
    Gate,
    Handoff,
    Landing,
    Reason,
    Receipt,
    Role,
    Split,
    Starved,
    Transfer,
    Verdict,
    Work,
)
from handrail.models.globs import covers
from handrail.models.returns import raised_signals, why_not_ready
from handrail.models.values import to_json_value
from handrail.rules.caps import STALE_REPLIES, may_replan
from handrail.rules.repeats import cycle, fingerprint
from handrail.rules.splits import check_split
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.state.handoffs import proposed_handoff
from handrail.state.shared import SharedWrite

R = TypeVar("R")


class Fault(StrEnum):
    """What was wrong, which decides what a refusal costs the task. Pass one to `refuse`.

    Example:
        >>> from handrail.graph import Fault
        >>> print(Fault.CONFLICT)
        conflict
    """

    WORK = "work"
    """The work did not pass. This uses an attempt, and the same work again is a repeat."""
    REJECTED = "rejected"
    """A reviewer said no. This costs the same as `WORK`, and the work is not reviewed again."""
    TURN = "turn"
    """The turn brought nothing to judge. This uses an attempt."""
    REVIEW = "review"
    """The review brought no verdict, and is repeated. `max_attempts` of these fail the task."""
    CONFLICT = "conflict"
    """Another task got there first. No attempt is used."""
    BUDGET = "budget"
    """The budget ended the turn. No attempt is used."""
    REPEAT = "repeat"
    """The task is going round in circles, and fails."""
    FINAL = "final"
    """The agent says that no other attempt could do better, and the task fails."""


class Input(Flag):
    """What has come to a gate. Each rule names the inputs that it applies to."""

    DONE = auto()
    TO_REVIEWER = auto()
    TO_WORKER = auto()
    """A transfer to a worker, or to a role that the sender cannot reach."""
    SPLIT = auto()
    ASK = auto()
    APPROVAL = auto()
    REJECTION = auto()
    FAILED = auto()
    GAVE_UP = auto()
    STARVED = auto()
    """The budget ended the turn."""
    LANDING = auto()
    AUDIT = auto()

    SUBMISSION = DONE | TO_REVIEWER
    """Work that is offered as finished."""
    TRANSFER = TO_REVIEWER | TO_WORKER
    ANY_WORK = DONE | TO_REVIEWER | TO_WORKER
    VERDICT = APPROVAL | REJECTION


@dataclass
class Case:
    """The latest event, with all that the rules need to judge it."""

    view: StateView
    roster: Roster
    gates: Sequence[Gate] = ()
    """The user's gates that bind every role."""
    decisions: list[Decision] = field(default_factory=list)
    """What the check, the signals and the user's gates decided, for `Step.gates`."""

    @cached_property
    def receipt(self) -> Receipt:
        return self.view.receipt()

    @property
    def task_id(self) -> str:
        return self.receipt.task_id

    @cached_property
    def input(self) -> Input:
        if isinstance(self.view.event, Landing | Audit):
            return Input.LANDING if isinstance(self.view.event, Landing) else Input.AUDIT
        match returned := self.receipt.returned:
            case Done():
                return Input.DONE
            case Transfer():
                is_submission = self.roster.is_submission(self.receipt.role, returned)
                return Input.TO_REVIEWER if is_submission else Input.TO_WORKER
            case Split():
                return Input.SPLIT
            case Ask():
                return Input.ASK
            case Verdict():
                return Input.APPROVAL if returned.approved else Input.REJECTION
            case Failed():
                return Input.FAILED if returned.retry else Input.GAVE_UP
            case Starved():
                return Input.STARVED
            case _:
                assert_never(returned)

    def returned(self, kind: type[R]) -> R:
        """Give what the agent returned. The rule's `applies_to` guarantees its type."""
        assert isinstance(self.receipt.returned, kind)
        return self.receipt.returned

    @cached_property
    def receiver(self) -> Role | None:
        """The role that a transfer names, if the sender may reach it."""
        return self.roster.receiver(self.receipt.role, self.returned(Transfer).to)

    @cached_property
    def shared_write(self) -> tuple[SharedWrite | None, int]:
        """The updates to shared keys that are being judged, and their turn's `Lease.since`."""
        view, task_id = self.view, self.task_id
        if self.input == Input.APPROVAL:
            return view.shared_write(task_id), view.progress(task_id).since
        return view.shared_write(task_id, view.now), view.lease(self.receipt.lease_id).since

    def record_decision(
        self, gate: str, refusal: object, if_admitted: str = "it has no objection"
    ) -> None:
        reason = if_admitted if refusal is None else str(refusal)
        self.decisions.append(Decision(gate=gate, admitted=refusal is None, reason=reason))


class Rule(NamedTuple):
    applies_to: Input
    fault: Fault
    find: Callable[[Case], Reason | list[Reason] | None]


def judge(gate: str, case: Case) -> tuple[Fault, list[Reason]] | None:
    """Give the first refusal among the gate's rules, or None if the gate admits the event."""
    for rule in RULES[gate]:
        if case.input in rule.applies_to and (found := rule.find(case)):
            return rule.fault, found if isinstance(found, list) else [found]
    return None


def has_submitted(view: StateView, receipt: Receipt) -> bool:
    """Whether the task's latest work came from the receipt's role, and was offered as finished."""
    index = view.progress(receipt.task_id).work
    earlier = None if index is None else view.receipt(index)
    return bool(earlier and earlier.role == receipt.role and isinstance(earlier.returned, Done))


def _always(code: str, text: str) -> Callable[[Case], Reason]:
    return lambda case: Reason(code, text)


def _starved(case: Case) -> Reason:
    starved = case.returned(Starved)
    text = f"{starved.cap}: the turn needs {starved.needs}, and could not reserve that"
    return Reason("starved", text, cap=starved.cap)


def _failed(case: Case) -> Reason:
    return Reason("failed", case.returned(Failed).reason or "no reason given")


def _failed_review(case: Case) -> Reason:
    return Reason("no_verdict", f"no verdict: {case.returned(Failed).reason}")


def _findings(case: Case) -> list[Reason]:
    nothing = f"{case.receipt.role} rejected it, with no findings"
    return [Reason("rejected", each) for each in case.returned(Verdict).findings or [nothing]]


def _no_plan(case: Case) -> Reason | None:
    if case.view.is_split(GOAL):
        return None
    return Reason("no_plan", "there are no tasks yet: plan them first")


def _too_many_plans(case: Case) -> Reason | None:
    if not case.view.task_ids or may_replan(case.view):
        return None
    limit = case.view.limits.max_replans
    text = f"max_replans: the coordinator has made its {plural(limit, 'new plan')}; finish the goal"
    return Reason("max_replans", text, limit=limit)


def _bad_split(case: Case) -> Reason | None:
    return check_split(case.view, case.roster, case.task_id, case.returned(Split))


def _forbidden_files(case: Case) -> Reason | None:
    if not (case.receipt.change and (paths := case.receipt.change.forbidden)):
        return None
    named = ", ".join(paths[:50]) + (f" and {len(paths) - 50} more" if paths[50:] else "")
    writes = case.view.scope(case.task_id)
    causes = {
        "They are protected, or lead out of the repository"
        if covers(writes, path)
        else f"Its writes are {', '.join(writes) or 'empty, so it is read-only'}"
        for path in paths
    }
    first = f"it changed files that this task may not change: {named}"
    return Reason("forbidden_files", ". ".join([first, *sorted(causes), "Those edits are dropped"]))


def bad_shared_value(case: Case) -> Reason | None:
    write, _ = case.shared_write
    fault = write and case.roster.shared.fault(write, case.view.shared_writes())
    return Reason("bad_shared_value", fault) if fault else None


def shared_conflict(case: Case) -> Reason | None:
    write, since = case.shared_write
    conflict = write and case.roster.shared.conflict(write, case.view.shared_writes(), since)
    return Reason("shared_conflict", conflict) if conflict else None


def _failed_check(case: Case) -> Reason | None:
    if not (check := case.receipt.check):
        return None
    if_passed = f"`{check.command}` {check.ending}"
    case.record_decision("check", None if check.passed else check, if_passed)
    return None if check.passed else Reason("check_failed", f"the check {check}")


def _no_change(case: Case) -> Reason | None:
    change, view = case.receipt.change, case.view
    if change is None or change.files or case.receipt.check:  # None if there is no workspace
        return None
    if not view.must_edit(case.task_id) or view.is_split(case.task_id):
        return None  # it had nothing to write itself
    text = "it changed no file, and has no check to show that none needed changing"
    return Reason("no_change", text)


def _bad_receiver(case: Case) -> Reason | None:
    if case.receiver:
        return None
    sender, to = case.roster.roles[case.receipt.role], case.returned(Transfer).to
    allowed = ", ".join(sender.transfers_to)
    why = f"only to {allowed}" if allowed else "as its transfers_to is empty"
    return Reason("bad_receiver", f"{sender.id} cannot transfer to {to!r}, {why}", to=to)


def _not_attempted(case: Case) -> Reason | None:
    """In a team with `orchestration=`, a role may not pass on a task that it has not tried."""
    if not case.roster.orchestration or case.view.progress(case.task_id).has_attempted:
        return None
    if isinstance(split := (receipt := case.receipt).returned, Split):
        keeps_a_part = any(task.role in (None, receipt.role) for task in split.tasks)
        passes_all_on = split.tasks and not keeps_a_part
        if not passes_all_on or case.task_id == GOAL or has_submitted(case.view, receipt):
            return None
    text = "a role must attempt its task before it may pass it on"
    return Reason("not_attempted", f"{text}: bring an output, edits, or what it `tried`")


def _not_ready(case: Case) -> Reason | None:
    """A role that has `hints` must list one of them in its return's `signals`."""
    role, returned = case.roster.roles.get(case.receipt.role), case.receipt.returned
    if not (role and role.hints and isinstance(returned, Work | Verdict)):
        return None
    text = why_not_ready(role.hints, returned)
    if isinstance(returned, Work):
        case.record_decision(
            "readiness", text, f"it raised {', '.join(raised_signals(role.hints, returned))}"
        )
    return Reason("not_ready", text) if text else None


def _users_gates(case: Case) -> Reason | None:
    """Run the team's gates, the sender's gates and, for finished work, its reviewers' gates."""
    roster, sender, receiver = case.roster, case.receipt.role, None
    if case.input in Input.SUBMISSION:
        task, work = case.view.task(case.task_id), case.returned(Work)
        gate_owners = filter(None, [sender, *roster.reviewers_for(task, sender, work)])
        role_gates = [gate for role in gate_owners for gate in roster.role_for(role, task.id).gates]
    else:
        role_gates, receiver = (
            roster.roles[sender].gates,
            case.receiver.id if case.receiver else None,
        )
    for gate in [*case.gates, *role_gates]:
        name = getattr(gate, "__name__", type(gate).__name__)
        case.record_decision(
            name, reason := _call(gate, name, proposed_handoff(case.view, roster, receiver))
        )
        if reason:
            return reason
    return None


def _call(gate: Gate, name: str, handoff: Handoff) -> Reason | None:
    """Call one of the user's gates. A gate that is broken admits nothing."""
    try:
        answer: object = gate(handoff)
    except Exception as error:
        raised = to_json_value(Secrets().redact(f"{type(error).__name__}: {error}"))
        return Reason("broken_gate", f"the gate {name} raised {raised}", error=raised)
    if answer is None:
        return None
    if not isinstance(answer, str):
        text = f"the gate {name} returned a {type(answer).__name__}, not a string or None"
        return Reason("broken_gate", text)
    if not answer:
        return Reason("broken_gate", f"the gate {name} refused it")
    return Reason("gate", to_json_value(answer))


def _rejected_before(case: Case) -> Reason | None:
    if fingerprint(case.view, case.task_id, Fault.REJECTED) not in case.view.state["seen"]:
        return None
    return Reason("rejected_before", "it handed in the same work that a reviewer had rejected")


def _cycle(case: Case) -> Reason | None:
    if not (case.receiver and (roles := cycle(case.view, case.receiver.id))):
        return None
    return Reason("cycle", f"the task went round {' → '.join(roles)} with no new work", roles=roles)


def _stale(case: Case) -> Reason | None:
    if case.view.progress(case.task_id).stale < STALE_REPLIES:
        return None
    return Reason("stale", "its replies have twice brought almost nothing new")


def _landing_conflict(case: Case) -> Reason | None:
    landing = case.view.landing()
    return Reason("conflict", landing.refusal) if landing.refusal and landing.is_conflict else None


def _failed_landing(case: Case) -> Reason | None:
    refusal = case.view.landing().refusal
    return None if refusal is None else Reason("landing_failed", refusal)


def _broke_check(case: Case) -> Reason | None:
    if not (isinstance(audit := case.view.event, Audit) and audit.culprit):
        return None
    text = f"with this work on the branch, task {audit.broken!r} fails: {audit.red}"
    return Reason("broke_check", text)


_not_a_reviewer = _always("wrong_return", 'only a role with lane="reviewer" can give a verdict')
_goal_transfer = _always(
    "wrong_return", "the coordinator cannot transfer the goal: plan it, or finish it"
)
_no_verdict = _always(
    "no_verdict", "no verdict: a reviewer must return Verdict(approved, findings)"
)

# fmt: off
_HANDOFF = (
    Rule(Input.STARVED,                  Fault.BUDGET,   _starved),
    Rule(Input.FAILED,                   Fault.TURN,     _failed),
    Rule(Input.GAVE_UP,                  Fault.FINAL,    _failed),
    Rule(Input.VERDICT,                  Fault.TURN,     _not_a_reviewer),
    Rule(Input.ASK,                      Fault.TURN,     _forbidden_files),
    Rule(Input.SPLIT,                    Fault.TURN,     _bad_split),
    Rule(Input.SPLIT,                    Fault.TURN,     _not_attempted),
    Rule(Input.SPLIT,                    Fault.TURN,     bad_shared_value),
    Rule(Input.ANY_WORK,                 Fault.WORK,     _forbidden_files),
    Rule(Input.ANY_WORK,                 Fault.WORK,     bad_shared_value),
    Rule(Input.ANY_WORK | Input.SPLIT,   Fault.CONFLICT, shared_conflict),
    Rule(Input.SUBMISSION,               Fault.WORK,     _failed_check),
    Rule(Input.SUBMISSION,               Fault.WORK,     _no_change),
    Rule(Input.TO_WORKER,                Fault.TURN,     _bad_receiver),
    Rule(Input.TRANSFER,                 Fault.TURN,     _not_attempted),
    Rule(Input.ANY_WORK,                 Fault.TURN,     _not_ready),
    Rule(Input.ANY_WORK,                 Fault.WORK,     _users_gates),
    Rule(Input.SUBMISSION,               Fault.REPEAT,   _rejected_before),
    Rule(Input.TO_WORKER,                Fault.REPEAT,   _cycle),
    Rule(Input.TO_WORKER,                Fault.REPEAT,   _stale),
)

RULES: dict[str, tuple[Rule, ...]] = {
    "handoff": _HANDOFF,
    "scope": (
        Rule(Input.DONE,                 Fault.TURN,     _no_plan),
        Rule(Input.TRANSFER,             Fault.TURN,     _goal_transfer),
        Rule(Input.SPLIT,                Fault.TURN,     _too_many_plans),
        *_HANDOFF,
    ),
    "verdict": (
        Rule(Input.STARVED,              Fault.BUDGET,   _starved),
        Rule(Input.FAILED,               Fault.REVIEW,   _failed_review),
        Rule(Input.GAVE_UP,              Fault.FINAL,    _failed_review),
        Rule(~Input.VERDICT,             Fault.REVIEW,   _no_verdict),  # plain text too
        Rule(Input.REJECTION,            Fault.REJECTED, _findings),
        Rule(Input.APPROVAL,             Fault.REVIEW,   _not_ready),
        Rule(Input.APPROVAL,             Fault.WORK,     bad_shared_value),
        Rule(Input.APPROVAL,             Fault.CONFLICT, shared_conflict),
    ),
    "landing": (
        Rule(Input.LANDING,              Fault.CONFLICT, _landing_conflict),
        Rule(Input.LANDING,              Fault.WORK,     _failed_landing),
    ),
    "audit": (
        Rule(Input.AUDIT,                Fault.WORK,     _broke_check),
    ),
}
"""Each gate's rules, in order. The first that finds something refuses, and the rest do not run."""
# fmt: on
