"""Values that the user gives: the shared keys' first values, and the edits at a fork."""

import asyncio
from datetime import date
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from handrail import Ask, Divergence, Done, Failed, InputError, Role, Task, Team, Transfer
from handrail.reducers import add, append, union, write_once
from handrail.runtime.session import Session
from handrail.testing import Recorded
from tests.kit import Spy, approve, entries, goal, team

CHAIN = goal("a", Task(id="b", after="a"), Task(id="c", after="b"))
FIRST = {"notes": ["first"], "title": "Owls"}


class Notes(TypedDict, total=False):
    notes: Annotated[list[str], append]
    count: Annotated[int, add]
    tags: Annotated[set[str], union]
    owner: Annotated[str, write_once]
    title: str
    due: date


def note(turn):
    """The output has all that the turn saw."""
    task_id, seen = turn.handoff.task_id, turn.shared.get("title", "")
    output = " ".join([*turn.handoff.inputs.values(), f"{task_id}:{seen}"])
    return Done(output, shared={"notes": [task_id]})


def writers(work=note, review=None, **limits):
    return team(work, review, shared=Notes, **limits)


def finished(crew=None, db=None, **given):
    (run := (crew or writers()).start(CHAIN, db, **given)).finish()
    return run


def edits(result):
    return [(entry.code, entry.task_id) for entry in entries(result, "edited")]


@pytest.mark.conformance
def test_first_values_are_the_keys_first_writes(db):
    given = FIRST | {"due": date(2030, 1, 2), "tags": {"x", "y"}}
    result = (crew := writers()).run(CHAIN, db, shared=given)
    assert result.tasks["c"].output == "a:Owls b:Owls c:Owls"
    assert result.shared == given | {"notes": ["first", "a", "b", "c"], "count": 0, "owner": ""}
    assert [entry.kind for entry in result.ledger[:2]] == ["opened", "edited"]
    assert result.ledger[1].data == {"keys": list(given)}
    assert crew.replay(result.run_id, db) == result


def test_arun_takes_first_values():
    assert asyncio.run(writers().arun(goal(), shared=FIRST)).tasks["t"].output == "t:Owls"


def test_first_values_are_copied_and_show_at_step_0_before_and_after_the_run():
    run = writers().start(CHAIN, shared={"notes": (notes := ["first"])})
    notes.append("too late")
    assert run.state.shared["notes"] == ["first"]
    run.finish()
    assert run.at(0).shared["notes"] == ["first"]
    assert run.fork(0).finish().shared["notes"] == ["first", "a", "b", "c"]


def test_a_turn_may_replace_a_first_value():
    result = writers(lambda turn: Done("", shared={"title": "Larks"})).run(goal(), shared=FIRST)
    assert (result.shared["title"], result.spend.steps) == ("Larks", 1)


def test_a_resume_does_not_write_the_first_values_again():
    crew = writers(lambda turn: "Hoot." if turn.handoff.answers else Ask("Which?"))
    [question] = (run := crew.start(goal(), shared={"count": 2})).finish().questions
    run.answer({question.id: "Owls"})
    result = run.finish()
    assert (result.status, result.shared["count"], len(edits(result))) == ("done", 2, 1)


class Killed(BaseException):
    pass


def die(*_, **__):
    raise Killed


@pytest.mark.conformance
@pytest.mark.parametrize("moment", ["prepare", "collect"])
def test_first_values_outlast_a_kill_before_the_run_opens(moment, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Session, moment, die)
        writers().run(goal(), "runs.db", "run", shared=FIRST)
    result = writers().resume("run", "runs.db")
    assert (result.tasks["t"].output, result.shared["notes"]) == ("t:Owls", ["first", "t"])


def test_recorded_takes_first_values_and_notices_a_change_to_them():
    recorded, crew = Recorded(Path("run.jsonl"), record=True), writers()
    result = recorded.run(crew, CHAIN, shared=FIRST)
    assert result.shared["notes"] == ["first", "a", "b", "c"]
    assert recorded.rerun(crew, CHAIN, shared=FIRST) == result
    assert recorded.load(crew, CHAIN, 1, shared=FIRST).state.shared["notes"] == ["first", "a"]
    assert recorded.go_on(crew, CHAIN, 1, shared=FIRST).shared == result.shared
    for other in ({"title": "Larks"}, None):
        with pytest.raises(Divergence) as raised:
            recorded.run(crew, CHAIN, shared=other)
        assert (raised.value.field, raised.value.recorded) == ("shared", FIRST)


