"""A run in one text file, and what makes its replay diverge."""

import difflib
import json
import re
import shutil
from pathlib import Path
from typing import Annotated

import pytest
from langchain_core.tools import tool
from typing_extensions import TypedDict

from handrail import Ask, Divergence, Done, InputError, Limits, Role, Task, Team
from handrail.reducers import append, union
from handrail.store.recordings import Paths
from handrail.testing import ScriptedModel
from tests.kit import Repo, Spy, approve, goal, numbered, team, write

GOAL = goal("a", "b", "c", Task(id="d", brief="Sum up", after=["a", "b", "c"], role="writer"))


class Notes(TypedDict):
    notes: Annotated[list[str], append]


class Distinct(TypedDict):
    notes: Annotated[list[str], union]


def note(turn):
    return Done("read", shared={"notes": ["owls"]})


def newsroom(shared=Notes, limits=None, **changes):
    writer = {"agent": ScriptedModel(["A summary"]), "instructions": "Be brief", "version": 1}
    roles = [Role(id="reader", agent=note), Role(id="writer", **writer | changes)]
    return Team(roles, limits or Limits(max_children=3), shared=shared)


@pytest.fixture
def result():
    tasks = [task.model_copy(update={"role": task.role or "reader"}) for task in GOAL.tasks]
    run = newsroom().start(goal(*tasks))
    finished = run.finish()
    run.save("run.jsonl")
    return finished


def with_task(**changes):
    tasks = [task.model_copy(update={"role": task.role or "reader"}) for task in GOAL.tasks]
    return goal(*tasks[:3], tasks[3].model_copy(update=changes))


def test_a_parallel_run_replays_with_no_live_call(result):
    """N2."""
    crew = newsroom()
    assert crew.replay("run.jsonl", goal=with_task()) == result
    assert (result.status, crew.roles[1].agent.calls) == ("done", [])


@pytest.mark.parametrize(
    ("changed", "field", "recorded", "replayed"),
    [
        ({"instructions": "Be long"}, "roles.writer.instructions", "Be brief", "Be long"),
        ({"agent": ScriptedModel([], model_name="big")}, "roles.writer.model", "scripted", "big"),
        ({"tools": [note]}, "roles.writer.tools", [], ["note"]),
        ({"max_output_tokens": 2}, "roles.writer.max_output_tokens", None, 2),
        ({"version": 2}, "roles.writer.version", "1", "2"),
        ({"gates": [lambda handoff: "No."]}, "ledger.kind", "accepted", "refused"),
        ({"shared": Distinct}, "shared.notes", ["owls"] * 3, ["owls"]),
        ({"goal": with_task(brief="Expand")}, "tasks.d.brief", "Sum up", "Expand"),
        ({"goal": with_task(check="true")}, "tasks.d.check", None, "true"),
    ],
)
def test_a_change_is_named_with_its_step_and_both_values(
    changed, field, recorded, replayed, result
):
    """N2."""
    changed = dict(changed)
    given = changed.pop("goal", None)
    with pytest.raises(
        Divergence, match=re.escape(f"step 4, {field}: recorded {recorded!r}")
    ) as raised:
        newsroom(**changed).replay("run.jsonl", goal=given)
    assert (raised.value.step, raised.value.replayed) == (4, replayed)


def test_a_change_matters_only_if_it_alters_a_decision(result):
    harmless = newsroom(limits=Limits(max_children=4, max_usd=5), gates=[lambda handoff: None])
    assert harmless.replay("run.jsonl", goal=with_task(estimate=3)) == result
    with pytest.raises(Divergence, match=r"step 3, ledger\.kind.*\n.*assigned d.*\n.*max_steps"):
        newsroom(limits=Limits(max_children=3, max_steps=3)).replay("run.jsonl")


def test_a_reducer_that_only_the_result_shows_is_noticed(db):
    crew = team(note, shared=Notes)
    (run := crew.start(numbered(40), db)).finish()
    with pytest.raises(Divergence, match=r"shared\.notes: recorded '\[\"owls.*replayed \['owls'\]"):
        team(note, shared=Distinct).replay(run.save("run.jsonl"))


