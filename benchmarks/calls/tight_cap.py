"""How much of a cap of 5,000 tokens buys whole replies, when every call is of 1,000."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.apart import apart
from benchmarks.calls.provider import GPT, Request, serving, texts_in
from benchmarks.calls.texts import prose
from benchmarks.work import LANES
from handrail import Goal, Limits, Role, Task, Team
from tests.provider import Reply

CAP, CALL, _ROUNDS = 5000, 1000, 5
_BYTES_PER_TOKEN = 4
_LONG = 800 * _BYTES_PER_TOKEN


class Shape(NamedTuple):
    brief: Callable[[str], str]
    """Gives a task's prompt, from a seed."""
    is_chat_role: bool = False
    has_counting_endpoint: bool = False


def _distinct(seed: str) -> str:
    return prose(_LONG, seed)


SHAPES = {
    "A short prompt and a long reply": Shape(lambda seed: prose(80, seed)),
    "A long prompt that the tasks share": Shape(
        lambda seed: prose(_LONG - 80, "") + prose(80, seed)
    ),
    "Long, distinct prompts": Shape(_distinct),
    "The same, with a counting endpoint": Shape(_distinct, has_counting_endpoint=True),
    "A chat model as the role, with short briefs": Shape(lambda seed: prose(80, seed), True),
    "The same, with long, distinct briefs": Shape(lambda seed: prose(_LONG - 800, seed), True),
}


def tight_cap() -> dict[str, dict[str, list[float]]]:
    """By shape and number of lanes, the percent of the cap in each round."""
    return apart(_all_shapes)


def _all_shapes() -> dict[str, dict[str, list[float]]]:
    return {
        name: {str(lanes): [_used(shape, lanes, n) for n in range(_ROUNDS)] for lanes in (1, LANES)}
        for name, shape in SHAPES.items()
    }


def _used(shape: Shape, lanes: int, seed: int) -> float:
    from openai import OpenAI

    def count(request: Request) -> int:
        return sum(len(text.encode()) for text in texts_in(request)) // _BYTES_PER_TOKEN

    def model(request: Request) -> Reply:
        assert count(request) < CALL
        return Reply("An answer.", written=CALL - count(request))

    counts = shape.has_counting_endpoint
    with serving(model, seconds=0.05, count=count, has_counting_endpoint=counts) as bill:
        create = OpenAI().responses.create
        role = Role(
            id="asker",
            agent=f"openai:{GPT}"
            if shape.is_chat_role
            else lambda turn: create(model=GPT, input=turn.handoff.brief).output_text,
        )
        tasks = [Task(id=f"t{n}", brief=shape.brief(f"{seed} {n}")) for n in range(2 * LANES)]
        team = Team([role], Limits(max_children=lanes, max_tokens=CAP))
        result = team.run(Goal(id="tight", tasks=tasks))
    assert result.reason == "max_tokens" and sum(each.tokens for each in bill) <= CAP, result
    return 100 * sum(each.tokens for each in bill if each.is_whole) / CAP
