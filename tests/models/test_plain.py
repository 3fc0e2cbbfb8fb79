"""What an agent gives is stored as the JSON that it means, or refused before much is spent."""

import json
import tracemalloc
from collections import deque
from dataclasses import dataclass
from datetime import date
from typing import Any, TypedDict

import pytest
from hypothesis import given, strategies as st
from pydantic import BaseModel, Field

from handrail import Done, Role, Team
from handrail.models.values import TooLarge, to_json_value
from tests.kit import goal, team


class Model(BaseModel):
    held: Any


@dataclass
class Record:
    held: Any


class Keys(TypedDict):
    key: Any


def doubled():
    value = [0]
    for _ in range(80):
        value = [value, value]
    return value


def in_itself():
    value = [0, 1] * 1000
    value.append(value)
    return value


WAYS = {
    "output": lambda turn, value: value,
    "shared": lambda turn, value: Done("work", shared={"key": value}),
    "message": lambda turn, value: turn.send("worker", value),
}


def feedback(way, value):
    crew = team(lambda turn: WAYS[way](turn, value), shared=Keys, max_attempts=1)
    task = crew.run(goal()).tasks["t"]
    assert task.status == "failed"
    return task.feedback[0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ["x" * 10**6] * 3000, " bytes"),
        (lambda: dict.fromkeys(range(3000), "é" * 10**6), " bytes"),
        (lambda: deque([b"x" * 10**6] * 3000), " bytes"),
        (lambda: [Model(held="x" * 10**6), Record("y" * 10**6)] * 3000, " bytes"),
        (lambda: [[[0] * 1000] * 1000] * 1000, "parts"),
        (lambda: Model(held=doubled()), "parts"),
        (lambda: Model(held=in_itself()), "contains itself"),
    ],
)
def test_a_value_that_repeats_itself_is_refused_without_being_written_out(way, make, cause):
    value = make()
    feedback(way, object())  # imports and caches
    tracemalloc.start()
    try:
        assert cause in feedback(way, value)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


leaves = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.floats(-9, 9)
values = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@given(values, st.sampled_from([1, 3, 300]))
def test_a_limit_is_on_the_exact_size_of_the_json(value, times):
    size = len(json.dumps(repeated := [value] * times, ensure_ascii=False).encode())
    assert to_json_value(repeated, size) == repeated
    with pytest.raises(TooLarge, match=f"is {size:,} bytes"):
        to_json_value(repeated, size - 1)


def test_what_a_model_leaves_out_does_not_count():
    class Summary(BaseModel):
        text: str
        source: Any = Field(exclude=True)

    assert to_json_value(Summary(text="short", source=doubled())) == {"text": "short"}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("wrap", [lambda held: held, lambda held: deque([Model(held=held)])])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({(1, 2): "a"}, "a tuple cannot be a key"),
        ({frozenset({1}): "a"}, "a frozenset cannot be a key"),
        ({1: "a", "1": "b"}, "two keys"),
        ({date(2030, 1, 2): "a", "2030-01-02": "b"}, "two keys"),
    ],
)
def test_a_key_with_no_plain_form_or_the_same_form_as_another_is_refused(way, wrap, value, cause):
    assert cause in feedback(way, wrap(value))


def test_a_number_or_a_date_as_a_key_comes_back_as_its_model_says():
    class Counts(BaseModel):
        by_day: dict[date, dict[int, int]]

    counts = Counts(by_day={date(2030, 1, 2): {1: 2}})
    crew = Team([Role(id="worker", agent=lambda turn: counts, output=Counts)])
    assert crew.run(goal()).tasks["t"].output == counts
