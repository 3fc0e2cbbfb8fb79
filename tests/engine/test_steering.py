"""A person steers a run with notes, amendments and a selection of tasks, or has it wait."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from handrail import (
    Ask,
    Divergence,
    Done,
    Failed,
    Goal,
    InputError,
    Limits,
    Role,
    Split,
    Task,
    Team,
)
from handrail.agents.prompts import request
from handrail.state.handoffs import previous_attempt
from tests.kit import (
    PATIENCE,
    Spy,
    entries,
    goal,
    is_running,
    pids,
    said,
    statuses,
    team,
    until,
    when,
)

pytestmark = pytest.mark.conformance


def brief(turn):
    return turn.handoff.brief


def asks_once(turn):
    return brief(turn) if turn.handoff.answers or turn.handoff.task_id != "q" else Ask("Which?")


def writes_brief(turn):
    (turn.workdir / turn.handoff.task_id).write_text(turn.handoff.brief)


def codes(result, kind):
    return [(entry.task_id, entry.code) for entry in entries(result, kind) if entry.task_id]


@pytest.fixture
def in_background():
    """Finishes a run in a thread, and cancels it if the test fails."""
    runs = []

    def finish(run, **options):
        runs.append(run)
        return pool.submit(run.finish, **options)

    with ThreadPoolExecutor() as pool:
        yield finish
        for run in runs:
            run.cancel()


def test_a_note_is_the_last_feedback_of_the_next_turn_and_stays_among_the_answers():
    def work(turn):
        if turn.handoff.attempt == 1:
            crew.tell("r", "t", "Use the v2 API")
            until(lambda: entries(crew.open("r").state, "told"))
        return Failed("no") if turn.handoff.attempt < 3 else "done"

    result = (crew := team(spy := Spy(work))).run(goal(), run_id="r")
    assert [each.feedback[-1:] == ["Use the v2 API"] for each in spy.handoffs] == [0, 1, 0]
    assert ["Note: Use the v2 API" in request(turn) for turn in spy.turns] == [0, 1, 1]
    assert said(result, "told") == ["Use the v2 API"]
    assert crew.replay(crew.open("r").save("r.jsonl")).ledger == result.ledger


@pytest.mark.conformance
def test_a_turn_that_starts_again_has_read_the_note_that_came_meanwhile(db):
    def work(turn):
        if not turn.handoff.feedback:
            crew.tell("r", "t", "Be brief", db)
            until(lambda: entries(crew.open("r", db).state, "told"))
            run.cancel()
            has_stopped.wait(PATIENCE)
        return turn.handoff.feedback[-1]

    run, has_stopped = (crew := team(work)).start(goal(), db, "r"), threading.Event()
    assert run.finish().reason == "cancelled"
    has_stopped.set()
    result = crew.resume("r", db)
    assert (result.tasks["t"].output, codes(result, "notice")) == ("Be brief", [])


def test_the_ledger_says_when_no_turn_has_read_a_note():
    crew = team(brief)
    result = crew.run(goal(Task(id="t", approval=True)), run_id="r")
    crew.tell("r", "t", "Be brief")
    result = crew.resume("r", answers={result.questions[0].id: "yes"})
    assert (result.status, codes(result, "notice")) == ("done", [("t", "unread_note")])


@pytest.mark.parametrize(
    ("task_id", "text", "error"),
    [("x", "Hi", "task 'x'"), ("a", "Hi", "is accepted"), ("q", " ", "is blank")],
)
def test_a_note_that_no_turn_could_read_is_refused(task_id, text, error):
    (crew := team(asks_once)).run(goal("a", "q"), run_id="r")
    with pytest.raises(InputError, match=error):
        crew.tell("r", task_id, text)


def test_an_amendment_adds_cancels_and_restarts_tasks_and_leaves_accepted_work():
    typo = Task(id="typo", brief="owl", check="grep owll")
    later = Task(id="later", after="typo")
    first = goal("kept", "gone", "q", typo, later)
    crew = team(spy := Spy(asks_once), max_attempts=1)
    assert statuses(crew.run(first, run_id="r"))["later"] == "blocked"

    fixed = typo.model_copy(update={"check": "grep owl"})
    second = goal(Task(id="kept", brief="Other"), fixed, later, "new", constraints="Be kind")
    crew.amend("r", second)
    crew.tell("r", "new", "Welcome")
    spy.turns.clear()
    result = crew.resume("r")
    assert (result.status, result.questions) == ("done", [])
    assert statuses(result) == dict.fromkeys(result.tasks, "accepted") | {"q": "cancelled"}
    told = {each.task_id: (each.attempt, each.feedback, each.constraints) for each in spy.handoffs}
    assert told == {
        "typo": (1, [], ["Be kind"]),
        "later": (1, [], ["Be kind"]),
        "new": (1, ["Welcome"], ["Be kind"]),
    }
    assert codes(result, "amended") == [("new", "added"), ("typo", "changed")]
    assert codes(result, "notice") == [("kept", "already_accepted"), ("gone", "already_accepted")]

    recording = crew.open("r").save("r.jsonl")
    for given in (None, first, second):
        assert crew.replay(recording, goal=given).ledger == result.ledger
    assert crew.rerun(recording).ledger == crew.load(recording).finish().ledger == result.ledger
    other = goal(second.tasks[0], typo, *second.tasks[2:], constraints="Be kind")
    with pytest.raises(Divergence, match=r"tasks\.typo\.check"):
        crew.replay(recording, goal=other)


def test_a_done_run_takes_more_tasks_and_its_goal_is_checked_again():
    crew = team(brief)
    crew.run(goal("a", check="grep 'Do a'"), run_id="r")
    crew.amend("r", goal("a", "b", check="grep 'Do c'"))
    assert crew.resume("r").reason == "goal_check"
    crew.amend("r", goal("a", "b", check="grep 'Do b'"))
    assert statuses(result := crew.resume("r")) == {"a": "accepted", "b": "accepted"}
    assert (result.status, result.spend.steps) == ("done", 2)


def test_a_restarted_task_does_not_continue_its_old_conversation():
    crew = team(spy := Spy(lambda turn: Ask("Which?")))
    crew.run(goal(), run_id="r")
    crew.amend("r", goal(Task(id="t", brief="Something else")))
    crew.resume("r", answers={"t/1": "That"})
    crew.resume("r", answers={"t/2": "This"})
    assert [previous_attempt(turn.view, turn.lease) for turn in spy.turns] == [None, None, "t/2"]


def test_changing_a_split_task_cancels_its_unfinished_parts():
    def work(turn):
        if turn.handoff.brief == "Split it":
            return Split([Task(id="a", brief="Fine"), Task(id="q", brief="Ask")])
        return Ask("Which?") if turn.handoff.brief == "Ask" else brief(turn)

    crew = Team([Role(id="worker", agent=work, splits=True)])
    crew.run(goal(Task(id="t", brief="Split it")), run_id="r")
    crew.amend("r", goal(Task(id="t", brief="Do it whole")))
    result = crew.resume("r")
    assert (result.status, result.tasks["t"].output) == ("done", "Do it whole")
    assert list(statuses(result).values()) == ["accepted", "accepted", "cancelled"]


def test_a_new_task_behind_a_failed_one_is_blocked():
    crew = team(lambda turn: Failed("no", retry=False))
    crew.run(goal("a"), run_id="r")
    crew.amend("r", goal("a", Task(id="b", after="a")))
    assert statuses(crew.resume("r")) == {"a": "failed", "b": "blocked"}


@pytest.mark.parametrize("hanging", ["agent", "check"])
def test_a_changed_tasks_running_job_is_ended_and_the_others_go_on(
    hanging, repo, tmp_path, in_background
):
    project, hang = repo({"a": "", "b": ""}), f"echo $$ > {tmp_path}/pids; sleep 600"
    script = f"""
        echo $HANDRAIL_TURN_ID >> {tmp_path}/turns
        case $HANDRAIL_TURN_ID in
            r/a/1) echo old > a; {hang if hanging == "agent" else "true"};;
            r/a/*) echo new > a; echo > {tmp_path}/go;;
            *) until test -s {tmp_path}/go; do sleep 0.05; done; echo b > b;;
        esac"""
    workspace = project.workspace(sandbox=False)
    crew = team(["sh", "-c", script], workspace=workspace, max_children=2)
    other = Task(id="b", writes="b")
    run = crew.start(goal(Task(id="a", writes="a", check=hang), other), run_id="r")
    finished = in_background(run)
    [pid] = pids()
    crew.amend("r", goal(Task(id="a", writes="a", check="grep new a"), other))
    result = finished.result(PATIENCE)
    assert (result.status, is_running(pid), project.read(result, "a")) == ("done", False, "new")
    assert sorted(Path("turns").read_text().split()) == ["r/a/1", "r/a/2", "r/b/1"]
    assert (sorted(project.landed(result)), project.kept("a")) == (["a", "b"], ["old"])
    assert codes(result, "notice") == [("a", "called_off")]


def test_an_amendment_waits_for_a_landing_whose_commit_then_stays(repo, tmp_path, in_background):
    project = repo({"a": ""})
    wait = f"echo $$ > {tmp_path}/pids; until test -e {tmp_path}/go; do sleep 0.05; done"
    workspace = project.workspace(sandbox=False, guard=f"if test -s a; then {wait}; fi")
    crew = team(writes_brief, workspace=workspace)
    waiting = Task(id="b", brief="b", writes="b", after="a")
    finished = in_background(
        crew.start(goal(Task(id="a", brief="a", writes="a"), waiting), None, "r")
    )
    pids()
    crew.amend("r", goal(Task(id="c", brief="c", writes="c")))
    crew.tell("r", "a", "Hello")  # the driver reads it no earlier than the amendment
    until(lambda: entries(crew.open("r").state, "told"))
    assert not entries(crew.open("r").state, "amended")
    Path("go").touch()
    result = finished.result(PATIENCE)
    assert statuses(result) == {"a": "accepted", "b": "cancelled", "c": "accepted"}
    assert project.landed(result) == ["a", "c"]


def test_an_unchanged_task_starts_afresh_with_a_better_check(repo):
    project = repo({"a": ""})

    def work(turn):
        return Done() if turn.handoff.check == "true" else writes_brief(turn)

    crew = team(work, workspace=project.workspace())
    later = Task(id="b", brief="b", writes="b", after="a")
    first = crew.run(goal(Task(id="a", brief="a", writes="a", check="true"), later), run_id="r")
    assert statuses(first) == {"a": "unchanged", "b": "accepted"}
    crew.amend("r", goal(Task(id="a", brief="a", writes="a", check="test -s a"), later))
    assert project.landed(crew.resume("r")) == ["b", "a"]


def test_a_driven_run_refuses_a_check_that_cannot_run_and_takes_a_python_one(in_background):
    crew = team(asks_once)
    run, has_asked = crew.start(goal("q"), run_id="r"), threading.Event()
    finished = in_background(run, watch=when("asked", "q", has_asked), wait=True)
    assert has_asked.wait(PATIENCE)
    run.amend(goal(Task(id="q", check="no-such-program")))
    until(lambda: entries(run.state, "refused"))
    assert "'no-such-program', which was not found" in said(run.state, "refused")[0]
    assert [question.id for question in run.state.questions] == ["q/1"]

    seen = []
    run.amend(goal(Task(id="p", brief="Owls", check=lambda output: seen.append(output))))
    assert statuses(finished.result(PATIENCE)) == {"q": "cancelled", "p": "accepted"}
    assert seen == ["Owls"]


def test_a_driven_run_takes_up_new_limits(in_background):
    both = threading.Barrier(2)

    def work(turn):
        if turn.handoff.task_id == "first":
            crew.amend("r", limits=Limits(max_children=2))
            until(lambda: "by itself" in str(crew.open("r").state.ledger))
        else:
            both.wait(PATIENCE)
        return "done"

    crew = team(spy := Spy(work), grace_seconds=PATIENCE)
    result = crew.run(goal("first", "a", "b"), run_id="r")
    assert (result.status, sorted(spy.task_ids)) == ("done", ["a", "b", "first"])
    assert crew.replay("r").ledger == result.ledger


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"goal": Goal(id="other", tasks=[Task(id="t")])}, "keep the id"),
        ({"goal": goal(Task(id="t", role="nobody"))}, "nobody"),
        ({"goal": goal("a", "b"), "limits": Limits(max_tasks=2)}, "would have 3 tasks"),
        ({"only": "x"}, "`only` names"),
    ],
)
def test_an_amendment_that_cannot_work_is_not_stored(arguments, error):
    first = (crew := team(brief)).run(goal(), run_id="r")
    with pytest.raises(InputError, match=error):
        crew.amend("r", **arguments)
    assert crew.resume("r") == first


def test_only_runs_the_named_tasks_and_what_they_come_after_until_it_is_changed():
    tasks = ["a", Task(id="b", after="a"), "c", Task(id="d", check="no-such-program")]
    crew = team(spy := Spy(brief))
    result = crew.run(given := goal(*tasks, check="grep 'Do d'"), run_id="r", only="b")
    assert (result.status, spy.task_ids) == ("done", ["a", "b"])
    assert codes(result, "cancelled") == [("c", "not_selected"), ("d", "not_selected")]
    assert crew.replay("r", goal=given).ledger == result.ledger

    assert (crew.resume("r", only=["c"]).status, spy.task_ids) == ("done", ["a", "b", "c"])
    crew.amend("r", goal(*tasks[:3], "d", check="grep 'Do d'"))
    assert crew.resume("r").tasks["d"].status == "cancelled"
    crew.amend("r", only=[])
    result = crew.resume("r")
    assert (result.status, spy.task_ids) == ("done", ["a", "b", "c", "d"])
    assert entries(result, "accepted", "(goal)")[-1].step == 4


def test_a_task_that_was_left_out_comes_back_with_its_edits(repo):
    crew = team(spy := Spy(writes_brief), workspace=repo({"a": ""}).workspace())
    tasks = [Task(id="a", brief="Owls", writes="a", approval=True), Task(id="b", writes="b")]
    crew.run(goal(*tasks), run_id="r")
    assert crew.resume("r", only="b").tasks["a"].status == "cancelled"
    assert crew.resume("r", only=[]).questions[0].id == "a/2"
    assert "+Owls" in spy.handoffs[-1].diff


def test_a_fork_of_an_amended_run_has_its_goal_and_can_bring_a_task_back():
    crew = team(asks_once)
    crew.run(goal("a", "q"), run_id="r")
    crew.amend("r", goal("a", "b"))
    crew.resume("r")
    assert statuses(crew.open("r").fork(-1).finish())["q"] == "cancelled"
    fork = crew.open("r").fork(-1, goal=goal("a", "b", "q"))
    assert fork.finish().status == "waiting"
    fork.amend(goal("a", "c"))
    assert fork.finish().ledger == fork.replay().ledger


@pytest.mark.parametrize("ending", ["done", "waiting"])
def test_a_run_that_is_told_to_wait_stays_up_until_an_answer_or_a_stop(ending, in_background):
    crew, is_waiting = team(asks_once), threading.Event()

    def watch(view):
        if view.state["phase"] == "over":
            is_waiting.set()

    finished = in_background(run := crew.start(goal("q"), run_id="r"), watch=watch, wait=True)
    assert is_waiting.wait(PATIENCE)
    run.answer({"q/1": "This"}) if ending == "done" else run.stop()
    assert finished.result(PATIENCE).status == ending


def test_a_note_for_a_task_that_the_goal_has_gone_on_without_is_refused():
    crew = team(lambda turn: Failed("No.") if turn.handoff.task_id == "a" else "work")
    result = crew.run(goal("a", Task(id="b", after="a", need=0)))
    assert result.status == "done"
    with pytest.raises(InputError, match="gone on without task 'a'"):
        crew.tell(result.run_id, "a", "Try again")