@pytest.mark.parametrize("at_a_fork", [False, True])
def test_a_given_value_with_a_path_replays_in_another_folder(at_a_fork, tmp_path, monkeypatch):
    given, crew = {"title": f"{tmp_path}/notes {'long ' * 50}"}, writers(lambda turn: "Hoot.")
    run = finished(crew).fork(1, shared=given) if at_a_fork else crew.start(CHAIN, shared=given)
    run.finish()
    path = run.save(tmp_path / "run.jsonl")
    (moved := tmp_path / "moved").mkdir()
    monkeypatch.chdir(moved)
    assert writers().replay(path).shared["title"].startswith(f"{moved}/notes")


BAD_VALUES = {
    "shared key 'titel'": {"titel": "Owls"},
    "'notes' got a value of the wrong type": {"notes": "one"},
    "shared: .*object": {"title": object()},
    "must be a dict": [("title", "Owls")],
    "bytes, and the limit is": {"title": "x" * 20_000_000},
    "holds the value of OWLS_API_KEY": {"title": "sk-0123456789abcdefghij"},
}


@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_shared_values_are_refused_and_nothing_is_stored(message, monkeypatch):
    monkeypatch.setenv("OWLS_API_KEY", "sk-0123456789abcdefghij")
    with pytest.raises(InputError, match=message):
        writers().run(CHAIN, "runs.db", shared=BAD_VALUES[message])
    assert not Path("runs.db").exists()
    run = finished()
    with pytest.raises(InputError, match=message):
        run.fork(1, shared=BAD_VALUES[message], run_id="fork")
    assert run.fork(1, run_id="fork").finish().status == "done"


def test_a_team_with_no_shared_keys_says_how_to_declare_them():
    with pytest.raises(InputError, match=r"Team\(shared="):
        team(note).start(CHAIN, shared=FIRST)


@pytest.mark.conformance
def test_later_tasks_see_a_forks_edits_and_the_original_does_not_change(db):
    before = (run := finished(db=db, shared=FIRST)).state
    fork = run.fork(1, shared={"title": "Larks", "notes": ["mine"]}, outputs={"a": "edited"})
    assert run.diff(1, fork.state)["tasks.a.output"] == ("a:Owls", "edited")
    result = fork.finish()
    assert result.tasks["c"].output == "edited b:Larks c:Larks"
    assert result.shared["notes"] == ["first", "a", "mine", "b", "c"]
    assert edits(result) == [("shared", None), ("shared", None), ("output", "a")]
    assert result.spend.steps == 2
    assert run.diff(before, run.state) == {}


def test_an_edited_fork_is_replayed_rerun_saved_and_loaded():
    fork = finished().fork(1, shared={"title": "Larks"}, outputs={"a": "edited"})
    result, path = fork.finish(), fork.save("fork.jsonl")
    assert fork.replay() == fork.rerun() == writers().replay(path) == result
    assert writers().load(path, 1).finish().tasks["c"].output == "edited b:Larks c:Larks"


@pytest.mark.conformance
def test_a_forks_edits_outlast_a_kill_before_it_goes_on(monkeypatch):
    run = finished(db="runs.db")
    fork = run.fork(1, shared={"count": 1}, outputs={"a": "edited"}, run_id="fork")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Session, "collect", die)
        fork.finish()
    result = writers().resume("fork", "runs.db")
    assert (result.tasks["b"].output, result.shared["count"]) == ("edited b:", 1)
    assert edits(result) == [("shared", None), ("output", "a")]


def test_a_new_output_leaves_the_tasks_files_as_they_are(repo):
    def work(turn):
        (turn.workdir / turn.handoff.task_id).write_text(turn.handoff.inputs.get("a", "first"))
        return "returned"

    made = repo({"README": ""})
    tasks = goal(Task(id="a", writes=["a"]), Task(id="b", after="a", writes=["b"]))
    (run := team(work, workspace=made.workspace()).start(tasks)).finish()
    branch = run.fork(1, outputs={"a": "edited"}).finish().branch
    assert [made.git("show", f"{branch}:{name}") for name in "ab"] == ["first", "edited"]


