import operator
import threading
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Annotated, NotRequired, TypedDict

import pytest
from hypothesis import given, settings, strategies as st
from langgraph.channels import EphemeralValue, Topic
from langgraph.graph import add_messages
from pydantic import Field
from typing_extensions import ReadOnly, TypeAliasType

from handrail import Done, InputError, Limits, Role, Task, Team, Transfer, Verdict
from handrail.reducers import (
    add,
    append,
    deep_merge,
    delta,
    maximum,
    merge_by_id,
    merge_by_key,
    sorted_queue,
    union,
    write_once,
)
from tests.kit import PATIENCE, Spy, approve, entries, goal, numbered, team, when
from tests.reducers.cases import CASES, hints


def capped(current, write):
    if current + write > 10:
        raise ValueError("over ten")
    return current + write


class Keys(TypedDict):
    notes: Annotated[list[str], append]
    lines: NotRequired[Annotated[list[str], operator.add]]
    days: Annotated[set[date], union]
    total: Annotated[int, add]
    lowest_loss: Annotated[int, maximum]
    facts: Annotated[dict, deep_merge]
    rows: Annotated[list[dict], merge_by_id]
    name: Annotated[str, write_once]
    small: Annotated[int, capped]
    title: str


def second_finishes_first(update, review=None):
    """Tasks a and b start together, and a returns only once b is accepted."""
    b_is_accepted = threading.Event()

    def work(turn):
        assert turn.handoff.task_id == "b" or b_is_accepted.wait(PATIENCE)
        return Done("work", shared=update(turn))

    crew = team(work, review, shared=Keys, max_children=2)
    return crew.start(goal("a", "b")).finish(when("accepted", "b", b_is_accepted))


@pytest.mark.parametrize("key", ["notes", "lines"])
def test_parallel_appends_end_in_task_order_whichever_finished_first(key):
    result = second_finishes_first(lambda turn: {key: [turn.handoff.task_id]})
    assert [entry.task_id for entry in entries(result, "accepted")] == ["b", "a"]
    assert result.shared[key] == ["a", "b"]


def test_of_two_overlapping_turns_that_replace_a_key_the_later_is_sent_back():
    result = second_finishes_first(
        lambda turn: {"title": turn.shared.get("title", "") + turn.handoff.task_id}
    )
    [refusal] = entries(result, "refused")
    assert refusal.task_id == "a"
    assert "task 'b' wrote the shared key 'title'" in refusal.reason
    assert (result.status, result.shared["title"]) == ("done", "ba")


@pytest.mark.parametrize(
    ("update", "conflicts"),
    [
        (lambda name: {"facts": {"by": {name: 1}}}, 0),
        (lambda name: {"facts": {"by": {"who": name}}}, 1),
        (lambda name: {"rows": [{"id": name}]}, 0),
        (lambda name: {"rows": [{"id": 1, "by": name}]}, 1),
    ],
)
def test_merges_conflict_only_where_they_would_overwrite(update, conflicts):
    result = second_finishes_first(lambda turn: update(turn.handoff.task_id))
    assert (result.status, len(entries(result, "refused"))) == ("done", conflicts)


@pytest.mark.parametrize("review", [None, approve])
def test_no_increment_is_lost_and_a_conflict_uses_no_attempt(review):
    def work(turn):
        return Done("work", shared={"title": turn.shared.get("title", "") + "x"})

    result = team(work, review, shared=Keys, max_children=5, max_attempts=1).run(numbered(5))
    assert (result.status, result.shared["title"]) == ("done", "xxxxx")


def test_a_later_replace_wins_even_from_an_earlier_task():
    def work(turn):
        return Done(shared={"title": turn.handoff.task_id})

    result = team(work, shared=Keys).run(goal("a", Task(id="b", priority=1)))
    assert result.shared["title"] == "a"


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"note": ["x"]}, "unknown shared key 'note'; did you mean 'notes'"),
        ({"__overwrite__": {}}, "unknown shared key"),
        ({"notes": "x"}, "'notes' got a value of the wrong type"),
        ({"notes": [1]}, "wrong type"),
        ({"total": "3"}, "wrong type"),
        ({"rows": [{"name": "no id"}]}, "'rows' cannot take that value"),
        ({"small": 11}, "over ten"),
    ],
)
def test_a_bad_update_is_refused_whole_and_the_run_stays_usable(update, message, db):
    work = Spy(
        lambda turn: "ok" if turn.handoff.feedback else Done(shared={"title": "x", **update})
    )
    result = team(work, shared=Keys).run(goal(), db)
    assert message in work.handoffs[1].feedback[0]
    assert result.status == "done"
    assert "title" not in result.shared


