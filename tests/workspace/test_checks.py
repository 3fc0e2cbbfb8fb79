"""P7: a check fails when any of its commands fails."""

import pytest

from handrail import Task
from tests.kit import goal, said, team


def outcome(check):
    result = team(lambda turn: "work", max_attempts=1).run(goal(Task(id="t", check=check)))
    assert said(result, "notice") == []
    return result.tasks["t"]


@pytest.mark.parametrize(
    "check",
    [
        "false; ls",
        "false\nls",
        "false | tail",
        "false 2>&1 | sed s/a/b/ | cat # quietly\nls",
        "false | tail && ls",
        "(false; ls)",
        "(cd . && false | cat)",
        "(false; ls) && ls",
        "for f in missing .; do test -e $f; done",
        "for f in missing .; do test -e $f && echo ok; done",
        "for f in missing .; do test -e $f; done && echo ok",
        "false && ls\nls",
        "false &&\n  ls; ls",
        "! true\nls",
        "x=$(false; ls); ls",
        "x=$(false | cat)",
        "f() { false; ls; }; f && ls",
        "case a in a) false | cat;; esac",
        "false <<END | cat\ntext\nEND\nls",
        "yes | head -1 && false",
        "! (echo FAILED; false) | grep FAILED",
        "if (echo FAILED; false) | grep -q FAILED; then exit 1; fi",
        "if false | cat; then echo ok; else exit 1; fi",
        "false &\nwait",
        "true & (exit 255) & wait $!; wait",
        "(exit 127) & true & wait $!; wait",
        "false | cat & wait",
        "if :; then :; fi; ! no-such-tool",
        "set +e; false | cat; test ${PIPESTATUS[0]} = 0",
        "false | cat # quietly\n\ntest ${PIPESTATUS[0]} = 0",
        "x=$(cat <<END\ntext\nEND\n) && false && ls\nls",
        "set +e; set -e; false | cat",
    ],
)
def test_a_failure_anywhere_fails_it(check):
    assert outcome(check).status == "failed"


@pytest.mark.parametrize(
    "check",
    [
        "yes | head -1",
        "seq 1000000 | grep -q 1 && ls",
        "false || true",
        "false | tail || true",
        "false && { ls; ls; } || ls",
        "! false\nls",
        "! grep TODO | grep -v allowed",
        "set +e; false; ls",
        "set +e\nfalse | tail",
        "set +e\nfalse && ls\ntest $? = 1",
        "if false; then false; elif false && ls; then false; fi",
        "until true; do false; done; while false | false; do false; done",
        "false & wait $! || true; (wait); wait",
        "if no-such-tool; then false; fi | cat",
        "false | cat\ntest ${PIPESTATUS[0]} = 1",
        "mkdir -p made && cd $_",
        "f() { ls | cat; }; export -f f; bash -c f",
        "sleep 60 & kill $!; wait",
        "test \"$(echo 'a; b | c' \"&& d\" \\; )\" = 'a; b | c && d ;'",
        "test $(( (1 | 2) && 1 )) = 1 && [[ a && (b || c) ]]",
        "cat <<'END' | grep -x 'a | b; c'\na | b; c\nEND",
        "x=$(cat <<END | sort\nb\na\nEND\n); test \"$x\" = $'a\\nb'",
        "echo text > f && test $(<f) = text",
        "ls \\\n  . | cat # it's fine; false\n\n# so is this",
        "grep -qx work && true",
    ],
)
def test_a_failure_that_it_deals_with_does_not(check):
    assert outcome(check).status == "accepted"


def test_an_error_names_the_users_own_line():
    [feedback] = outcome("ls | cat\nif true; then no-such-tool; fi").feedback
    assert "line 2: no-such-tool: command not found" in feedback


def test_the_agent_reads_a_coloured_failure_without_its_colours():
    [feedback] = outcome(r"printf '\033[1;31mFAILED\033[0m test_a'; false").feedback
    assert feedback.endswith(":\nFAILED test_a")


def test_writing_to_a_stream_by_its_name_loses_no_output():
    [feedback] = outcome("echo one; echo two > /dev/stderr; echo three; false").feedback
    assert feedback.endswith(":\none\ntwo\nthree")