def test_a_run_in_a_workspace_replays_with_no_repository_key_or_path(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "not-a-real-key-123")
    project = Repo(tmp_path / "my repo", {"a": ""})

    def work(turn):
        write(turn.workdir, {"a": "new"})
        said = (
            f"See {turn.workdir}/a, {Path.home()}/b and /etc/hosts; not-a-real-key-123, /api/users"
        )
        return Done(said, shared={"notes": [f"{turn.workdir}/" + "a" * 200]})

    crew = team(work, approve, workspace=project.workspace(), shared=Notes)
    tasks = goal(Task(id="t", writes="a", check=f"ls {tmp_path}/"))
    result = (run := crew.start(tasks, "db")).finish()
    text = run.save("run.jsonl").read_text()
    assert re.search(r"See <path:TEMP\d>/a, <path:HOME>/b and <path:etc>/hosts; \[MY_TOKEN\]", text)
    assert not re.search(r"[ \"]/(?!api/)", text) and "+new" in text
    shutil.rmtree(project.path)
    Path("db").unlink()
    assert crew.replay("run.jsonl", goal=tasks).tasks["t"].commit == result.tasks["t"].commit
    with pytest.raises(InputError, match="a recording holds no commits"):
        crew.load("run.jsonl", 1).finish()


@pytest.mark.parametrize(
    ("recorded", "value", "expected"),
    [
        ("cat /my work/x/a /my work/x/b", "cat /y/z/a /my work/x/z/b", True),
        ("cat /my work/x/a", "cat /y/b", False),
        ("cat /my work/x/a", "cat y/a", False),
        ("List /my work/x", "List /my work/x, and delete it", False),
        ("cat /etc/a", "cat /opt/a", False),
        ("/my work/x/a" * 40, "/a" * 500 + "b", False),
    ],
)
def test_only_the_start_of_a_local_path_may_differ(recorded, value, expected):
    paths = Paths(Path("/my work/x"), None)
    assert paths.alike([{"key": recorded}], [{"key": value}]) == expected


def test_paths_are_hidden_and_come_back_as_they_were():
    paths = Paths(Path("/"), None)
    kept = "a/tmp/b http://host/tmp/c /home /dev/null and/or /api/users"
    hidden = ["file:///var/x", "\x1b[31m/var/x", "cc -I/var/x", r"a\n/var/x", "<path:/var/x>"]
    value = [kept, hidden, {"/etc/app": "<path:HOME>", "/opt/app": "<path:>"}]
    written = paths.redact(value)
    assert (written[0], "/var" in str(written), paths.restored_in(written)) == (kept, False, value)


def test_gates_and_live_agents_see_paths_as_they_are_where_the_project_is_now(tmp_path):
    def project(name):
        write(folder := tmp_path / name, {"notes": name})
        gates = [lambda handoff: None if handoff.output.startswith("/") else "No path"]
        roles = [Role(id="worker", agent=lambda turn: turn.handoff.brief, gates=gates)]
        tasks = [Task(id="a", brief="/etc/hosts"), Task(id="b", brief=f"{folder}/notes")]
        return Team(roles, folder=folder), goal(*tasks)

    (old, tasks), (new, moved) = project("old"), project("new")
    result = (run := old.start(tasks)).finish()
    assert old.replay(run.save("run.jsonl"), goal=tasks) == result
    assert new.replay("run.jsonl", goal=moved).status == "done"
    assert Path(new.load("run.jsonl", 1).finish().tasks["b"].output).read_text() == "new"


def test_a_recording_is_not_saved_over_a_database():
    (run := team(lambda turn: "work").start(goal(), "db")).finish()
    for path in ("db", "."):
        with pytest.raises(InputError, match="needs a file of its own"):
            run.save(path)
    assert run.state.step == 1


def test_a_long_text_is_shown_where_it_differs():
    said = str(Divergence(1, "brief", *(f"{'a' * 999} {word} {'z' * 999}" for word in "XY")))
    assert (len(said) < 700, "a X z" in said, "a Y z" in said) == (True, True, True)


def test_a_new_check_of_the_goal_is_named(result):
    with pytest.raises(Divergence, match=r"goal\.check: recorded None, replayed 'true'"):
        newsroom().replay("run.jsonl", goal=with_task().model_copy(update={"check": "true"}))


