"""The gates: conditional edges that name the next node, or refuse with a reason."""

from collections.abc import Callable
from functools import wraps

from langgraph.types import Send

from handrail import tracing
from handrail.models import Audit, Done, Failed, Gate, Reason, Split, Starved, Transfer, Verdict
from handrail.models.returns import why_not_ready
from handrail.nodes import refuse
from handrail.rules.caps import may_replan
from handrail.rules.gates import Fault, objections_to_shared, objections_to_turn, shortfall, tell
from handrail.rules.routes import next_node, require_run
from handrail.state import Roster, TeamState
from handrail.state.view import SharedView

Edge = Callable[[TeamState], str | Send]


def telling(gate: str, admission: str) -> Callable[[Edge], Edge]:
    def decorate(edge: Edge) -> Edge:
        @wraps(edge)
        def judge(state: TeamState) -> str | Send:
            require_run(state)
            task_id = state["arrivals"][-1].get("task_id")
            about: tracing.Attributes = {"handrail.gate": gate, "handrail.task.id": task_id}
            with tracing.span(f"gate {gate}", about) as note:
                way = edge(state)
                note({"handrail.gate.admitted": not isinstance(way, Send)})
            tell(gate, way.arg["entry"]["reason"] if isinstance(way, Send) else None, admission)
            return way

        return judge

    return decorate


def handoff_gate(roster: Roster, *gates: Gate) -> Edge:
    """After `worker`: to `orchestrator`, `extend`, `park` or `send_back`. `gates` bind all."""

    @telling("handoff", "nothing stands against it")
    def judge_handoff(state: TeamState) -> str | Send:
        return _judge_turn(state, roster, gates)

    return judge_handoff


def scope_gate(roster: Roster) -> Edge:
    """After `coordinator`: a plan goes to `extend`, and the whole to `orchestrator`."""

    @telling("scope", "it is within the goal's scope")
    def judge_scope(state: TeamState) -> str | Send:
        view = SharedView(state)
        match view.receipt().returned:
            case Done() if not view.task_ids:
                return refuse(
                    state,
                    Reason("no_plan", "there are no tasks yet: plan them first"),
                    fault=Fault.TURN,
                )
            case Transfer():
                feedback = "the coordinator cannot transfer the goal: it plans, or combines"
                return refuse(state, Reason("wrong_return", feedback), fault=Fault.TURN)
            case Split() if view.task_ids and not may_replan(view):
                feedback = f"max_replans: it has had its {view.limits.max_replans}"
                return refuse(state, Reason("max_replans", feedback), fault=Fault.TURN)
        return _judge_turn(state, roster, ())

    return judge_scope


def _judge_turn(state: TeamState, roster: Roster, gates: tuple[Gate, ...]) -> str | Send:
    view = SharedView(state)
    for fault, feedback in objections_to_turn(view, roster, gates):
        return refuse(state, feedback, fault=fault)
    return next_node(view.receipt().returned)


def verdict_gate(roster: Roster) -> Edge:
    """After `reviewer`: to `orchestrator` or `send_back`. Only a `Verdict` can approve."""

    @telling("verdict", "the reviewer approves")
    def judge_verdict(state: TeamState) -> str | Send:
        view = SharedView(state)
        receipt = view.receipt()
        match returned := receipt.returned:
            case Verdict(approved=True):
                if said := why_not_ready(roster.roles[receipt.role].hints, returned):
                    return refuse(state, Reason("not_ready", said), fault=Fault.REVIEW)
                for fault, feedback in objections_to_shared(view, roster, receipt.task_id):
                    return refuse(state, feedback, fault=fault)
                return "orchestrator"
            case Verdict():
                findings = returned.findings or [f"{receipt.role} rejected it, with no findings"]
                return refuse(
                    state, *(Reason("rejected", each) for each in findings), fault=Fault.REJECTED
                )
            case Starved():
                return refuse(state, shortfall(returned), fault=Fault.BUDGET)
            case Failed():
                fault = Fault.REVIEW if returned.retry else Fault.FINAL
                return refuse(
                    state, Reason("no_verdict", f"no verdict: {returned.reason}"), fault=fault
                )
            case _:
                feedback = Reason(
                    "no_verdict", "no verdict: a reviewer must return Verdict(approved, findings)"
                )
                return refuse(state, feedback, fault=Fault.REVIEW)

    return judge_verdict


@telling("landing", "nothing stands against it on the head of the branch")
def landing_gate(state: TeamState) -> str | Send:
    """After `lander`: to `orchestrator` or `send_back`."""
    landing = SharedView(state).landing()
    if landing.refusal is None:
        return "orchestrator"
    return refuse(
        state,
        Reason("conflict" if landing.is_conflict else "landing_failed", landing.refusal),
        fault=Fault.CONFLICT if landing.is_conflict else Fault.WORK,
    )


@telling("audit", "the checks pass together")
def audit_gate(state: TeamState) -> str | Send:
    """After `auditor`: to `orchestrator`, or to `send_back` with the landing that broke a check."""
    audit = Audit.model_validate(state["arrivals"][-1])
    if audit.culprit is None:
        return "orchestrator"
    return refuse(
        state,
        Reason(
            "broke_check", f"with this work on the branch, task {audit.broken!r} fails: {audit.red}"
        ),
    )
