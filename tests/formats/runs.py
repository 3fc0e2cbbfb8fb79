"""The runs that the samples hold. Samples are replayed against them, so only add to this file."""

import json
import os
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated

import httpx2
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from typing_extensions import TypedDict

from handrail import (
    Ask,
    Done,
    Goal,
    Limits,
    Role,
    Split,
    Task,
    Team,
    Transfer,
    Verdict,
    Workflow,
    durable,
)
from handrail.reducers import append
from handrail.spec import load_spec


class Notes(TypedDict):
    facts: Annotated[list[str], append]


ARTICLE = Goal(
    id="article",
    objective="Write about owls 🦉",
    constraints=["Be brief"],
    check="grep Owls",
    tasks=[
        Task(id="research", role="researcher", priority=1),
        Task(id="title", role="writer", priority=1),
        Task(id="legal", role="writer", approval=True, reviewers=[], priority=1),
        Task(id="draft", role="writer", after="research", rubric="It has a source"),
        Task(id="index", role="writer", reviewers=[]),
        Task(id="cover", role="writer"),
        Task(id="print", role="writer", after="cover"),
    ],
)


def newsroom(on_turn=lambda turn: None):
    """`on_turn` is called with each turn, while that has a reservation open."""

    def paid(agent):
        def call(turn):
            with turn.reserve(tokens=100, usd=0.02) as charge:
                on_turn(turn)
                charge.settle(tokens=60, usd=0.01)
            return agent(turn)

        return call

    roles = [
        Role(id="lead", agent=paid(lambda turn: "Owls, in full"), lane="orchestrator"),
        Role(id="researcher", agent=paid(_research)),
        Role(id="writer", agent=paid(_write), transfers_to="polisher", gates=[_is_filled]),
        Role(id="polisher", agent=paid(_polish), hints="polished", max_usd=1),
        Role(id="editor", agent=paid(_review), lane="reviewer", instructions="Be fair"),
    ]
    return Team(roles, Limits(max_tokens=600, max_usd=2), shared=Notes)


def see_through(team, run_id, db):
    """What a person does in the morning: raise the cap, answer, and retry."""
    result = team.resume(run_id, db, Limits(max_tokens=10_000))
    while result.status != "done":
        answers = {
            each.id: "yes" if each.is_approval else "Simulation" for each in result.questions
        }
        retry = {name: "Use blue" for name, task in result.tasks.items() if task.status == "failed"}
        assert answers or retry
        result = team.resume(run_id, db, answers=answers, retry=retry)
    return result


def _research(turn):
    return Done({"hunts": "at night"}, shared={"facts": [f"Read for {turn.handoff.task_id}"]})


def _write(turn):
    handoff = turn.handoff
    match handoff.task_id:
        case "title" if not handoff.answers:
            return Ask("Which title?")
        case "draft":
            turn.send("researcher", "Any more?")
            return Transfer("polisher", "Polish it", f"Owls: {turn.shared['facts']}", tried="verse")
        case "index" if not handoff.inputs:
            return Split([Task(id="a-m"), Task(id="n-z", after="a-m")])
        case "cover" if not handoff.answers:
            return "TODO"
        case "print" if handoff.attempt == 1:
            raise RuntimeError("out of ink")
    return f"The {handoff.task_id}"


def _polish(turn):
    return "Owls hunt." + " Source: a guide." * bool(turn.handoff.feedback)


def _review(turn):
    is_sound = not turn.handoff.rubric or "Source" in turn.handoff.output
    return Verdict(is_sound, [] if is_sound else ["It has no source"])


def _is_filled(handoff):
    return "Fill it in" if handoff.output == "TODO" else None


# The second task's first try fails its check, and a file called `die` ends the driver in the third.
_FIXER = """
case "$HANDRAIL_TURN_ID" in
  */b/1) echo wrong > b ;;
  */c/*) if [ -e "$DIE" ]; then kill -9 $PPID; fi; echo mended > c ;;
  *) task="${HANDRAIL_TURN_ID#*/}"; echo mended > "${task%/*}" ;;
esac
echo '{"kind": "done", "usage": {"usd": 0.25}}'
"""


def repair():
    """A spec for the repository `repo`, in the current folder."""
    spec = {
        "goal_id": "repair",
        "limits": {"max_usd": 5},
        "workspace": {"repo": "repo", "guard": "test -e a"},
        "roles": [
            {"agent_id": "fixer", "command": ["sh", "-c", _FIXER]},
            {"agent_id": "reviewer", "command": "true"},
        ],
        "tasks": [{"each": [*"abc"], "writes": "{item}", "check": "grep mended {item}"}],
    }
    Path("repair.json").write_text(json.dumps(spec))
    return load_spec("repair.json")


# From format 2 on: model calls, durable functions and workflows.

SURVEY = Goal(
    id="survey", tasks=[Task(id="owls", brief="Owls 🦉"), Task(id="larks", brief="Larks")]
)
looked_up = []


@dataclass
class Sighting:
    bird: str
    day: date


@durable
def _look_up(bird):
    looked_up.append(bird)
    return Sighting(bird, date(2001, 2, 3))


def _chat(*questions):
    """With no SDK, whose requests may change from one of its releases to the next."""
    url, messages = f"{os.environ['OPENAI_BASE_URL']}/chat/completions", []
    for question in questions:
        messages.append({"role": "user", "content": question})
        reply = httpx2.post(url, json={"model": "gpt-4o", "messages": messages})
        messages.append(reply.json()["choices"][0]["message"])
    return messages[-1]["content"]


def surveyors(on_turn=lambda turn: None, question="Where?"):
    """`on_turn` is called in each turn, after its calls."""

    def survey(turn):
        answer = _chat(f"Seen: {_look_up(turn.handoff.brief).bird}", question)
        on_turn(turn)
        return answer

    return Team([Role(id="surveyor", agent=survey)], Limits(max_usd=5))


class Diary(MessagesState):
    sighting: Sighting
    is_approved: bool


def diary():
    def note(state):
        return {"messages": [("ai", _chat(state["sighting"].bird))]}

    notes = StateGraph(Diary).add_node(note).add_edge(START, "note").compile()
    graph = StateGraph(Diary).add_sequence(
        [
            ("watch", lambda state: {"sighting": _look_up("owl")}),
            ("notes", notes),
            ("approve", lambda state: {"is_approved": interrupt("Publish?")}),
        ]
    )
    return Workflow(graph.add_edge(START, "watch"), Limits(max_usd=5))
