import json
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from handrail import InputError
from handrail.models.globs import covers
from handrail.spec import Spec, load_spec
from handrail.spec.quoting import quoted_after
from tests.kit import launch_spec, write


def tasks(*listed, **keys):
    return load_spec(launch_spec("a", tasks=listed, **keys)).goal.tasks


def test_forty_tasks_in_five_lines(repo):
    project = repo({f"src/m{number:02}.py": "" for number in range(40)} | {"src/notes.txt": ""})
    write(project.path, {"src/uncommitted.py": ""})
    project.settle()
    text = f"""
        goal_id = "g"
        workspace.repo = {json.dumps(str(project.path))}
        limits.max_children = 4
        roles.agent_id = "fixer"
        [[tasks]]
        each = "src/*.py"
        id = "fix-{{stem}}"
        writes = "{{path}}"
        check = "test -f {{path}}"
    """
    write(".", {"spec.toml": text})
    made = load_spec("spec.toml").goal.tasks
    assert [task.id for task in made] == [f"fix-m{number:02}" for number in range(40)]
    assert (made[7].writes, made[7].check) == (["src/m07.py"], "test -f src/m07.py")


def test_files_with_any_name_are_worked_checked_and_landed(repo):
    names = ["a b.txt", "$(touch pwned).txt", "it's.txt", "-n.txt", "é;x.txt", "*.txt", "[i].txt"]
    project = repo(dict.fromkeys(names, ""))
    script = "import json; open(json.loads(input())['handoff']['task_id'], 'w').write('fixed')"
    task = {"each": "*.txt", "writes": "{path}", "check": 'test "$(cat {path})" = fixed'}
    path = launch_spec(
        {"agent_id": "a", "command": ["python", "-c", script]},
        tasks=[task],
        workspace={"repo": str(project.path)},
    )
    spec = load_spec(path)
    assert all([n for n in names if covers(t.writes, n)] == [t.id] for t in spec.goal.tasks)
    result = spec.team.run(spec.goal)
    assert result.status == "done"
    assert {name: project.read(result, name) for name in project.files(result)} == dict.fromkeys(
        names, "fixed"
    )


def test_a_list_fills_every_text_and_leaves_other_braces_alone():
    [one, two, last] = tasks(
        {
            "each": ["why *?", 2026],
            "id": "q {item}",
            "brief": 'Answer {item} as {"a": {x}}, not {{item}}',
            "check": "awk '{print}' | grep {item} ${item}",
        },
        {"id": "last", "after": "q {item}"},
    )
    assert one.brief == 'Answer why *? as {"a": {x}}, not {item}'
    assert one.check == "awk '{print}' | grep 'why *?' ${item}"
    assert (two.id, last.after) == ("q 2026", ["q why *?", "q 2026"])


def test_one_each_can_follow_another_and_a_list_can_hold_globs():
    write(".", dict.fromkeys(["src/a.py", "src/deep/b.py", "src/.hidden/c.py", "lib/d.py"], ""))
    made = tasks(
        {"each": ["src/**", "./lib/*.py"], "id": "fix-{stem}"},
        {"each": "**/*.py", "id": "doc-{path}", "after": "fix-{stem}"},
    )
    assert [(task.id, task.after) for task in made] == [
        *((f"fix-{stem}", []) for stem in "abd"),
        ("doc-lib/d.py", ["fix-d"]),
        ("doc-src/a.py", ["fix-a"]),
        ("doc-src/deep/b.py", ["fix-b"]),
    ]


def test_tasks_with_one_unfilled_id_are_all_waited_for_and_a_word_is_a_list_of_one():
    made = tasks({"each": "alpha"}, {"each": ["beta"]}, {"id": "last", "after": "{item}"})
    assert made[-1].after == ["alpha", "beta"]
    with pytest.raises(InputError, match="each has nothing after it"):
        tasks({"each": None, "id": "{stem}"})


