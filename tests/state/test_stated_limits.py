"""Past a stated limit, the refusal is clear and does not first do the work."""

import pytest

from handrail import Ask, Goal, InputError, Limits, Split, Task
from handrail.spec import load_spec
from handrail.state import plain
from tests.kit import goal, team, write

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(15))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("big.yaml", lambda: "#" * 10_000_001, "a spec may have 10,000,000"),
        ("deep.json", lambda: "[" * 100_000, "nested more than 20 deep"),
        ("deep.toml", lambda: "a = " + "[" * 100_000, "nested more than 20 deep"),
        ("dotted.toml", lambda: "a." * 30 + "a = 1", "nested more than 20 deep"),
        ("dots.toml", lambda: "a." * 1_000_000 + "a = 1", "nested more than 20 deep"),
        ("deep.yaml", lambda: "a: " + "[" * 100_000, "nested more than 20 deep"),
        ("loop.yaml", lambda: "a: &a [*a]", "nested more than 20 deep"),
        ("bomb.yaml", lambda: BOMB, "with its aliases written out"),
        (
            "many.json",
            lambda: '{"goal_id": "g", "roles": [], "tasks": [' + "{}," * 100_000 + "{}]}",
            "tasks: there are 100,001, and a run takes at most 100,000",
        ),
    ],
)
def test_a_spec(name, text, message):
    write(".", {name: text()})
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        load_spec(name)


def test_tasks():
    with pytest.raises(ValueError, match="at most 100,000"):
        Goal(id="g", tasks=[{}] * 100_001)
    with pytest.raises(ValueError, match="less than or equal to 100000"):
        Limits(max_tasks=100_001)
    result = team(lambda turn: Split([Task(id="same")] * 5_000), max_attempts=1).run(goal())
    assert result.tasks["t"].feedback == ["max_tasks: a run may have 101, not 5,000"]


def doubled(turn):
    value = []
    for _ in range(90):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda turn: "x" * 16_000_001, "the limit is 16,000,000"),
        (doubled, "more than 1,000 parts"),
        (lambda turn: turn.send("worker", "x" * 1_000_001), "at most 1,000,000 bytes"),
        (lambda turn: Ask("?" * 1_000_001), "at most 1000000 characters"),
    ],
)
def test_what_an_agent_returns(work, message, monkeypatch):
    monkeypatch.setattr(plain, "MAX_VALUES", 1_000)
    assert message in team(work, max_attempts=1).run(goal()).tasks["t"].feedback[0]
