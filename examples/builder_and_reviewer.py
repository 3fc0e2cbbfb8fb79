from handrail import Goal, Limits, Role, Task, Team
from handrail.testing import ScriptedModel

builder = Role(id="builder", agent=ScriptedModel(["Owls hunt at night."]))  # or "openai:gpt-4o"
reviewer = Role(id="reviewer", lane="reviewer", agent=ScriptedModel(['{"approved": true}']))
goal = Goal(id="owls", tasks=[Task(id="fact", brief="One fact about owls", rubric="It is true")])
result = Team([builder, reviewer], Limits(max_tokens=20_000)).run(goal)
assert result.status == "done"
