"""From an objective alone: a coordinator plans, two workers research and build, a reviewer judges.

The models are scripted, so this needs no key. Any chat model or agent can take their place.
"""

from langchain.agents import create_agent

from handrail import Goal, Limits, Role, Team
from handrail.testing import ScriptedModel, tool_call


def search(query: str) -> str:
    """Search the library catalogue."""
    return "csv is in Python's standard library."


plan = tool_call("delegate", id="research", role="researcher", brief="Pick a way to read CSV")
plan.tool_calls += tool_call(
    "delegate", id="build", role="builder", brief="Write the reader", after=["research"]
).tool_calls
lead = ScriptedModel([plan, "Use `rows = list(csv.reader(file))`, which needs no package."])
researcher = create_agent(ScriptedModel([tool_call("search", query="CSV"), "Use csv."]), [search])
builder = ScriptedModel(["rows = pandas.read_csv(file)", "rows = list(csv.reader(file))"])
critic = ScriptedModel(
    lambda call: (
        '{"approved": false, "findings": ["pandas is not in the standard library."]}'
        if "pandas" in call.text
        else '{"approved": true}'
    )
)

team = Team(
    [
        Role(id="lead", agent=lead, lane="orchestrator"),
        Role(id="researcher", agent=researcher, instructions="Find out what exists."),
        Role(id="builder", agent=builder, instructions="Write short Python."),
        Role(id="critic", agent=critic, lane="reviewer"),
    ],
    Limits(max_children=2, max_tokens=50_000),
)
goal = Goal(
    id="csv",
    objective="Show how to read a CSV file",
    constraints=["Standard library only"],
    check="grep csv.reader",
    rubric="A newcomer could use it",
)
result = team.run(goal)

assert (result.status, list(result.tasks)) == ("done", ["research", "build"])
print(result.output)
print(result.spend)
