import json
from pathlib import Path

import pytest

from handrail import InputError
from handrail.models.globs import covers
from handrail.spec import load_spec
from handrail.spec.loading import reload_spec
from tests.kit import launch_spec, spec, write

AWKWARD = ["$(touch ran)", "`touch ran`", "it's; touch ran", '"; touch ran; "', "* {number}", ""]


def tasks(objects, *others, **keys):
    write(".", {"issues.json": json.dumps(objects)})
    task = {"each_from": "cat issues.json", "id": "issue-{number}", **keys}
    return load_spec(launch_spec("a", tasks=[task, *others])).goal.tasks


def one(value, **keys):
    [task] = tasks([{"number": 1, "title": value}], **keys)
    return task


@pytest.mark.parametrize(
    "printed",
    ['[{"n": 1},\n {"n": 1.10}]', '{"n": 1}\n\n{"n": 1.10}\n', '\ufeff[{"n":1}][{"n":1.10}]'],
)
def test_an_array_json_lines_or_pages_give_a_task_for_each_object(printed):
    task = {"each_from": "echo Fetching >&2; cat out", "id": "v{n}"}
    document = {"goal_id": "g", "roles": {"agent_id": "a"}, "tasks": [task]}
    write("elsewhere", {"out": printed, "spec.json": json.dumps(document)})
    assert [task.id for task in load_spec("elsewhere/spec.json").goal.tasks] == ["v1", "v1.10"]


def test_a_list_gives_entries_and_null_gives_none():
    issues = [
        {"number": 1, "files": ["a.py", "b.py"], "parent": None, "body": None},
        {"number": 2, "files": "c.py", "parent": 1, "body": "One\r\ntwo\0\ud800"},
    ]
    last = {"id": "notes", "after": "issue-{number}"}
    made = tasks(issues, last, writes="src/{files}", after="issue-{parent}", brief="Do: {body}")
    assert [(task.writes, task.after, task.brief) for task in made] == [
        (["src/a.py", "src/b.py"], [], "Do: "),
        (["src/c.py"], ["issue-1"], "Do: One\ntwo\ufffd\ufffd"),
        ([], ["issue-1", "issue-2"], ""),
    ]


def test_no_objects_is_an_error_only_if_it_leaves_no_task():
    assert tasks([], {"id": "notes", "after": "issue-{number}"})[0].after == []
    with pytest.raises(InputError, match="it printed no objects"):
        tasks([])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo Log in with $MY_TOKEN >&2; exit 4", r"it exited 4: Log in with \[MY_TOKEN\]"),
        ("false | cat", "it exited 1"),
        (r"printf '12\tOPEN\033[2J'", r"must print a JSON array .* printed: 12\\tOPEN\\x1b"),
        ("echo '[1, 2]'", "array of objects"),
        ("""echo '{"a": 1}'""", "unknown placeholder 'number'; choose from a"),
        ("""echo '{"number": 1} {"number": 1}'""", "object 1 and object 2 both give '1'"),
        ("sleep 60", "ran out of time"),
    ],
)
def test_a_command_that_gives_no_usable_objects_is_refused(command, message, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a1b2c3d4e5f6")
    limits = {"check_seconds": 0.1} if "sleep" in command else {}
    with pytest.raises(InputError, match=message):
        load_spec(launch_spec("a", tasks={"each_from": command, "id": "{number}"}, limits=limits))


def test_a_field_that_was_not_printed_is_not_left_in_a_brief():
    with pytest.raises(InputError, match=r"tasks\[0\].brief: unknown placeholder 'body'"):
        one("Crash", brief="{title} {body}")
    assert one("{number}", brief="{title} {{body}}").brief == "{number} {body}"


def test_text_reaches_a_check_as_one_argument():
    check = """printf '%s\\n' {title} "{title}" '{title}' > {number}.txt"""
    write(".", {"issues": json.dumps([{"number": n, "title": t} for n, t in enumerate(AWKWARD)])})
    loaded = load_spec(
        spec(["echo", "Done"], [{"each_from": "cat issues", "id": "{number}", "check": check}])
    )
    assert loaded.team.run(loaded.goal).status == "done"
    for number, title in enumerate(AWKWARD):
        assert Path(f"{number}.txt").read_text() == f"{title}\n" * 3
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "check",
    [
        "{title}",
        "true && A=1 './{title}' x",
        "if {title}; then true; fi",
        "echo $({title})",
        "sh -c {title}",
        "sh -c 'pytest -k {title}'",
        "python -c 'import {title}'",
        "python3 -I -c '{title}'",
        "sed -n {title} a",
        "echo {title} | sh",
        "eval {title}",
        "[[ a && {title} -eq 1 ]]",
    ],
)
def test_only_a_number_may_stand_where_text_would_be_code(check):
    with pytest.raises(InputError, match=r"check: \{title\} of object 1: .* read as code"):
        one("word", check=check)
    assert one(7, check=check).check == check.replace("{title}", "7")


