"""Tasks change shared files side by side, and their edits are merged at landing."""

import threading

import pytest

from handrail import Task
from tests.kit import PATIENCE, Spy, entries, goal, statuses, team, when, write

LINES = "".join(f"line {number}\n" for number in range(10))


def edit(turn, path, old, new):
    file = turn.workdir / path
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode(), 1))


def together(count, work):
    """An agent whose first turns all start from the same commit."""
    begun, seen = threading.Barrier(count), set()

    def agent(turn):
        if turn.handoff.task_id not in seen:
            seen.add(turn.handoff.task_id)
            begun.wait(PATIENCE)
        work(turn)

    return Spy(agent)


def merged(repo, start, edits, attributes="", **config):
    """Lands a's version of a file, and then b's. Gives the file, and the tasks of the turns."""
    project, has_landed = repo({"file": start, ".gitattributes": attributes}), threading.Event()
    for name, value in config.items():
        project.git("config", f"merge.{name}.driver", value)
    project.settle()

    def work(turn):
        if turn.handoff.task_id == "b":
            has_landed.wait(PATIENCE)
        write(turn.workdir, {"file": edits[turn.handoff.task_id]})

    agent = together(2, work)
    crew = team(agent, workspace=project.workspace(shares="file"), max_children=2)
    result = crew.start(goal("a", "b")).finish(when("landed", "a", has_landed))
    assert result.status == "done"
    return project.git("show", f"{result.branch}:file"), sorted(agent.task_ids)


@pytest.mark.conformance
def test_tasks_with_only_a_title_all_add_to_one_changelog_side_by_side(repo, db):
    def work(turn):
        name = turn.handoff.task_id
        edit(turn, "CHANGELOG.md", "# Next\n", f"# Next\n- {name}\n")
        write(turn.workdir, {f"{name}.py": ""})

    project, agent = repo({"CHANGELOG.md": "# Next\n\n# 1.0\n"}), together(4, work)
    crew = team(agent, workspace=project.workspace(), max_children=4)
    result = crew.run(goal(*(Task(id=name, shares="**") for name in "abcd")), db)
    assert (result.status, len(agent.turns)) == ("done", 4)
    added = "".join(f"- {name}\n" for name in project.landed(result))
    assert project.read(result, "CHANGELOG.md") == f"# Next\n{added}\n# 1.0"
    assert crew.replay(result.run_id, db).ledger == result.ledger


@pytest.mark.parametrize(
    ("start", "a", "b", "both"),
    [
        (LINES, LINES.replace("1", "A"), LINES.replace("8", "B"), None),
        ("x\n", "x\na\n", "x\nb\n", "x\na\nb"),
        ("x", "x\na", "x\nb", "x\na\nb"),
        ("x\n", "x\na\nb\n", "x\nb\n", "x\na\nb"),
        ("x\n", "x\na\n", "x\na\nb\n", "x\na\nb"),
        ("=======\n", "=======\n<<<<<<< a\n", "=======\nb\n", "=======\n<<<<<<< a\nb"),
        ("x\r\ny\r\n", "x\r\na\r\ny\r\n", "x\r\nb\r\ny\r\n", "x\na\nb\ny"),
    ],
    ids=["apart", "added", "no last newline", "added twice", "added to", "like markers", "crlf"],
)
def test_edits_that_do_not_clash_are_merged_with_no_further_turn(start, a, b, both, repo):
    both = both or LINES.replace("1", "A").replace("8", "B").strip()
    assert merged(repo, start, {"a": a, "b": b}) == (both, ["a", "b"])


def test_the_repositorys_merge_drivers_decide(repo):
    edits = {"a": "1\n", "b": "2\n"}
    assert merged(repo, "0\n", edits, "file merge=union") == ("1\n2", ["a", "b"])
    driver = "echo %P | cat %O %A %B - > %A.new && mv %A.new %A"
    assert merged(repo, "0\n", edits, "file merge=own", own=driver)[0] == "0\n1\n2\nfile"


@pytest.mark.parametrize("attributes", ["file -merge", "file merge=own"])
def test_a_file_that_the_repository_does_not_merge_goes_back_to_the_agent(attributes, repo):
    edits = {"a": "x\na\n", "b": "x\nb\n"}
    assert merged(repo, "x\n", edits, attributes, own="false") == ("x\nb", ["a", "b", "b"])


@pytest.mark.conformance
def test_a_conflict_costs_no_attempt_keeps_the_other_edits_and_happens_once_a_task(repo, db):
    def work(turn):
        name, file = turn.handoff.task_id, turn.workdir / "names"
        file.write_text(f"{file.read_text().strip()} {name}\n")
        if not turn.handoff.feedback:
            write(turn.workdir, {name: "kept"})

    project, agent = repo({"names": "names:\n"}), together(4, work)
    crew = team(agent, workspace=project.workspace(shares="**"), max_children=4, max_attempts=1)
    result = crew.run(goal(*"abcd"), db)
    assert (result.status, len(agent.turns)) == ("done", 4 + 3)
    assert project.read(result, "names").split()[1:] == project.landed(result)
    assert [project.read(result, name) for name in "abcd"] == ["kept"] * 4
    assert "other work has changed names" in agent.handoffs[-1].feedback[0]
    assert crew.replay(result.run_id, db).ledger == result.ledger


def test_the_checks_decide_about_a_merge(repo):
    def work(turn):
        if not turn.handoff.feedback:
            edit(turn, "list", "top\n", f"top\n{turn.handoff.task_id}\n")
        else:
            write(turn.workdir, {"list": "top\nboth\n"})

    project = repo({"list": "top\n"})
    workspace = project.workspace(shares="list", guard="test $(wc -l < list) -le 2")
    result = team(together(2, work), workspace=workspace, max_children=2).run(goal("a", "b"))
    assert project.read(result, "list") == "top\nboth"
    assert "the guard" in entries(result, "refused")[0].reason


def test_protected_files_stay_protected_and_an_empty_list_shares_nothing(repo):
    project = repo({"tests": "", "notes": ""})
    agent = Spy(lambda turn: write(turn.workdir, {turn.handoff.task_id: "changed"}))
    crew = team(agent, workspace=project.workspace(shares="**", protected="tests"), max_attempts=1)
    result = crew.run(goal("tests", Task(id="notes", shares=[]), "free"))
    assert statuses(result) == {"tests": "failed", "notes": "failed", "free": "accepted"}


def test_a_task_that_waits_for_approval_holds_up_no_one_who_shares_its_changelog(repo, db):
    def work(turn):
        edit(turn, "log", "top\n", f"top\n{turn.handoff.task_id}\n")

    project = repo({"log": "top\n"})
    crew = team(work, workspace=project.workspace(shares="log"))
    waiting = crew.run(goal(Task(id="a", approval=True), "b"), db)
    assert statuses(waiting) == {"a": "waiting", "b": "accepted"}
    result = crew.resume(waiting.run_id, db, answers={waiting.questions[0].id: "yes"})
    assert project.read(result, "log") == "top\nb\na"
