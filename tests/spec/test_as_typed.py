"""A spec means what was typed, or it is refused with the line, the cause and the fix."""

import json

import pytest

from handrail import InputError
from handrail.spec import load_spec
from tests.kit import write

START = "goal_id: g\nroles: {agent_id: a}\ntasks:\n- id: t\n"


def loaded(text, name="a.yaml"):
    write(".", {name: text})
    return load_spec(name)


def task(lines):
    """The lines of a task, from line 5 on."""
    return loaded(START + "".join(f"  {line}\n" for line in lines.split("\n"))).goal.tasks[0]


@pytest.mark.parametrize("key", ["check", "brief", "writes", "rubric"])
@pytest.mark.parametrize(
    "text",
    [
        *("! grep -q TODO a", "!grep x", "!! x", "!!str x", "!", "!<x> y", "!e!x y"),
        *("&x y", "& y", "&& y", "&x", "*.py", "**/*.py", "*Note* this", "* x"),
        *("`make` it", "@you look", "%d of it", "> 5 rows", "| cat", "- one"),
        *('"$PY" -m pytest', "'a' or 'b'", "[ -f a ] && b", "Note: this", "ends in:"),
        *("Fix issue #12 but keep it", "{path}", "{{item}}", "{ a; b; }"),
    ],
)
def test_text_that_yaml_would_change_is_refused_and_quoting_it_helps(key, text):
    with pytest.raises(InputError, match=r"quotes.*\(at line 5"):
        task(f"{key}: {text}")
    assert task("brief: '{}'".format(text.replace("'", "''"))).brief == text


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("check: ruff check .\n  pytest", r"joins the lines of check.*`check: \|`"),
        ("check:\n  ruff check .\n  pytest", "joins the lines of check"),
        ("check: >\n  ruff check .\n  pytest", "joins the lines of check"),
        ("check: 'ruff check .\n  pytest'", "joins the lines of check"),
        ('check: "ruff check .\n  pytest"', "joins the lines of check"),
        ("check: >-\n  pytest \\\n  -q", "joins the lines of check"),
        ("check: >\n  true # first\n  && false", "joins the lines of check"),
        ("writes:\n  src/a.py\n  src/b.py", "joins the lines of writes"),
        ("writes: |\n  src/a.py\n  src/b.py", "write it as a list"),
        ("writes: src/a.py, src/b.py", "write it as a list"),
        ("check: [ -f a ]", "square brackets"),
        ("check: grep -q ' # x' a", "cuts check at"),
        ("check: grep -c #define a.h", "cuts check at"),
        ("brief: Count the # of rows", "cuts brief at"),
        ("brief: See item # 12", "cuts brief at"),
        ("role: lane #{number}", "cuts role at"),
        ("role: #{number}", "for a comment"),
        ("brief: Fix #12", "cuts brief at"),
        ("brief: Fix the issue\n  #12 first", "cuts brief at"),
        ("brief: #12 is broken", "'#12' for a comment"),
        ("check: \"grep '\\bTODO' a\"", r"control character; write \\\\b"),
        *((f"{key}:", f"{key} has nothing after it") for key in ("check", "writes", "reviewers")),
        ("approval:  # later", "approval has nothing after it"),
        ("check: '! grep\xa0-q TODO a'", "no-break space"),
        ("priority: high", "valid integer"),
    ],
)
def test_a_task_that_would_lose_what_was_typed_is_refused(lines, message):
    with pytest.raises(InputError, match=rf"{message}.*\(at line [56]"):
        task(lines)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("limits:\n  max_usd:", "max_usd has nothing after it"),
        ("limits: {max_usd: }", "max_usd has nothing after it"),
        ("limits: {max_seconds: 1:30}", "max_seconds: .*valid number"),
        ("workspace:", "workspace has nothing after it"),
        ("workspace:\n  guard: make\n    make test", "joins the lines of guard"),
        ("workspace:\n  setup: ! x", "as a tag"),
        ("workspace:\n  commit_message: Closes #{id}", "cuts commit_message at"),
        ("workspace:\n  commit_message: [wip]", "square brackets"),
        ("workspace:\n  writable: ''", "must be a path"),
        ("workspace:\n  writable: [~]", "'~' in quotes"),
        ("workspace:\n  writable: $HOME/.cache", "only ~ is filled in"),
        ("workspace:\n  writable: ~/.cache/**", "only ~ is filled in"),
        ("workspace:\n  writable: ~no-such-user/cache", "names an unknown user"),
        ("workspace:\n  repo: ~no-such-user", "names an unknown user"),
        ("workspace:\n  notify: $URL", "belongs at the top of the spec"),
        ("sandbox: false", "belongs in the table `workspace`"),
        ("constraints:\n- Note: be brief", "text with a colon"),
        ("constraints:\n- Close issue #4", "cuts constraints at"),
        ("agents: {agent_id: b, scope: this, then that}", "a comma or a brace"),
        ("agents: {agent_id: null}", "null for no value"),
        ("agents:\n  command: make\n    make test", "joins the lines of command"),
        ('agents: {agent_id: b, command: "make\\nmake test"}', "cannot have several"),
        ("---\ngoal_id: other", "a second document"),
        ("limits:\n\tmax_usd: 1", "has a tab"),
    ],
)
def test_the_rest_of_a_spec_is_held_to_the_same(lines, message):
    with pytest.raises(InputError, match=rf"{message}.*\(at line [56]"):
        loaded(START + lines)