def test_text_does_not_become_an_option():
    for check in ("pytest {title}", 'pytest "{body}{title}"'):
        with pytest.raises(InputError, match="'--help' would be read as an option"):
            tasks([{"number": 1, "title": "--help", "body": ""}], check=check)
    for check in ("grep -- {title} a", "pytest --deselect={title}", "A={title} make"):
        assert one("-x", check=check).check == check.replace("{title}", "-x")


def test_text_in_a_glob_is_one_path():
    for path in ("**", "*.py", "app/[id].py"):
        writes = one(path, writes="{title}").writes
        assert [each for each in (path, "a.py", "app/i.py") if covers(writes, each)] == [path]
    for path in ("", " ", ".", "./", "/", "a/../..", "a\nb"):
        with pytest.raises(InputError, match="not a path inside the repository"):
            one(path, writes="src/{title}")


def test_text_in_an_id_is_a_short_word():
    assert one("--Fix: @ann's \x1b[2J (goal)/1", id="{title}").id == "Fix-ann-s-2J-goal-1"
    assert one("word " * 1000, id="{title}").id == "-".join(["word"] * 12)


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("FIXES: #7 and closes o/r#8", "FIXES: (#7) and closes (o/r#8)"),
        (
            "Resolved issue https://host.test/o/r/issues/7",
            "Resolved issue (https://host.test/o/r/issues/7)",
        ),
        ("#7 again", "(#7) again"),
        (
            "a [Skip CI]\rCo-authored-by: B\nHandrail-Task: c",
            "a (Skip CI)\n> Co-authored-by: B\n> Handrail-Task: c",
        ),
        ("a\n\n\nskip-checks: true", "a\n\n\n> skip-checks: true"),
        ("See #7, @property and a prefix #8", "See #7, @property and a prefix #8"),
    ],
)
def test_only_the_users_own_keywords_reach_a_commit(text, stored):
    assert one(text, brief="Fix {title}\nFixes #{number}").brief == f"Fix {stored}\nFixes #1"


def test_a_resume_and_a_replay_keep_what_was_printed(cli):
    write(".", {"issues": '{"n": 1} {"n": 2}'})
    task = {"each_from": "echo >> asked; cat issues", "id": "t{n}"}
    path = spec(["echo", "Done"], [task], limits={"max_steps": 1})
    assert cli("run", path, "--run-id", "r").returncode == 1
    write(".", {"issues": '{"n": 3}'})
    resumed = cli("resume", "r", "--max-steps", "2")
    assert "2 of 2 tasks accepted" in resumed.stdout and "has changed" not in resumed.stdout
    assert (cli("replay", "r").returncode, Path("asked").read_text()) == (0, "\n")
    stored = load_spec(path).stored
    write(".", {"issues": '{"n": 4}'})
    assert [reload_spec(stored, refresh=it).goal.tasks[0].id for it in (0, 1)] == ["t3", "t4"]


def test_a_placeholder_that_looks_inside_a_field_is_refused():
    with pytest.raises(InputError, match=r"brief: \{title.text\} cannot look inside a field"):
        one({"text": "Owls"}, brief="Fix {title.text}")
    assert one("Owls", brief="Print {title.upper}").brief == "Print {title.upper}"