def test_a_write_once_key_refuses_a_second_value():
    def work(turn):
        return Done(shared={"name": turn.handoff.task_id})

    result = team(work, shared=Keys).run(goal("a", "b"))
    assert result.shared["name"] == "a"
    assert "written once" in result.tasks["b"].feedback[0]


def test_values_keep_their_types(db):
    work = Spy(
        lambda turn: Done(shared={"days": {date(2030, 1, 2)}, "total": 2, "lowest_loss": -4})
    )
    result = team(work, shared=Keys).run(goal("a", "b"), db)
    assert work.turns[0].shared["days"] == set()
    assert work.turns[1].shared["days"] == result.shared["days"] == {date(2030, 1, 2)}
    assert (result.shared["total"], result.shared["lowest_loss"]) == (4, -4)


def test_updates_of_rejected_work_never_count():
    def work(turn):
        return Done(turn.handoff.attempt, shared={"notes": [f"draft {turn.handoff.attempt}"]})

    result = team(work, lambda turn: Verdict(turn.handoff.output == 2), shared=Keys).run(goal())
    assert result.shared["notes"] == ["draft 2"]


def test_the_receiver_of_a_transfer_sees_its_updates():
    roles = [
        Role(id="a", agent=lambda turn: Transfer("b", shared={"notes": ["hi"]}), transfers_to="b"),
        Role(id="b", agent=lambda turn: turn.shared["notes"]),
    ]
    assert Team(roles, Limits(), shared=Keys).run(goal()).tasks["t"].output == ["hi"]


def test_an_agent_cannot_change_the_state_through_what_it_was_given():
    def work(turn):
        if turn.handoff.task_id == "a":
            return Done({"list": [1]}, shared={"notes": ["a"]})
        turn.shared["notes"].append("smuggled")
        turn.handoff.inputs["a"]["list"].append("smuggled")
        with pytest.raises(TypeError):
            turn.shared["title"] = "smuggled"
        return turn.frontier["a"].status

    result = team(work, shared=Keys).run(goal("a", Task(id="b", after="a")))
    assert result.tasks["b"].output == "accepted"
    assert (result.shared["notes"], result.tasks["a"].output) == (["a"], {"list": [1]})


class Own(TypedDict):
    counts: Annotated[dict[str, int], operator.or_]
    latest: Annotated[list[str], lambda old, new: new]
    pile: Annotated[list[str], lambda old, new: old + new]
    once: Annotated[int, write_once]


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_users_own_reducer_overwrites_nothing_in_silence_and_appends_in_task_order(lanes):
    def work(turn):
        name, shared = turn.handoff.task_id, turn.shared
        counts = {"n": shared["counts"].get("n", 0) + 1}
        return Done(shared={"counts": counts, "latest": [*shared["latest"], name], "pile": [name]})

    tasks = [Task(id=name, priority=place) for place, name in enumerate("abc")]
    shared = team(work, shared=Own, max_children=lanes).run(goal(*tasks)).shared
    assert (shared["counts"], sorted(shared["latest"])) == ({"n": 3}, list("abc"))
    assert shared["pile"] == list("abc")


def test_zero_is_a_value_for_a_write_once_key():
    crew = team(lambda turn: Done(shared={"once": int(turn.handoff.task_id)}), shared=Own)
    result = crew.run(goal("0", "5"))
    assert (result.shared["once"], result.tasks["5"].status) == (0, "failed")


