"""The gates: conditional edges that name the next node, or send the work back with a reason.

What each gate refuses is the table `RULES`, in `rules/gates.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from langgraph.types import Send

from handrail import tracing
from handrail.models import Decision, Gate
from handrail.nodes.send_back import refuse
from handrail.rules.gates import Case, judge
from handrail.rules.routes import Destination, next_node, require_run
from handrail.state import Roster, StateView, TeamState
from handrail.state.roster import EMPTY_ROSTER
from handrail.threads import setting

Edge = Callable[[TeamState], str | Send]

_decisions: ContextVar[list[Decision] | None] = ContextVar("handrail_decisions", default=None)


def handoff_gate(roster: Roster, *gates: Gate) -> Edge:
    """Make the edge after `worker`. It goes to `orchestrator`, `extend`, `park` or `send_back`.

    Args:
        roster: The team's roles and limits.
        *gates: Functions that judge the work of every role. Each takes the `Handoff`, and returns
            None to admit it or a string to refuse it.

    Example:
        >>> from handrail import Role
        >>> from handrail.graph import handoff_gate
        >>> from handrail.state import Roster
        >>> def is_short(handoff):
        ...     return "Use fewer words." if len(handoff.output) > 80 else None
        >>> edge = handoff_gate(Roster([Role(id="writer", agent=print)]), is_short)
    """

    def judge_handoff(state: TeamState) -> str | Send:
        return _run_gate("handoff", "it passed every rule", state, roster, gates)

    return judge_handoff


def scope_gate(roster: Roster) -> Edge:
    """Make the edge after `coordinator`. It is `handoff_gate` with more rules, for plans.

    Args:
        roster: The team's roles and limits.

    Example:
        >>> def add_to(graph, roster):
        ...     graph.add_conditional_edges("coordinator", scope_gate(roster))
    """

    def judge_scope(state: TeamState) -> str | Send:
        return _run_gate("scope", "it is within the goal's scope", state, roster)

    return judge_scope


def verdict_gate(roster: Roster) -> Edge:
    """Make the edge after `reviewer`. An approval goes to `orchestrator`, all else to `send_back`.

    Args:
        roster: The team's roles and limits.

    Example:
        >>> def add_to(graph, roster):
        ...     graph.add_conditional_edges("reviewer", verdict_gate(roster))
    """

    def judge_verdict(state: TeamState) -> str | Send:
        return _run_gate("verdict", "the reviewer approves", state, roster)

    return judge_verdict


def landing_gate(state: TeamState) -> str | Send:
    """The edge after `lander`. Work that did not land goes to `send_back`.

    Args:
        state: The state, whose latest event is a landing.

    Example:
        >>> def add_to(graph):
        ...     graph.add_conditional_edges("lander", landing_gate)
    """
    return _run_gate("landing", "its edits apply to the branch, and its check passes there", state)


def audit_gate(state: TeamState) -> str | Send:
    """The edge after `auditor`. A task whose landing broke another's check goes to `send_back`.

    Args:
        state: The state, whose latest event is an audit.

    Example:
        >>> def add_to(graph):
        ...     graph.add_conditional_edges("auditor", audit_gate)
    """
    return _run_gate("audit", "the checks pass together", state)


@contextmanager
def collecting_decisions() -> Iterator[list[Decision]]:
    """Give a list that the gates add their decisions to, as an edge cannot write to the state."""
    decisions: list[Decision] = []
    with setting(_decisions, decisions):
        yield decisions


def _run_gate(
    gate: str,
    if_admitted: str,
    state: TeamState,
    roster: Roster = EMPTY_ROSTER,
    gates: Sequence[Gate] = (),
) -> str | Send:
    require_run(state)
    case = Case(view := StateView(state), roster, gates)
    task_id = getattr(view.event, "task_id", None)
    with tracing.span(f"gate {gate}", {"handrail.gate": gate, "handrail.task.id": task_id}) as note:
        fault, reasons = judge(gate, case) or (None, [])
        note({"handrail.gate.admitted": fault is None})
    case.record_decision(gate, "\n".join(map(str, reasons)) if fault else None, if_admitted)
    if (decisions := _decisions.get()) is not None:
        decisions += case.decisions
    return refuse(state, *reasons, fault=fault) if fault else Destination(next_node(view.event))
