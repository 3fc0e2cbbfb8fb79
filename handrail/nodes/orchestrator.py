"""The one decider: it takes in the goal, places what came back, and grants the leases."""

from handrail.errors import plural
from handrail.nodes.draft import Draft, Node
from handrail.nodes.intake import take_in
from handrail.nodes.limits import budget_cap, default_steps
from handrail.nodes.readiness import follow_up, survey
from handrail.nodes.schedule import Scheduler
from handrail.state import Audit, Halt, Kind, Opened, Roster, TeamState, Update


def orchestrator(roster: Roster) -> Node:
    def decide(state: TeamState) -> Update:
        if state.get("goal") or state.get("phase") != "running":
            return take_in(state, roster)
        draft = Draft(state)
        match arrival := draft.arrival:
            case Halt():
                return {}
            case Opened():
                _open(draft, roster, arrival)
                survey(draft, roster)
            case Audit():
                survey(draft, roster)
            case _:
                follow_up(draft, roster, arrival.task_id)
        Scheduler(draft, roster).assign()
        return draft.update()

    return decide


def _open(draft: Draft, roster: Roster, opened: Opened) -> None:
    draft.writes["default_steps"] = default_steps(draft, roster)
    draft.max_steps = draft.limits.max_steps or draft.writes["default_steps"]
    if draft.now == 0:
        where = f", on {opened.branch} from {opened.head}" if opened.branch else ""
        tasks = plural(len(draft.state["tasks"]), "task")
        draft.log(Kind.OPENED, f"goal {draft.goal.id}, {tasks}{where}")
    elif opened.limits or draft.leases:
        changes = [f"{name} is now {value}" for name, value in opened.limits.items()]
        taken_up = [f"taking up {lease_id}" for lease_id in draft.leases]
        draft.log(Kind.OPENED, "resumed: " + ", ".join(changes + taken_up))
    if draft.state.get("audit") == "failed":
        draft.writes["audit"] = "due"
    for notice in opened.notices:
        draft.log(Kind.NOTICE, notice)
    for *_, task_id in draft.state["queue"]:
        starved = draft.progress(task_id).starved
        if starved and not budget_cap(draft, starved.needs) and starved.cap != "max_task_usd":
            draft.patch(task_id, starved=None)