def after_writes(hint, *writes):
    def work(turn):
        return Done("work", shared={"key": writes[int(turn.handoff.task_id)]})

    crew = team(work, shared=TypedDict("One", {"key": hint}), max_children=1)
    result = crew.run(goal(*map(str, range(len(writes)))))
    assert result.status == "done"
    return result.shared["key"]


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[list[str], delta(append)],
        Annotated[list[str], append, "What was read"],
        Annotated[list[str], append] | None,
        Annotated[Annotated[list[str], append] | None, Field(description="What was read")],
        Annotated[list[str] | None, append],
        Annotated[NotRequired[list[str]], append],
        ReadOnly[Annotated[list[str], append]],
        TypeAliasType("Notes", Annotated[list[str], append]),
    ],
)
def test_a_reducer_is_found_however_the_key_is_annotated(hint):
    assert after_writes(hint, ["a"], ["b"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("hint", "write", "value"),
    [
        (Annotated[list[str] | None, union], ["a", "a"], ["a"]),
        (Annotated[Sequence[str], union], ["a", "a"], ["a"]),
        (Annotated[Mapping[str, int | None], merge_by_key], {"a": None, "b": 1}, {"b": 1}),
        (Annotated[list | None, merge_by_id], [{"id": 1}, {"id": 1, "b": 2}], [{"id": 1, "b": 2}]),
        (Annotated[int, min], 3, 3),
        (Annotated[int, max], -3, -3),
        (Annotated[int | None, lambda current, write: min(current, write)], 3, 3),
    ],
)
def test_a_first_write_is_reduced_rightly_for_a_type_with_no_empty_value(hint, write, value):
    assert after_writes(hint, write) == value


@pytest.mark.parametrize(
    ("kind", "reducer", "writes", "value"),
    [
        (float, lambda a, b: min(a, b), [3, 5], 3),
        (int, lambda a, b: max(a, b), [-3, -5], -3),
        (str, lambda a, b: min(a, b), ["b", "a"], "a"),
        (int, operator.mul, [3, 5], 15),
        (float, lambda a, b: (a + b) / 2, [4, 2], 3),
        (str, lambda a, b: f"{a}, {b}", ["x", "y"], "x, y"),
        (int, lambda a, b: a, [3, 5], 3),
        (bool, operator.and_, [True, True], True),
        (set[int], operator.and_, [{1, 2}, {2, 3}], {2}),
        (list[int], lambda a, b: min(a, b, key=len), [[1, 2], [3]], [3]),
    ],
)
def test_a_users_reducer_never_takes_the_empty_value_for_a_write(kind, reducer, writes, value):
    assert after_writes(Annotated[kind, reducer], *writes) == value


@pytest.mark.parametrize(
    ("kind", "reducer", "writes", "value"),
    [
        (list[int], lambda a, b: (a + b)[-2:], [[1, 2, 3]], [2, 3]),
        (list[int], lambda a, b: a + [n for n in b if n > 0], [[-1], [2]], [2]),
        (dict[str, int], lambda a, b: a | {k.lower(): b[k] for k in b}, [{"A": 1}], {"a": 1}),
        (list[int], operator.iadd, [[1], [2]], [1, 2]),
        (int, lambda count, _: count + 1, [7, 7], 2),
        (int, operator.sub, [3, 5], -8),
    ],
)
def test_a_users_reducer_that_builds_a_value_sees_the_first_write(kind, reducer, writes, value):
    assert after_writes(Annotated[kind, reducer], *writes) == value


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"sorted_queue"}))
@settings(max_examples=5)
@given(st.data())
def test_a_shared_key_holds_the_plain_fold_of_its_writes(name, data):
    reducer, kind, each_write, expected = CASES[name]
    writes = data.draw(st.lists(each_write, min_size=1, max_size=1 if reducer is write_once else 3))
    hint = data.draw(st.sampled_from(hints(reducer, kind, untyped=kind != set[int])))
    assert after_writes(hint, *writes) == expected(writes)


@pytest.mark.parametrize("reducer", [append, union, deep_merge, merge_by_id, merge_by_key, maximum])
def test_writing_none_to_a_shared_key_changes_nothing(reducer):
    write = {deep_merge: {"a": 1}, merge_by_key: {"a": 1}, maximum: -1}.get(reducer, [{"id": 1}])
    assert after_writes(Annotated[type(write) | None, reducer], None, write, None) == write


@pytest.mark.parametrize("reducer", [add, maximum, operator.add])
def test_a_write_that_does_not_go_with_the_earlier_ones_is_refused(reducer):
    def work(turn):
        return Done("work", shared={"key": 1 if turn.handoff.task_id == "a" else "one"})

    class Mixed(TypedDict):
        key: Annotated[int | str, reducer]

    result = team(work, shared=Mixed).run(goal("a", "b"))
    assert result.shared == {"key": 1}
    assert "cannot take that value" in result.tasks["b"].feedback[0]


@pytest.mark.parametrize(
    ("note", "cause"),
    [(Topic(str), "channel"), (EphemeralValue, "channel"), (sorted_queue, "sorted_queue")],
)
def test_a_key_that_could_not_be_kept_is_refused_at_once(note, cause):
    with pytest.raises(InputError, match=f"shared key 'key' .*{cause}"):
        after_writes(Annotated[list[str], note])


@pytest.mark.parametrize("has_id", [True, False])
def test_a_reducer_that_could_not_be_replayed_is_refused(has_id):
    class Chat(TypedDict):
        said: Annotated[list, add_messages]

    message = {"role": "user", "content": "Hello"} | ({"id": "1"} if has_id else {})
    crew = team(lambda turn: Done("work", shared={"said": [message]}), shared=Chat)
    result = crew.run(goal())
    assert [each.text for each in result.shared["said"]] == ["Hello"] * has_id
    assert has_id or "give each message an id" in result.tasks["t"].feedback[0]
    assert crew.replay(result.run_id) == result
