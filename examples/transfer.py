"""A model passes its task to a peer with a tool call, and says what it has already tried."""

from handrail import Goal, Role, Task, Team, Turn
from handrail.testing import ScriptedModel, tool_call


def billing(turn: Turn) -> str:
    return f"{turn.handoff.brief}: done, without repeating {turn.handoff.tried[0]}."


triage = ScriptedModel([tool_call("transfer_to_billing", brief="Refund it", tried=["the FAQ"])])
team = Team(
    [Role(id="triage", agent=triage, transfers_to=["billing"]), Role(id="billing", agent=billing)]
)
result = team.run(Goal(id="support", tasks=[Task(id="ticket", brief="I was charged twice")]))

assert result.tasks["ticket"].output == "Refund it: done, without repeating the FAQ."
print(result.tasks["ticket"].output)
