"""A run of SmolLM2-360M-Instruct under llama.cpp, replayed with no server and no key.

Its recording is also a sample of format 1, which every later handrail must read.
"""

import pytest

from handrail import Divergence, Goal, Limits, Role, Task, Team

pytestmark = pytest.mark.replays_itself


def crew(instructions="Answer in one short sentence."):
    writer = Role(
        id="writer",
        agent="openai:local",
        base_url="http://127.0.0.1:18471/v1",
        instructions=instructions,
        max_output_tokens=80,
    )
    return Team([writer], Limits(max_children=2, max_tokens=20_000))


GOAL = Goal(
    id="birds",
    tasks=[
        Task(id="owls", brief="Give one fact about owls.", check="grep -i owl"),
        Task(id="larks", brief="Give one fact about larks.", check="grep -i lark"),
        Task(id="both", brief="What do they have in common?", after=["owls", "larks"]),
    ],
)


def test_birds(recorded, monkeypatch):
    result = recorded.run(crew(), GOAL)
    assert result.status == "done" and result.spend.by_role["writer"].tokens > 100
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    assert crew().replay(recorded.path) == result
    with pytest.raises(Divergence, match=r"roles\.writer\.instructions"):
        crew("Answer at length.").replay(recorded.path)
