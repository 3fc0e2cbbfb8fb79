"""A worker asks another role a question, and keeps its task."""

from handrail import Goal, Role, Task, Team, Turn


def write(turn: Turn) -> str:
    if not turn.inbox:
        turn.send("expert", "How far can an owl turn its head?")
        return "Owls can turn their heads a long way."
    return f"Owls can turn their heads {turn.inbox[0].payload} degrees."


def advise(turn: Turn) -> None:
    for message in turn.inbox:
        turn.send(message.sender, 270)


team = Team([Role(id="writer", agent=write), Role(id="expert", agent=advise)])
result = team.run(Goal(id="owls", tasks=[Task(id="fact", role="writer")]))

assert result.tasks["fact"].output == "Owls can turn their heads 270 degrees."
print(result.tasks["fact"].output)
