"""A team behind LangGraph's server: run `langgraph dev` in this folder."""

from handrail import Ask, Role, Team, Turn, Verdict


def write(turn: Turn) -> str | Ask:
    if not turn.handoff.answers:
        return Ask("Who is it for?")
    return f"{turn.handoff.brief}, for {turn.handoff.answers[-1].text}."


team = Team(
    [
        Role(id="writer", agent=write),
        Role(id="editor", agent=lambda turn: Verdict(approved=True), lane="reviewer"),
    ]
)
graph = team.graph().compile()  # with no checkpointer: the server brings its own
