"""What each gate refuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum

from handrail.models import (
    GOAL,
    Ask,
    Decision,
    Done,
    Failed,
    Gate,
    Handoff,
    Reason,
    Receipt,
    Split,
    Starved,
    Transfer,
    Verdict,
    Work,
)
from handrail.models.globs import covers
from handrail.models.returns import raised_signals, why_not_ready
from handrail.models.values import to_json_value
from handrail.rules.caps import STALE_REPLIES
from handrail.rules.repeats import cycle, fingerprint
from handrail.rules.splits import OutOfScope, extension
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.state.handoffs import proposed_handoff
from handrail.state.shared import SharedWrite


class Fault(StrEnum):
    """What was wrong, which decides what it costs the task."""

    WORK = "work"
    """The work did not pass. It uses an attempt, and the same work again is a repeat."""
    REJECTED = "rejected"
    """A reviewer said no. The same, and that work will not be reviewed again."""
    TURN = "turn"
    """The turn brought nothing to judge. It uses an attempt."""
    REVIEW = "review"
    """The review brought no verdict. It is asked for again, at no cost to the worker."""
    CONFLICT = "conflict"
    """Another task got there first. No attempt is used."""
    BUDGET = "budget"
    """The turn could not reserve. No attempt is used."""
    REPEAT = "repeat"
    """The task is going round in circles, and ends."""
    FINAL = "final"
    """The agent says that no further try could do better, and the task ends."""


_heard: ContextVar[list[Decision] | None] = ContextVar("handrail_decisions", default=None)


@contextmanager
def listening() -> Iterator[list[Decision]]:
    heard: list[Decision] = []
    before = _heard.set(heard)
    try:
        yield heard
    finally:
        _heard.reset(before)


def tell(gate: str, refusal: str | None, admission: str = "it has no objection") -> None:
    if (heard := _heard.get()) is not None:
        heard.append(Decision(gate=gate, admitted=refusal is None, reason=refusal or admission))


def has_submitted(view: StateView, receipt: Receipt) -> bool:
    """Whether the task's latest work was that role's own, and was offered as finished."""
    index = view.progress(receipt.task_id).work
    earlier = None if index is None else view.receipt(index)
    return bool(earlier and earlier.role == receipt.role and isinstance(earlier.returned, Done))


Objections = Iterator[tuple[Fault, Reason]]


def objections_to_turn(view: StateView, roster: Roster, gates: tuple[Gate, ...]) -> Objections:
    """Only the first is asked for, so the rest are never worked out."""
    receipt = view.receipt()
    match returned := receipt.returned:
        case Starved():
            yield Fault.BUDGET, shortfall(returned)
        case Failed():
            fault = Fault.TURN if returned.retry else Fault.FINAL
            yield fault, Reason("failed", returned.reason or "no reason given")
        case Split():
            yield from _objections_to_split(view, roster, returned)
        case Verdict():
            yield (
                Fault.TURN,
                Reason("wrong_return", 'only a role with lane="reviewer" can give a verdict'),
            )
        case Ask():
            for _, said in _objections_to_files(view, receipt):
                yield Fault.TURN, said
        case _:
            yield from _objections_to_files(view, receipt)
            yield from objections_to_shared(view, roster, receipt.task_id)
            if roster.is_submission(receipt.role, returned):
                yield from _objections_to_result(view, roster, returned, gates)
            elif isinstance(returned, Transfer):
                yield from _objections_to_transfer(view, roster, returned, gates)


def _objections_to_split(view: StateView, roster: Roster, split: Split) -> Objections:
    receipt = view.receipt()
    try:
        extension(view, roster, receipt.task_id, split)
    except OutOfScope as refusal:
        yield Fault.TURN, Reason(refusal.code, str(refusal))
    is_all_for_others = all(task.role not in (None, receipt.role) for task in split.tasks)
    if is_all_for_others and receipt.task_id != GOAL and not has_submitted(view, receipt):
        yield from _objections_to_passing_on(view, roster)
    write = view.shared_write(receipt.task_id, view.now)
    for fault, said in _against(view, roster, write, view.leases[receipt.lease_id].since):
        yield Fault.TURN if fault == Fault.WORK else fault, said


def _objections_to_files(view: StateView, receipt: Receipt) -> Objections:
    if receipt.change and (paths := receipt.change.forbidden):
        named = ", ".join(paths[:50]) + (f" and {len(paths) - 50} more" if paths[50:] else "")
        writes = view.task(receipt.task_id).writes
        rules = {
            "They are protected, or lead out of the repository"
            if covers(writes, path)
            else f"Its writes are {', '.join(writes) or 'empty, so it is read-only'}"
            for path in paths
        }
        said = [f"it changed files that this task may not change: {named}", *sorted(rules)]
        yield Fault.WORK, Reason("forbidden_files", ". ".join([*said, "Those edits are dropped"]))


def objections_to_shared(view: StateView, roster: Roster, task_id: str) -> Objections:
    return _against(view, roster, view.shared_write(task_id), view.progress(task_id).since)


def _against(view: StateView, roster: Roster, write: SharedWrite | None, since: int) -> Objections:
    if write:
        admitted = view.admitted()
        if fault := roster.shared.fault(write, admitted):
            yield Fault.WORK, Reason("bad_shared_value", fault)
        elif conflict := roster.shared.conflict(write, admitted, since):
            yield Fault.CONFLICT, Reason("shared_conflict", conflict)


def _objections_to_result(
    view: StateView, roster: Roster, work: Work, gates: tuple[Gate, ...]
) -> Objections:
    receipt = view.receipt()
    task = view.task(receipt.task_id)
    if check := receipt.check:
        tell("check", None if check.passed else str(check), f"`{check.command}` exited 0")
        if not check.passed:
            yield Fault.WORK, Reason("check_failed", f"the check {check}")
    has_evidence = not receipt.change or receipt.change.files or receipt.check
    if task.writes and not has_evidence and not view.planned(task.id).parts:
        yield (
            Fault.WORK,
            Reason(
                "no_change",
                "it changed no file, and has no check to show that none needed changing",
            ),
        )
    if isinstance(work, Transfer):
        yield from _objections_to_passing_on(view, roster)
    yield from _objections_to_signals(view, roster, work)
    judges = [receipt.role, *roster.reviewers_for(task, receipt.role, work)]
    own = [gate for role in judges if role for gate in roster.acting(role, task.id).gates]
    yield from _objections_of_gates(view, roster, [*gates, *own], receiver=None)
    if fingerprint(view, task.id, Fault.REJECTED) in view.state["seen"]:
        yield (
            Fault.REPEAT,
            Reason("rejected_before", "it handed in the very work that a reviewer had rejected"),
        )


def _objections_to_transfer(
    view: StateView, roster: Roster, transfer: Transfer, gates: tuple[Gate, ...]
) -> Objections:
    sender = roster.roles[view.receipt().role]
    receiver = roster.receiver(sender.id, transfer.to)
    if receiver is None:
        allowed = ", ".join(sender.transfers_to)
        why = f"only to {allowed}" if allowed else "as its transfers_to is empty"
        yield (
            Fault.TURN,
            Reason("bad_receiver", f"{sender.id} cannot transfer to {transfer.to!r}, {why}"),
        )
        return
    yield from _objections_to_passing_on(view, roster)
    yield from _objections_to_signals(view, roster, transfer)
    yield from _objections_of_gates(view, roster, [*gates, *sender.gates], receiver.id)
    if roles := cycle(view, receiver.id):
        yield (
            Fault.REPEAT,
            Reason("cycle", f"the task went round {' → '.join(roles)} with no new work"),
        )
    if view.progress(view.receipt().task_id).stale >= STALE_REPLIES:
        yield Fault.REPEAT, Reason("stale", "its replies have twice brought almost nothing new")


def _objections_to_passing_on(view: StateView, roster: Roster) -> Objections:
    if roster.orchestration and not view.progress(view.receipt().task_id).has_attempted:
        said = "bring an output, edits, or what it `tried`"
        yield (
            Fault.TURN,
            Reason(
                "not_attempted", f"a lane must attempt its work before it may pass it on: {said}"
            ),
        )


def _objections_to_signals(view: StateView, roster: Roster, work: Work) -> Objections:
    if (role := view.receipt().role) and (hints := roster.roles[role].hints):
        feedback = why_not_ready(hints, work)
        tell("readiness", feedback, f"it raised {', '.join(raised_signals(hints, work))}")
        if feedback:
            yield Fault.TURN, Reason("not_ready", feedback)


def _objections_of_gates(
    view: StateView, roster: Roster, gates: list[Gate], receiver: str | None
) -> Objections:
    for gate in gates:
        name = getattr(gate, "__name__", type(gate).__name__)
        feedback = _ask(gate, name, proposed_handoff(view, roster, receiver))
        tell(name, str(feedback) if feedback else None)
        if feedback is not None:
            yield Fault.WORK, feedback


def _ask(gate: Gate, name: str, handoff: Handoff) -> Reason | None:
    """A gate that breaks admits nothing."""
    try:
        answer: object = gate(handoff)
    except Exception as error:
        return Reason(
            "broken_gate",
            to_json_value(
                Secrets().hidden_in(f"the gate {name} raised {type(error).__name__}: {error}")
            ),
        )
    if answer is None:
        return None
    if isinstance(answer, str):
        return (
            Reason("gate", to_json_value(answer))
            if answer
            else Reason("broken_gate", f"the gate {name} refused it")
        )
    return Reason(
        "broken_gate", f"the gate {name} returned a {type(answer).__name__}, not a string or None"
    )


def shortfall(starved: Starved) -> Reason:
    return Reason(
        "starved", f"{starved.cap}: the turn needs {starved.needs}, and could not reserve that"
    )