def test_a_run_keeps_the_tasks_that_it_began_with():
    write(".", {"{stem}.txt": ""})
    loaded = load_spec(launch_spec("a", tasks=[{"each": "*.txt", "brief": "{path}"}]))
    Path("{stem}.txt").rename("other.txt")
    assert [task.brief for task in Spec.from_stored(loaded.stored).goal.tasks] == ["{stem}.txt"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"each": "*.rs"}, r"each: '\*\.rs' matches nothing in /"),
        ({"each": []}, "each: the list is empty"),
        ({"each": "*/u.py", "id": "{stem}"}, "id: 'a/u.py' and 'b/u.py' both give 'u'"),
        (
            {"each": ["x"], "brief": "{pth}"},
            "brief: unknown placeholder 'pth'; did you mean 'path'",
        ),
        ({"each": ["x"], "check": "cat {file}"}, "check: unknown placeholder 'file'"),
        ({"each": ["../x"], "writes": "{item}"}, r"writes\[0\]: .* stay inside"),
        ({"each": ["a b"], "check": "echo `cat {item}`"}, "check: 'a b' cannot be quoted safely"),
        ({"each": ["a b"], "check": "bash -c 'cat {item}'"}, "check: a script would read"),
        ({"each": ["a b"], "check": "bash -euo pipefail -c 'cat {item}'"}, "check: a script would"),
        ({"each": ["a b"], "check": '"$SHELL" -c "cat {item}"'}, "check: a script would read"),
        ({"each": ["it's"], "check": "python -c \"open('{item}')\""}, "check: a script would read"),
        ({"each": ["a b"], "check": "sh -c '{item} --help'"}, "check: a script would read"),
        ({"each": ["a b"], "check": "ssh box cat {item}"}, "check: a script would read"),
        ({"each": ["a b"], "check": "echo cat {item} | sh"}, "check: a script would read"),
        ({"each": ["a;b"], "check": "sed 's/{item}/x/' f"}, "check: a script would read"),
        ({"each": ['a"b'], "check": "awk '$1 == \"{item}\"' f"}, "check: a script would read"),
        ({"each": ["a'b"], "check": 'any-tool "{item} in rows"'}, "check: a script would read"),
        ({"each": ["a"], "check": "true" + " {item}" * 101}, "check: .* at most 100 placeholders"),
    ],
)
def test_an_each_that_cannot_work_is_refused_at_its_place(task, message):
    write(".", {"a/u.py": "", "b/u.py": ""})
    with pytest.raises(InputError, match=rf"^launch\.json: tasks\[1\]\.{message}"):
        tasks({"id": "first"}, task)


@pytest.mark.parametrize(
    ("check", "value"),
    [
        ('grep -qx "Title: {item}" title', "it's (new)"),
        ('cat "./{item}.txt"', "it's (new)"),
        ("sh -c {item}", "test -f title && true"),
        ("sh -c 'test -f \"$1.txt\"' sh {item}", "it's (new)"),
    ],
)
def test_a_value_that_is_text_or_an_argument_needs_no_change(check, value):
    write(".", {"title": f"Title: {value}", f"{value}.txt": "true"})
    [task] = tasks({"each": [value], "check": check})
    assert subprocess.run(["/bin/sh", "-c", task.check], capture_output=True).returncode == 0


def test_a_files_name_is_never_a_script():
    write(".", {"a;touch b.sh": ""})
    with pytest.raises(InputError, match="a script would read"):
        tasks({"each": "*.sh", "check": "sh -c {path}"})


def test_matches_that_no_clone_would_have_are_named_as_the_cause(repo):
    project = repo({"README": ""})
    write(project.path, {"new.py": ""})
    project.settle()
    with pytest.raises(InputError, match="matches nothing that is committed"):
        tasks({"each": "*.py"}, workspace={"repo": str(project.path)})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("a '\"\\$`();#*é{}!", min_size=1).map(lambda text: f"{text}$(touch pwned)"))
def test_a_real_shell_reads_a_value_as_it_is_inside_any_quotes(value):
    places = [
        ("printf %s ", ""),
        ("printf %s '", "'"),
        ('printf %s "', '"'),
        ('printf %s "$(printf %s ', ')"'),
        ('printf %s "$( (printf %s "', '") )"'),
        (': \\" "\'" \'"\'; printf %s ', ""),
        ("sh -c 'printf %s \"$1\"' sh ", ""),
    ]
    script = "; echo\n".join(start + quoted_after(start, value) + end for start, end in places)
    ran = subprocess.run(["/bin/sh", "-c", script], capture_output=True, text=True)
    assert ran.stdout.split("\n") == [value] * len(places)
    assert "pwned" not in os.listdir()  # noqa: PTH208


def test_a_list_of_globs_can_leave_files_out():
    write(".", dict.fromkeys(["src/a.py", "src/__init__.py", "src/old/b.py"], ""))
    each = ["src/**/*.py", "!src/__init__.py", "!src/old"]
    assert [task.writes for task in tasks({"each": each, "writes": "{path}"})] == [["src/a.py"]]
    with pytest.raises(InputError, match=r"each: '!src/typo\.py' leaves out nothing"):
        tasks({"each": ["src/*.py", "!src/typo.py"], "writes": "{path}"})
