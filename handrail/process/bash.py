"""Running a script so that it fails when any of its commands fails.

`set -e` does most of that. It overlooks all but the end of a pipeline, a command before `&&` or
after `!`, and a job that `wait` waits for. `pipefail` is no cure: it fails `yes | head`, and passes
`! pytest | grep FAILED`. So after each such command the script calls a function that returns its
true status, and `set -e` acts on that. `bash -n`, which runs nothing, says where a command ends.
"""

import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextvars import Context
from functools import lru_cache

from handrail.errors import InputError

# 141 is a writer whose reader had seen enough, and 130, 137 and 143 are a job that was killed. The
# first argument says what to do about a failure, and the last keeps `$_` as it was.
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
_OVERLOOKED = re.compile(r"[|&!]")
# Escapes, `$(<file)` and redirections are matched only to be passed over.
_ENDINGS = re.compile(
    r"\\.|\$\(<[^()]*\)|[<>]&|&>|\|&|(?P<end>&&|\|\||;;?&?|[&\n]|(?<!\))\)|(?<=[ \t])#)", re.DOTALL
)
_DOCUMENT_WITHIN = re.compile(r"[$<>]\((?!\()(?=.*<<|[^)]*<<)")
_BEFORE_PIPESTATUS = re.compile(r"[;&|]*(\s|#.*)*+[^;\n]*PIPESTATUS")
_BEFORE_A_BRANCH = re.compile(r"(;|#.*)?\s*(then|do)\s")


def bash() -> str:
    if (found := shutil.which("bash") or shutil.which("/bin/bash")) is None:
        raise InputError("checks, the guard and the setup need bash, and none is on the PATH")
    return found


def strict_argv(script: str) -> list[str]:
    exported = "export -f handrail_status; " * ("export -f" in script)
    return [bash(), "--norc", "-ec", f"{_PRELUDE} {exported}{_with_statuses(script)}", "bash"]


@lru_cache(maxsize=256)
def _with_statuses(script: str) -> str:
    if not _OVERLOOKED.search(script):
        return script
    done, start = list[str](), 0
    for line in re.finditer("\n", script := f"{script}\n"):
        if _parses(text := script[start : line.end()]):
            done += _pieces(text, script, start) if _OVERLOOKED.search(text) else [text]
            start = line.end()
    return "".join([*done, script[start:]])


def _pieces(text: str, script: str, start: int) -> Iterator[str]:
    """Whole lines of the script, from `start`, with a call after each of their commands."""
    unsafe = list(_substitutions_with_documents(text))
    ends = [
        end
        for end in _ENDINGS.finditer(text)
        if end["end"]
        and not any(end.start() in span for span in unsafe)
        and not _BEFORE_PIPESTATUS.match(script, start + end.start())  # a call would overwrite it
        and _ends_a_command(text, end)
    ]
    done = 0
    for place, end in enumerate(ends):
        yield (command := text[done : end.start()])
        done = end.end()
        call = f'handrail_status {_on_failure(command, text, end)} "$_"'
        if end[0] == "&":
            yield f" && {call}" * ("|" in command) + ' & handrail_jobs[BASH_SUBSHELL]+=" $! "; '
        elif end[0] == "||" or (end[0] == "&&" and _must_stay_whole(text, ends[place:])):
            yield f" && {call} {end[0]}"
        else:  # before `&&`, but not before `;`, `set -e` is off even within a loop
            yield f"; {call} {end[0]}"
    yield text[done:]


def _substitutions_with_documents(text: str) -> Iterator[range]:
    """bash 5.2 loses a `;` that follows a here-document within `$( )`."""
    for opening in _DOCUMENT_WITHIN.finditer(text):
        start = opening.start()
        closings = (each.end() for each in re.compile(r"\)").finditer(text, start))
        end = next((end for end in closings if _parses(f": {text[start:end]}")), start)
        if re.search(r"(?<!<)<<(?!<)", text[start:end]):
            yield range(start, end)


def _on_failure(command: str, text: str, end: re.Match[str]) -> str:
    """In a condition, a pipeline that failed only before its end is neither true nor false.

    After `!`, a program that could not start has shown nothing.
    """
    if _BEFORE_A_BRANCH.match(text, end.start()):
        return "exit"
    return "negated" if command.lstrip().startswith("! ") else "return"


def _ends_a_command(text: str, end: re.Match[str]) -> bool:
    """Another command may follow there, and a stray `fi` may not, as it could within quotes."""
    before, after = text[: end.start()], text[end.start() :]
    return _parses(f"{before}; : {after}") and not _parses(f"{before}; fi {after}")


def _must_stay_whole(text: str, ends: list[re.Match[str]]) -> bool:
    """Whether the `&&` list that goes on at the first of these ends in `||` or `&`."""
    ours = (end for end in ends if end[0] != "&&" and _parses(text[ends[0].end() : end.start()]))
    return any(end[0] in ("||", "&") for end in ends) and next(ours, [""])[0] in ("||", "&")


def _parses(text: str) -> bool:
    argv = [bash(), "--norc", "-O", "extglob", "-n"]
    whole = ("{ " + text.removesuffix("\n") + "\n}").encode()
    # In no turn's context, and out of a Ctrl-C's reach.
    ran = Context().run(
        subprocess.run, argv, input=whole, capture_output=True, env={}, start_new_session=True
    )
    if -ran.returncode in (signal.SIGINT, signal.SIGTERM):  # a shutdown signals every process
        return _parses(text)
    return not (ran.returncode or ran.stderr)
