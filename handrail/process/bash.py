"""Rewrite a bash script so that it fails when any of its commands fails.

`set -e` does most of that, but it ignores a failure early in a pipeline, before `&&`, after `!`, or
in a job that `wait` waits for. `pipefail` does not help: it fails `yes | head`, and it passes
`! pytest | grep FAILED`. So after each such command we insert a call to a function that returns the
true status, and `set -e` acts on that. To find where a command ends we ask `bash -n`, which only
parses.
"""

import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextvars import Context
from functools import lru_cache

from handrail.errors import InputError

# Status 141 means that a pipe's reader stopped early, and 130, 137 and 143 that a job was killed.
# The first argument of `handrail_status` says what to do on failure. The last one preserves `$_`.
_FUNCTIONS = """
shopt -s inherit_errexit 2>/dev/null || set -o posix;
handrail_status() {
  local last=$? all=("${PIPESTATUS[@]}") each;
  [[ $- == *e* && $last == 0 ]] || return "$last";
  each=${all[${#all[@]}-1]};
  if [[ $each != 0 ]]; then [[ $1 != negated || $each != 12[67] ]] || return "$each"; return 0; fi;
  for each in "${all[@]}"; do
    [[ $each == 0 || $each == 141 ]] || "${1/negated/return}" "$each";
  done;
};
wait() {
  local each jobs=${handrail_jobs[BASH_SUBSHELL]-};
  for each in "${@:-all}"; do [[ $each == [0-9]* ]] && jobs=${jobs/ $each /} || jobs=; done;
  [[ $# != 0 || $- != *e* ]] || for each in ${handrail_jobs[BASH_SUBSHELL]-}; do
    builtin wait "$each" || { each=$?; [[ $each == 13[07] || $each == 14[13] ]] || return $each; };
  done;
  handrail_jobs[BASH_SUBSHELL]=$jobs;
  builtin wait "$@";
};
"""
_PRELUDE = " ".join(_FUNCTIONS.split())  # on one line, so that errors name the user's own lines
_MAY_HIDE_FAILURE = re.compile(r"[|&!]")
# Escapes, `$(<file)` and redirections are matched only to be skipped.
_ENDINGS = re.compile(
    r"\\.|\$\(<[^()]*\)|[<>]&|&>|\|&|(?P<end>&&|\|\||;;?&?|[&\n]|(?<!\))\)|(?<=[ \t])#)", re.DOTALL
)
_SUBSTITUTION_WITH_HEREDOC = re.compile(r"[$<>]\((?!\()(?=.*<<|[^)]*<<)")
_BEFORE_PIPESTATUS = re.compile(r"[;&|]*(\s|#.*)*+[^;\n]*PIPESTATUS")
_BEFORE_A_BRANCH = re.compile(r"(;|#.*)?\s*(then|do)\s")


def bash() -> str:
    if (found := shutil.which("bash") or shutil.which("/bin/bash")) is None:
        raise InputError("checks, the guard and the setup need bash, and none is on the PATH")
    return found


def strict_argv(script: str) -> list[str]:
    """Return the command line that runs `script` and stops at its first failure."""
    exported = "export -f handrail_status; " * ("export -f" in script)
    return [bash(), "--norc", "-ec", f"{_PRELUDE} {exported}{_with_status_calls(script)}", "bash"]


@lru_cache(maxsize=256)
def _with_status_calls(script: str) -> str:
    if not _MAY_HIDE_FAILURE.search(script):
        return script
    done, start = list[str](), 0
    for line in re.finditer("\n", script := f"{script}\n"):
        if _parses(text := script[start : line.end()]):
            done += _add_calls(text, script, start) if _MAY_HIDE_FAILURE.search(text) else [text]
            start = line.end()
    return "".join([*done, script[start:]])


def _add_calls(text: str, script: str, start: int) -> Iterator[str]:
    """Yield `text`, the lines of `script` from `start`, with a status call after each command."""
    unsafe = list(_substitutions_with_heredocs(text))
    ends = [
        end
        for end in _ENDINGS.finditer(text)
        if end["end"]
        and not any(end.start() in span for span in unsafe)
        and not _BEFORE_PIPESTATUS.match(script, start + end.start())  # a call would overwrite it
        and _ends_a_command(text, end)
    ]
    done = 0
    for index, end in enumerate(ends):
        yield (command := text[done : end.start()])
        done = end.end()
        call = f'handrail_status {_on_failure(command, text, end)} "$_"'
        if end[0] == "&":
            yield f" && {call}" * ("|" in command) + ' & handrail_jobs[BASH_SUBSHELL]+=" $! "; '
        elif end[0] == "||" or (end[0] == "&&" and _must_stay_whole(text, ends[index:])):
            yield f" && {call} {end[0]}"
        else:  # before `&&`, but not before `;`, `set -e` is off even within a loop
            yield f"; {call} {end[0]}"
    yield text[done:]


def _substitutions_with_heredocs(text: str) -> Iterator[range]:
    """Yield each `$( )` that holds a here-document, after which bash 5.2 would lose a `;`."""
    for opening in _SUBSTITUTION_WITH_HEREDOC.finditer(text):
        start = opening.start()
        closings = (each.end() for each in re.compile(r"\)").finditer(text, start))
        end = next((end for end in closings if _parses(f": {text[start:end]}")), start)
        if re.search(r"(?<!<)<<(?!<)", text[start:end]):
            yield range(start, end)


def _on_failure(command: str, text: str, end: re.Match[str]) -> str:
    """Return the first argument for `handrail_status`.

    In a condition, a pipeline that failed before its last command is neither true nor false, so the
    script exits. After `!`, a program that could not start must not count as a success.
    """
    if _BEFORE_A_BRANCH.match(text, end.start()):
        return "exit"
    return "negated" if command.lstrip().startswith("! ") else "return"


def _ends_a_command(text: str, end: re.Match[str]) -> bool:
    # Within quotes anything parses, so a stray `fi` must also fail to parse.
    before, after = text[: end.start()], text[end.start() :]
    return _parses(f"{before}; : {after}") and not _parses(f"{before}; fi {after}")


def _must_stay_whole(text: str, ends: list[re.Match[str]]) -> bool:
    """Return whether the `&&` list that continues at `ends[0]` finishes with `||` or `&`."""
    outer = (end for end in ends if end[0] != "&&" and _parses(text[ends[0].end() : end.start()]))
    return any(end[0] in ("||", "&") for end in ends) and next(outer, [""])[0] in ("||", "&")


def _parses(text: str) -> bool:
    argv = [bash(), "--norc", "-O", "extglob", "-n"]
    whole = ("{ " + text.removesuffix("\n") + "\n}").encode()
    # The empty context keeps the process out of any turn, and the new session away from Ctrl-C.
    result = Context().run(
        subprocess.run, argv, input=whole, capture_output=True, env={}, start_new_session=True
    )
    if -result.returncode in (signal.SIGINT, signal.SIGTERM):  # a shutdown signals every process
        return _parses(text)
    return not (result.returncode or result.stderr)
