"""handrail itself, under the same scripts. It runs in its own environment, and not the peers'."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain_core.outputs import ChatResult

import handrail
from handrail import Goal, Limits, Role, Team, Transfer, Turn

from .on_langgraph import ScriptedModel
from .peer import Peer, Setup, Task
from .scripts import FIRST, GOAL, INPUT_TOKENS, OUTPUT_TOKENS, PARTNER, Reply, Script, take_step


class Passer(ScriptedModel):
    """The work goes in the transfer, since the receiver is not shown the sender's messages."""

    def result_of(self, reply: Reply) -> ChatResult:
        result = super().result_of(Reply("", reply.tool, reply.call_id))
        result.generations[0].message.tool_calls[0]["args"] = {"brief": GOAL, "output": reply.text}
        return result


def rally(script: Script, setup: Setup) -> str:
    def speak(turn: Turn) -> Transfer:
        reply = script.reply(turn.role.id, turn.handoff)
        return Transfer(PARTNER[turn.role.id], output=reply.text)

    roles = [
        Role(
            id=name,
            agent=speak if setup.lean else Passer(script=script, speaker=name),
            transfers_to=[partner],
        )
        for name, partner in PARTNER.items()
    ]
    limits = Limits(max_handoffs=setup.most_turns, max_attempts=1) if setup.most_turns else None
    goal = Goal(id="rally", tasks=[handrail.Task(id="work", brief=GOAL, role=FIRST)])
    result = Team(roles, limits).run(goal, setup.db)
    return f"a result, with the reason `{result.tasks['work'].reason}`"


def schedule(script: Script, tasks: Sequence[Task], lanes: int) -> None:
    def work(turn: Turn) -> str:
        return ScriptedModel(script=script, speaker=turn.handoff.task_id).invoke(GOAL).text

    listed = [
        handrail.Task(id=task["id"], after=task["after"], estimate=task["estimate"])
        for task in tasks
    ]
    team = Team([Role(id="worker", agent=work)], Limits(max_children=lanes))
    with TemporaryDirectory() as folder:
        team.run(Goal(id="schedule", tasks=listed), Path(folder, "runs.db"))


def spend(script: Script, names: Sequence[str], tokens: int) -> None:
    roles = [
        Role(
            id=name,
            agent=ScriptedModel(script=script, speaker=name),
            tools=[take_step],
            max_output_tokens=OUTPUT_TOKENS,
        )
        for name in names
    ]
    # handrail reserves by the size of the prompt, so that must be as long as the script bills it.
    brief = GOAL.ljust(4 * INPUT_TOKENS, ".")
    tasks = [handrail.Task(id=name, brief=brief, role=name) for name in names]
    Team(roles, Limits(max_children=len(names), max_tokens=tokens)).run(
        Goal(id="spend", tasks=tasks)
    )


PEER = Peer(
    package="handrail",
    rally=rally,
    default_setting="chat models",
    lean_setting="functions",
    schedule=schedule,
    schedule_setting="longest remaining path first, on SQLite",
    spend=spend,
    spend_setting="max_tokens",
)
