"""The lightest way: one task's typed output is the next one's input."""

from pydantic import BaseModel

from handrail import Goal, Role, Task, Team, Turn
from handrail.testing import ScriptedModel


class Survey(BaseModel):
    species: list[str]


def report(turn: Turn) -> str:
    survey: Survey = turn.handoff.inputs["survey"]
    return f"We saw {len(survey.species)} species."


model = ScriptedModel(["Owls, mostly.", '{"species": ["barn owl", "tawny owl"]}'])  # one repair
team = Team([Role(id="spotter", agent=model, output=Survey), Role(id="reporter", agent=report)])
tasks = [
    Task(id="survey", role="spotter", brief="List the birds in the wood"),
    Task(id="report", role="reporter", after=["survey"]),
]
result = team.run(Goal(id="birds", tasks=tasks))

assert result.tasks["report"].output == "We saw 2 species."
print(result.tasks["report"].output)