@pytest.mark.parametrize(
    ("lines", "value"),
    [
        ("check: pytest -q # it's quick", "pytest -q"),
        ("check: grep -q 'a b' c  # twice", "grep -q 'a b' c"),
        ("check: '! grep -q \"#1\" a' #why", '! grep -q "#1" a'),
        ("check: test $# -eq 0 && ! grep a#b c", "test $# -eq 0 && ! grep a#b c"),
        ("check: |\n  ! a\n  b #c", "! a\nb #c\n"),
        ("check: >-\n  pytest\n  --quiet &&\n  ruff", "pytest --quiet && ruff"),
        ("check: a\n\n  b", "a\nb"),
        ("check: null", None),
        ("brief: Don't break it # for now", "Don't break it"),
        ("brief: Port it to C#\n  and test it\n# a comment", "Port it to C# and test it"),
        ("brief:  # none yet", ""),
        ("priority: 3 #urgent", 3),
        (r'brief: "\ud83e\udd89"', "\N{OWL}"),
        *((f"brief: {text}", text) for text in ("no", "1:30", "0777", "1.10", "2026-01-02", "=")),
    ],
)
def test_ordinary_yaml_is_read_as_typed(lines, value):
    assert getattr(task(lines), lines.partition(":")[0]) == value


def test_anchors_merge_keys_and_document_marks_work():
    text = """---
goal_id: g
roles:
- agent_id: a
  command: |
    my-agent 'two words' \\
      file
      --fast
tasks:
- &first {id: a, check: &test pytest, brief: One}
- &second {id: b, check: *test, brief: Two}
- {id: c, <<: [*second, *first]}
---
"""
    spec = loaded(text)
    assert spec.team.roles[0].agent == ["my-agent", "two words", "file", "--fast"]
    assert [(each.id, each.check, each.brief) for each in spec.goal.tasks] == [
        ("a", "pytest", "One"),
        ("b", "pytest", "Two"),
        ("c", "pytest", "Two"),
    ]


TEXTS = {
    "json": json.dumps({"goal_id": "g", "roles": [{"agent_id": "a"}]}),
    "toml": 'goal_id = "g"\nroles.agent_id = "a"',
    "yaml": START,
}


@pytest.mark.parametrize("before", ["", "Here is the spec:\n\n"])
@pytest.mark.parametrize("kind", TEXTS)
def test_a_markdown_fence_is_named(kind, before):
    with pytest.raises(InputError, match=f"line {3 if before else 1} is a Markdown code fence"):
        loaded(f"{before}```{kind}\n{TEXTS[kind]}\n```\n", f"a.{kind}")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{\n"a": "//", // why\n"b": 1}', "no comments"),
        ("a.json", '\n/* why */ {"a": 1}', "no comments"),
        ("a.json", '{"a": 1}\n# why', "no comments"),
        ("a.json", '{\n"a": 1,\n}', "no trailing comma"),
        ("a.json", '{"a": [\n1, ]}', "no trailing comma"),
        ("a.json", "{\n'a': 1}", "double quotes"),
        ("a.json", "{\n\u201ca\u201d: 1}", "double quotes"),
        ("a.json", "{\na: 1}", "a key needs"),
        ("a.json", '{\n"a": True}', "true, false and null"),
        ("a.json", '{\n"check": "grep \\bx"}', "control character"),
        ("a.toml", "\ncheck = pytest -q", "text needs"),
        ("a.toml", "\ncheck =\n", "give the key a value"),
        ("a.toml", '\ncheck = "grep \\d a"', "single quotes"),
        ("a.toml", "\ngoal_id = true", "put it in quotes"),
    ],
)
def test_other_slips_are_named_with_their_line(name, text, message):
    with pytest.raises(InputError, match=f"(?=.*line 2).*{message}"):
        loaded(text, name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"%YAML 1.3\n---\n{START}", "remove the %YAML"),
        pytest.param(f"%YAML 1.{'2' * 5000}\n---\n{START}", "remove the %YAML", id="long version"),
        (r'a: "\UFFFFFFFF"', "no character"),
        (r'a: "\U00110000"', "no character"),
        ('%YAML 1.2\n---\na: "\\U00110000"', "no character"),
    ],
)
def test_what_the_yaml_parser_crashes_on_is_bad_input(text, message):
    with pytest.raises(InputError, match=message):
        loaded(text)


def test_a_date_in_toml_can_be_an_id():
    assert loaded('goal_id = 2026-01-02\nroles.agent_id = "a"', "a.toml").goal.id == "2026-01-02"
