"""A model's edits apply whatever a file's lines end in, and other lines keep their bytes."""

import re
import subprocess

import pytest
from hypothesis import given, strategies as st

from handrail import Task
from handrail.agents.file_tools import apply_edit, apply_rewrite, find_spans
from handrail.testing import ScriptedModel, tool_call
from tests.kit import goal, team

MIXED = b"one\r\ntwo\nthree\rfour\r\nfive\n"


def edit(old, new):
    return tool_call("edit_file", path="f", old=old, new=new)


def rewrite(content):
    return tool_call("write_file", path="f", content=content)


@pytest.mark.parametrize(
    ("before", "call", "after"),
    [
        (
            MIXED,
            edit("one\ntwo\nthree\nfo", "one\n2\nthree\nFO"),
            b"one\r\n2\nthree\rFOur\r\nfive\n",
        ),
        (MIXED, edit("two\r\nthree", "2\r\n3"), b"one\r\n2\n3\rfour\r\nfive\n"),
        (MIXED, edit("four", "four\nmore"), b"one\r\ntwo\nthree\rfour\r\nmore\r\nfive\n"),
        (MIXED, edit("\ntwo", ""), b"one\r\nthree\rfour\r\nfive\n"),
        (b"a\rb\r", edit("a\n", "a\nnew\n"), b"a\rnew\rb\r"),
        (b"a\r\nb\r\n", edit("a\r", "c\r"), b"c\r\nb\r\n"),
        (b"a\r\nb\r\n", edit("a\r\nb\r\n", "a\nb\n"), b"a\nb\n"),
        (b"a\nb\na\r\nb\n", edit("a\r\nb", "c\r\nb"), b"a\nb\nc\r\nb\n"),
        (b"a\nb\n", edit("a", "say('\r')"), b"say('\r')\nb\n"),
        (MIXED, rewrite("0\none\ntwo\nthree\n4\nfive"), b"0\r\none\r\ntwo\nthree\r4\r\nfive"),
        (b"caf\xe9\r\nb", rewrite("caf\ufffd\nb\nc\n"), b"caf\xe9\r\nb\r\nc\r\n"),
        (b"", rewrite("a\r\nb\n"), b"a\r\nb\n"),
    ],
)
def test_an_edit_lands_with_the_files_own_endings(repo, before, call, after):
    project = repo({"f": before})
    crew = team(ScriptedModel([call, "Edited."]), workspace=project.workspace())
    result = crew.run(goal(Task(id="t", writes="f")))
    argv = ["git", "-C", project.path, "cat-file", "blob", f"{result.branch}:f"]
    assert subprocess.check_output(argv) == after


def test_text_that_occurs_with_two_kinds_of_ending_occurs_twice():
    assert len(find_spans("a\nb", "a\nb\na\r\nb\n")) == 2


@given(st.lists(st.sampled_from(["\n", "\r\n", "\r"]), min_size=1, max_size=8), st.data())
def test_with_any_endings_the_text_is_as_asked_and_other_lines_keep_their_bytes(endings, data):
    lines = [f"<{number}>{ending}" for number, ending in enumerate(endings)]
    plain = [f"<{number}>\n" for number in range(len(lines))]
    start = data.draw(st.integers(0, len(lines) - 1))
    end = data.draw(st.integers(start + 1, len(lines)))
    new = "".join(data.draw(st.lists(st.sampled_from(["new\n", "\n", plain[start]]), max_size=4)))
    text, old = "".join(lines), "".join(plain[start:end])
    wanted = "".join([*plain[:start], new, *plain[end:]])
    [span] = find_spans(old, text)
    for result in (apply_edit(text, span, old, new), apply_rewrite(text, wanted)):
        assert re.sub(r"\r\n?", "\n", result) == wanted
        assert result.startswith("".join(lines[:start])) and result.endswith("".join(lines[end:]))
