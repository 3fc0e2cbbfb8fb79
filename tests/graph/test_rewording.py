import itertools
import random

import pytest

from handrail import Limits, Role, Task, Team, Transfer, Verdict
from tests.kit import entries, goal, team, write

SENTENCE = "thank you please check the report once more and tell me if we can go on now"
WORDS = SENTENCE.split()
ESSAY = random.Random(0).choices(WORDS, k=80)


def reworded(number):
    return " ".join(random.Random(number).sample(WORDS, len(WORDS)))


def rally(reply, workspace=None, writes=(), **limits):
    numbers = itertools.count()
    roles = [
        Role(id=name, agent=lambda turn: reply(turn, next(numbers)), transfers_to=other)
        for name, other in ("ab", "ba")
    ]
    return Team(roles, Limits(**limits), workspace).run(goal(Task(id="t", writes=writes)))


def passing(output):
    return lambda turn, n: Transfer(turn.role.transfers_to[0], reworded(n), output(n))


def test_prose_that_twice_brings_nothing_new_is_a_repeat_and_the_ledger_shows_why():
    result = rally(passing(reworded))
    assert (result.tasks["t"].reason, result.spend.steps) == ("repeat", 3)
    assert [entry.reason for entry in entries(result, "stale")] == [
        "0 of its 17 different words are new to the task"
    ] * 2


def test_messages_that_reword_themselves_are_a_repeat_too():
    result = rally(lambda turn, n: turn.send(turn.role.transfers_to[0], reworded(n)))
    assert (result.tasks["t"].reason, result.spend.steps) == ("repeat", 3)


def one_new_word(number):
    return f"{reworded(number)} {'z' * (number + 1)}"


@pytest.mark.parametrize(
    ("novelty", "reason"),
    [(0.1, "repeat"), (0.02, "max_handoffs"), (0, "max_handoffs"), (None, "max_handoffs")],
)
def test_it_can_be_tuned_or_turned_off(novelty, reason):
    assert rally(passing(one_new_word), min_novelty=novelty).tasks["t"].reason == reason


HONEST = {
    "new facts": lambda n: f"{reworded(n)} {'x' * (n + 1)} {'y' * (n + 1)} {'z' * (n + 1)}",
    "a new figure": lambda n: f"{reworded(n)} {n}",
    "a text that grows": lambda n: " ".join(ESSAY[: 10 + n]),
    "an edit of a draft": lambda n: " ".join(ESSAY[:n] + ESSAY[n + 1 :]) + "." * (9 - n),
    "code": lambda n: f"check({reworded(n)})",
    "structured output": lambda n: {"text": reworded(n)},
}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_work_is_not_stopped(kind):
    assert rally(passing(HONEST[kind])).tasks["t"].reason == "max_handoffs"


def test_a_diff_is_never_judged(repo):
    def edit(turn, n):
        write(turn.workdir, {"a": "x" * (n + 1)})
        return passing(reworded)(turn, n)

    result = rally(edit, repo({"a": ""}).workspace(), "a", max_handoffs=4)
    assert result.tasks["t"].reason == "max_handoffs"


def test_revisions_for_a_reviewer_are_never_judged():
    crew = team(
        lambda turn: reworded(turn.handoff.attempt),
        lambda turn: Verdict(turn.handoff.attempt == 5),
        max_attempts=5,
    )
    assert crew.run(goal()).status == "done"


def test_relaying_a_brief_to_roles_that_have_not_had_it_is_no_loop():
    def relay(turn):
        return Transfer(turn.role.transfers_to[0], SENTENCE) if turn.role.transfers_to else "work"

    roles = [
        Role(id=a, agent=relay, transfers_to=b or [])
        for a, b in zip("abcde", [*"bcde", ""], strict=True)
    ]
    assert Team(roles).run(goal(Task(id="t", brief=SENTENCE))).status == "done"
