"""The gates: conditional edges that name the next node, or refuse with a reason."""

from collections.abc import Callable, Iterator

from langgraph.types import Send

from handrail.nodes import Fault, refuse
from handrail.nodes.repeats import cycle, fingerprint
from handrail.state import (
    Audit,
    Failed,
    Gate,
    Handoff,
    Receipt,
    Roster,
    Starved,
    StateView,
    TeamState,
    Transfer,
    Verdict,
    Work,
    proposed_handoff,
)
from handrail.state.scopes import covers

Edge = Callable[[TeamState], str | Send]
Objections = Iterator[tuple[Fault, str]]


def handoff_gate(roster: Roster, *gates: Gate) -> Edge:
    """After `worker`: to `hand_off` or `send_back`. `gates` apply to every role."""

    def judge_handoff(state: TeamState) -> str | Send:
        for fault, feedback in _objections_to_turn(StateView(state), roster, gates):
            return refuse(state, feedback, fault=fault)
        return "hand_off"

    return judge_handoff


def verdict_gate(roster: Roster) -> Edge:
    """After `reviewer`: to `accept` or `send_back`. Only a `Verdict` can approve."""

    def judge_verdict(state: TeamState) -> str | Send:
        view = StateView(state)
        receipt = view.receipt()
        match returned := receipt.returned:
            case Verdict(approved=True):
                for fault, feedback in _objections_to_shared(view, roster, receipt.task_id):
                    return refuse(state, feedback, fault=fault)
                return "accept"
            case Verdict():
                findings = returned.findings or [f"{receipt.role} rejected it, with no findings"]
                return refuse(state, *findings, fault=Fault.REJECTED)
            case Starved():
                return refuse(state, _shortfall(returned), fault=Fault.BUDGET)
            case Failed():
                return refuse(state, f"no verdict: {returned.reason}", fault=Fault.REVIEW)
            case _:
                feedback = "no verdict: a reviewer must return Verdict(approved, findings)"
                return refuse(state, feedback, fault=Fault.REVIEW)

    return judge_verdict


def landing_gate(state: TeamState) -> str | Send:
    """After `lander`: to `accept` or `send_back`."""
    landing = StateView(state).landing()
    if landing.refusal is None:
        return "accept"
    return refuse(
        state, landing.refusal, fault=Fault.CONFLICT if landing.is_conflict else Fault.WORK
    )


def audit_gate(state: TeamState) -> str | Send:
    """After `auditor`: to `orchestrator`, or to `send_back` with the landing that broke a check."""
    audit = Audit.model_validate(state["arrivals"][-1])
    if audit.culprit is None:
        return "orchestrator"
    return refuse(state, f"with this work on the branch, task {audit.broken!r} fails: {audit.red}")


def _objections_to_turn(view: StateView, roster: Roster, gates: tuple[Gate, ...]) -> Objections:
    """In order of precedence. Only the first is asked for, so the rest are never worked out."""
    receipt = view.receipt()
    match returned := receipt.returned:
        case Starved():
            yield Fault.BUDGET, _shortfall(returned)
        case Failed():
            yield Fault.TURN, returned.reason or "the agent gave up, with no reason"
        case Verdict():
            yield Fault.TURN, 'only a role with lane="reviewer" can give a verdict'
        case _:
            yield from _objections_to_files(view, receipt)
            yield from _objections_to_shared(view, roster, receipt.task_id)
            if roster.hands_in(receipt.role, returned):
                yield from _objections_to_result(view, roster, returned, gates)
            elif isinstance(returned, Transfer):
                yield from _objections_to_transfer(view, roster, returned, gates)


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
        yield Fault.WORK, ". ".join([*said, "Those edits are dropped"])


def _objections_to_shared(view: StateView, roster: Roster, task_id: str) -> Objections:
    if write := view.shared_write(task_id):
        admitted = view.state["shared"]
        if landing := view.landing_write():
            admitted = {**admitted, "landing": landing.to_json()}
        if fault := roster.shared.fault(write, admitted):
            yield Fault.WORK, fault
        elif conflict := roster.shared.conflict(write, admitted, view.progress(task_id).since):
            yield Fault.CONFLICT, conflict


def _objections_to_result(
    view: StateView, roster: Roster, work: Work, gates: tuple[Gate, ...]
) -> Objections:
    receipt = view.receipt()
    task = view.task(receipt.task_id)
    if receipt.check and not receipt.check.passed:
        yield Fault.WORK, f"the check {receipt.check}"
    if receipt.change and task.writes and not receipt.change.files and not receipt.check:
        yield Fault.WORK, "it changed no file, and has no check to show that none needed changing"
    judges = [receipt.role, *roster.reviewers_for(task, receipt.role, work)]
    own = [gate for role in judges for gate in roster.roles[role].gates]
    yield from _objections_of_gates(view, [*gates, *own], receiver=None)
    if fingerprint(view, task.id, Fault.REJECTED) in view.state["seen"]:
        yield Fault.REPEAT, "it handed in the very work that a reviewer had rejected"


def _objections_to_transfer(
    view: StateView, roster: Roster, transfer: Transfer, gates: tuple[Gate, ...]
) -> Objections:
    sender = roster.roles[view.receipt().role]
    receiver = roster.receiver(sender.id, transfer.to)
    if receiver is None:
        allowed = ", ".join(sender.transfers_to)
        why = f"only to {allowed}" if allowed else "as its transfers_to is empty"
        yield Fault.TURN, f"{sender.id} cannot transfer to {transfer.to!r}, {why}"
        return
    yield from _objections_of_gates(view, [*gates, *sender.gates], receiver.id)
    if roles := cycle(view, receiver.id):
        yield Fault.REPEAT, f"the task went round {' → '.join(roles)} with no new work"


def _objections_of_gates(view: StateView, gates: list[Gate], receiver: str | None) -> Objections:
    for gate in gates:
        if (feedback := _ask(gate, proposed_handoff(view, receiver))) is not None:
            yield Fault.WORK, feedback


def _ask(gate: Gate, handoff: Handoff) -> str | None:
    """A gate that breaks admits nothing."""
    name = getattr(gate, "__name__", type(gate).__name__)
    try:
        answer: object = gate(handoff)
    except Exception as error:
        return f"the gate {name} raised {type(error).__name__}: {error}"
    if answer is None or isinstance(answer, str):
        return f"the gate {name} refused it" if answer == "" else answer
    return f"the gate {name} returned a {type(answer).__name__}, not a string or None"


def _shortfall(starved: Starved) -> str:
    return f"{starved.cap}: the turn needs {starved.needs}, and could not reserve that"