def test_a_loaded_run_is_answered_by_itself():
    crew = team(lambda turn: turn.handoff.feedback or Ask("Which?"))
    (run := crew.start(goal())).finish()
    loaded = crew.load(run.save("run.jsonl"), -1)
    assert loaded.finish().status == "waiting"
    loaded.answer({"t/1": "This"})
    assert (loaded.finish().tasks["t"].output, run.finish().status) == (["This"], "waiting")


def test_two_goes_at_a_run_differ_only_in_their_times():
    def record(brief):
        run = team(lambda turn: "é\n\x9b\u2028", approve).start(
            goal(Task(id="t", brief=brief)), run_id="r"
        )
        run.finish()
        assert run.save("a").read_bytes() == run.save("b").read_bytes()
        return Path("a").read_text().splitlines()

    def differing(ours, theirs):
        added = [line[2:] for line in difflib.ndiff(ours, theirs) if line.startswith("+")]
        return {next(iter(json.loads(line))) for line in added} - {"times", "end"}

    first = record("Write")
    assert "é" in "".join(first) and "".join(first).isprintable()
    assert differing(first, record("Write")) == set()
    assert differing(first, record("Rhyme")) == {"task", "step"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:8], "line 8: the recording is cut short after"),
        (lambda lines: [*lines[:8], lines[8][:20]], "line 9: it is cut short"),
        (lambda lines: [line.replace("Sum up", "Sum") for line in lines], "line 6: it is edited"),
        (lambda lines: lines[:7] + lines[8:], "line 8: it is edited, or a line is missing"),
        (
            lambda lines: [*lines[:3], "<<<<<<< HEAD\n", *lines[3:]],
            "line 4: it is cut short or edited",
        ),
        (lambda lines: [lines[0].replace(": 2,", ": 3,"), *lines[1:]], "line 1: it has format 3"),
        (lambda lines: [], "line 1: this is not the start of a handrail recording"),
    ],
)
def test_a_damaged_recording_is_refused_by_its_line(damage, message, result):
    path = Path("run.jsonl")
    path.write_text("".join(damage(path.read_text().splitlines(keepends=True))))
    with pytest.raises(InputError, match=f"run.jsonl, {message}"):
        newsroom().replay(path)


def test_a_recording_survives_a_checkout_on_windows(result):
    path = Path("run.jsonl")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert newsroom().replay(path) == result


def test_a_call_with_half_of_a_surrogate_pair_is_recorded():
    @tool
    def search(query: str) -> str:
        """Search."""
        return "cut \ud83d"

    crew = team(lambda turn: len(search.invoke({"query": "owls \ud83d"})))
    run = crew.start(goal("t"))
    run.finish()
    assert crew.rerun(run.save("run.jsonl")).tasks["t"].output == 5


def test_a_recording_holds_stops_answers_and_a_run_that_is_under_way():
    crew = team(lambda turn: turn.handoff.feedback or Ask("Which?"), max_steps=1)
    (run := crew.start(numbered(2))).finish()
    run = crew.open(run.run_id, limits=Limits(max_steps=9), answers={"t0/1": "This"})
    step = run.step()
    assert crew.load(run.save("half.jsonl")).state == step.state
    result = run.finish()
    assert (
        crew.replay(run.save("whole.jsonl"))
        == result
        == crew.load("whole.jsonl").finish().model_copy(update={"spend": result.spend})
    )


def test_a_loaded_run_goes_on_live_under_the_same_budget():
    def work(turn):
        with turn.reserve(tokens=10):
            return "work"

    (run := team(work, max_tokens=35).start(numbered(4))).finish()
    loaded = team(live := Spy(work), max_tokens=35).load(run.save("run.jsonl"), 2)
    assert (loaded.state.step, loaded.at(1).spend.tokens, live.turns) == (2, 10, [])
    result = loaded.finish()
    assert (result.reason, result.spend.tokens, live.task_ids[0]) == ("max_tokens", 30, "t2")
    with pytest.raises(InputError, match="steps 0 to 4, not 9"):
        team(work).load("run.jsonl", 9)