def test_a_forks_steps_keep_what_the_agent_returned():
    fork = finished().fork(1, outputs={"a": "edited"})
    fork.finish()
    first, second, _ = fork.steps
    assert (first.returned.output, second.handoff.inputs) == ("a:", {"a": "edited"})


def test_a_fork_of_a_fork_keeps_its_edits_and_adds_its_own():
    fork = finished().fork(1, shared={"count": 1}, outputs={"a": "once"})
    assert fork.fork(1, shared={"count": 10}).finish().tasks["b"].output == "once b:"
    again = fork.fork(1, shared={"count": 10}, outputs={"a": "twice"})
    result = again.finish()
    assert (result.shared["count"], result.tasks["b"].output) == (11, "twice b:")
    assert len(list(again.steps)) == 3


def test_an_edited_fork_shows_as_paused_until_it_goes_on(cli):
    fork = finished(db="runs.db").fork(1, shared=FIRST, outputs={"a": "edited"}, run_id="fork")
    assert "paused" in cli("status", "fork", "--db", "runs.db").stdout
    assert "its output was replaced" in cli("log", "fork", "--db", "runs.db").stdout
    assert "paused" in fork._repr_html_()


def test_a_fork_at_the_end_changes_the_result_and_runs_no_turn():
    result = finished().fork(-1, outputs={"c": None}, shared={"title": "Larks"}).finish()
    assert (result.status, result.spend.steps) == ("done", 0)
    assert (result.tasks["c"].output, result.shared["title"]) == (None, "Larks")


def test_a_reviewer_judges_the_new_output():
    run = finished(writers(note, review := Spy(approve)))
    review.turns.clear()
    run.fork(1, outputs={"a": "edited"}).finish()
    assert review.handoffs[0].output == "edited"


def test_the_receiver_of_a_transfer_gets_the_new_output():
    roles = [
        Role(id="one", agent=lambda turn: Transfer(to="two", output="draft"), transfers_to=["two"]),
        Role(id="two", agent=lambda turn: f"{turn.handoff.output}!"),
    ]
    (run := Team(roles).start(goal())).finish()
    assert run.fork(1, outputs={"t": "edited"}).finish().tasks["t"].output == "edited!"


def test_work_in_review_does_not_overwrite_an_edit_unseen():
    work = Spy(lambda turn: Done("", shared={"title": turn.shared["title"] + "!"}))
    (run := writers(work, approve).start(goal(), shared=FIRST)).finish()
    result = run.fork(1, shared={"title": "Larks"}).finish()
    assert (result.shared["title"], work.handoffs[-1].attempt) == ("Larks!", 1)
    assert "the user wrote the shared key 'title'" in entries(result, "refused")[0].reason


def test_a_key_that_is_written_once_cannot_be_edited():
    with pytest.raises(InputError, match="already holds 'me'"):
        finished(shared={"owner": "me"}).fork(1, shared={"owner": "you"})


class Fact(BaseModel):
    year: int


def test_a_new_output_has_the_roles_type():
    work = Spy(lambda turn: Fact(year=1))
    run = finished(Team([Role(id="writer", agent=work, output=Fact)]))
    for output in (Fact(year=2), {"year": 2}):
        run.fork(2, outputs={"b": output}).finish()
        assert work.handoffs[-1].inputs == {"b": Fact(year=2)}
    with pytest.raises(InputError, match="task 'b': the output is not a valid Fact"):
        run.fork(2, outputs={"b": {"year": "soon"}})


@pytest.mark.parametrize(
    ("step", "outputs", "message"),
    [
        (1, {"z": ""}, "task 'z'"),
        (1, {"b": ""}, "'b' has no output by then"),
        (2, {"a": ""}, "'b' has used the output of 'a'"),
        (1, {"a": object()}, "the output of task 'a'"),
        (1, ["a"], "must be a dict"),
    ],
)
def test_an_output_that_cannot_be_replaced_is_refused(step, outputs, message):
    with pytest.raises(InputError, match=message):
        finished().fork(step, outputs=outputs)


def test_a_failed_tasks_output_is_not_replaced():
    def work(turn):
        return "draft" if turn.handoff.attempt == 1 else Failed("No.", retry=False)

    run = finished(team(work, gates=[lambda handoff: "Again."]))
    with pytest.raises(InputError, match="'a' is failed by then"):
        run.fork(-1, outputs={"a": "edited"})
