"""Run a command as an agent. It reads its turn as JSON or as a prompt, and prints its return."""

import glob
import json
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from handrail import process
from handrail.agents import prompts
from handrail.agents.command_output import ParsedOutput, is_negative, parse_output
from handrail.agents.replies import BadReply, describe_error, parse_verdict
from handrail.agents.turn import Turn
from handrail.errors import InputError
from handrail.models import Done, Failed, Json, Record, Return, Role, Usage, Verdict
from handrail.models.base import DEFERRED, MAX_COMMAND_BYTES, explain
from handrail.models.globs import GlobIndex, covers
from handrail.models.spend import NO_USAGE
from handrail.models.values import MAX_OUTPUT_BYTES, to_json_value
from handrail.process import environment
from handrail.process.launcher import find_program
from handrail.secrets import Secrets
from handrail.threads import CancelScope

_WRITES, _PROMPT = "{writes}", "{prompt}"
_TASK_PLACEHOLDERS = ("{path}", "{stem}", "{item}")
_ERROR_CHARACTERS = 4_000
_RETURN: TypeAdapter[Return] = TypeAdapter(
    Annotated[Return, Field(discriminator="kind")], config=DEFERRED
)


class _Message(Record):
    to: str
    payload: Any = None


_MESSAGES = TypeAdapter(list[_Message], config=DEFERRED)


class CommandAgent:
    def __init__(self, role: Role, folder: Path) -> None:
        if not role.agent or not all(isinstance(part, str | os.PathLike) for part in role.agent):
            raise InputError(f"role {role.id!r}: a command is a list of one or more strings")
        program, *self._arguments = map(os.fspath, role.agent)
        _require_known_placeholders(role.id, self._arguments)
        if not (found := find_program(program, folder)):
            raise InputError(f"role {role.id!r}: no executable command {program!r} was found")
        self._program, self._folder = found, folder

    def __call__(self, turn: Turn, cancel_scope: CancelScope) -> Return:
        arguments = self._locate_script(turn.workdir)
        if _WRITES in arguments:
            if not (files := _task_files(turn)):  # given no file, most tools would take all
                return Failed(f"the task's writes name no file for {_WRITES}", retry=False)
            arguments = [new for old in arguments for new in (files if old == _WRITES else [old])]
        # A coding agent adds its standard input to its prompt.
        stdin = (
            "" if (takes_prompt := uses_prompt(turn.role)) else json.dumps(_envelope(turn)) + "\n"
        )
        if takes_prompt:
            prompt = prompts.single_prompt(turn).replace("\0", "")
            if (size := len(prompt.encode(errors="replace"))) > MAX_COMMAND_BYTES:
                reason = f"its prompt has {size:,} bytes, and {_PROMPT} holds {MAX_COMMAND_BYTES:,}"
                return Failed(f"{reason}; let the command read its standard input", retry=False)
            prompt = f" {prompt}" if prompt.startswith("-") else prompt  # not a flag
            arguments = [prompt if each == _PROMPT else each for each in arguments]
        ran = turn.launcher.run(
            [self._program, *arguments],
            turn.workdir,
            cancel_scope,
            stdin=stdin,
            keep=MAX_OUTPUT_BYTES,
        )
        turn.meter.keep_printed(ran.stdout, ran.stderr)
        parsed = _parse_streams(ran)
        # Charge first, because a turn that failed has still spent what it reports.
        counted = parsed.stated or [each for each in parsed.quoted if is_negative(each)]
        usages = [usage for each in counted if (usage := each.pop("usage", None)) is not None]
        turn.meter.wait_for_replies(cancel_scope)
        if takes_prompt and not (usages or turn.meter.latest or ran.exit_code):
            turn.meter.unmeasured("no model call of the command came through the gateway")
        if usages and (problem := _charge(turn, usages[-1])):
            return Failed(f"the command's usage is not valid: {problem}")
        ran.require_exit(cancel_scope)
        if ran.has_flooded:
            return Failed(f"the command printed more than {process.MAX_PRINTED_BYTES:,} bytes")
        if takes_prompt and turn.role.lane == "reviewer" and not (parsed.stated or ran.exit_code):
            return parse_verdict(ran.stdout)  # a coding agent exits 0 whatever it has found
        returned = _stated_return(parsed, ran, turn) or _implied_return(parsed, ran, turn.role)
        if isinstance(returned, Verdict) and returned.approved and parsed.has_rejection:
            return Failed(
                'the command printed "approved": false but exited 0; '
                'a verdict must be the last line, and have "kind": "verdict"'
            )
        return returned

    def _locate_script(self, workdir: Path) -> list[str]:
        """For `python agent.py`, take the script from the team's folder if the clone lacks it."""
        arguments = list(self._arguments)
        for index, argument in enumerate(arguments):
            if not argument.startswith("-"):
                script = self._folder / argument
                # For a very long argument `Path.is_file` raises, but `isfile` returns False.
                if os.path.isfile(script) and not (workdir / argument).exists():  # noqa: PTH113
                    arguments[index] = str(script)
                break
        return arguments


def uses_prompt(role: Role) -> bool:
    """Return whether the role's agent is a command that takes `{prompt}`."""
    return role.is_command and _PROMPT in role.agent


def _envelope(turn: Turn) -> Json:
    """Return what a command reads on its standard input."""
    role = turn.role
    return {
        "run_id": turn.run_id,
        "turn_id": turn.id,
        "goal_id": turn.goal_id,
        "role": role.id,
        "role_id": role.role_id or role.id,
        "lane_id": role.lane_id or role.id,
        "lane": role.lane,
        "scope": role.scope,
        "instructions": role.instructions,
        "reasoning_effort": role.reasoning_effort,
        "hints": role.hints,
        "skill": role.skill and role.skill.name,
        "skill_text": role.skill and role.skill.text,
        "contract": turn.contract.model_dump(mode="json"),
        "phase": turn.view.contract_phase,
        "transfers_to": role.transfers_to,
        "handoff": turn.handoff.model_dump(mode="json"),
        "frontier": turn.frontier.projection(),
        "shared": to_json_value(turn.shared),
        "inbox": to_json_value(turn.inbox),
    }


def _parse_streams(ran: process.CommandResult) -> ParsedOutput:
    """Parse stdout. If it states no return, a failure or a rejection on stderr counts too."""
    if (parsed := parse_output(ran.stdout)).stated:
        return parsed
    logged = parse_output(ran.stderr)
    has_rejection = parsed.has_rejection or logged.has_rejection
    return ParsedOutput([*filter(is_negative, logged.stated)], parsed.quoted, has_rejection)


def _stated_return(parsed: ParsedOutput, ran: process.CommandResult, turn: Turn) -> Return | None:
    """Choose among the stated returns: a failure or a rejection wins, and otherwise the last."""
    if not parsed.stated:
        return None
    negative = [*filter(is_negative, parsed.stated)]
    stated, kinds = (negative or parsed.stated)[-1], {each["kind"] for each in parsed.stated}
    if not negative and len(kinds) > 1:
        return Failed(f"the command printed returns of different kinds: {', '.join(sorted(kinds))}")
    if ran.exit_code and not negative and stated["kind"] != "ask":
        return None
    try:
        for message in _MESSAGES.validate_python(stated.pop("messages", None) or []):
            turn.send(message.to, message.payload)
    except ValueError as error:
        turn.outbox.clear()
        return Failed(f"the command's messages are not valid: {describe_error(error)}")
    try:
        return _RETURN.validate_python(stated)
    except ValidationError as error:
        return Failed(str(BadReply(f"the command's return is not valid: {explain(error)}", stated)))


def _charge(turn: Turn, usage: Any) -> str | None:
    """Charge each amount that is valid. Return what is wrong with the others, if anything."""
    if not isinstance(usage, dict):
        return "it must be an object with `tokens` and `usd`"
    valid, problem = NO_USAGE, None
    for name, amount in usage.items():
        try:
            valid += Usage.model_validate({} if amount is None else {name: amount})
        except ValidationError as error:
            problem = explain(error)
    metered = turn.meter.used  # the gateway has charged this already
    more = valid.beyond(metered)
    # The same tokens at the command's own idea of the price are nothing more.
    if not metered.tokens or more.tokens or (more.usd and not metered.usd):
        turn.account.charge(more)
    return problem


def _implied_return(parsed: ParsedOutput, ran: process.CommandResult, role: Role) -> Return:
    """Make a return from the exit code and the output of a command that stated none."""
    if ran.is_cut:
        return Failed(f"the command printed more than {MAX_OUTPUT_BYTES:,} bytes")
    output = ran.stdout.removesuffix("\n")
    unclear = [each for each in parsed.quoted if each["kind"] != "done"]
    if role.lane == "reviewer":
        unclear = [*filter(is_negative, unclear)]
    if ran.exit_code == 0 and unclear:
        problem = (
            f"the command printed what may be a return of the kind {unclear[0]['kind']!r}. "
            "Print a return as valid JSON on a line of its own, and put text that only quotes one "
            'in the "output" of a "done" or the "findings" of a "verdict"'
        )
        return Failed(str(BadReply(problem, _tail(output))))
    if role.lane == "reviewer":
        findings = output.strip() or (_tail(ran.stderr) if ran.exit_code else "")
        return Verdict(ran.exit_code == 0, [findings] if findings else [])
    if ran.exit_code == 0:
        return Done(output)
    details = _tail(f"{output}\n{ran.stderr}")
    return Failed(f"the command exited {ran.exit_code}: {details}".removesuffix(": "))


def _tail(text: str) -> str:
    """Return the end of `text`. Secrets are hidden first, as half of one would be missed."""
    return str(Secrets().redact(text.strip()))[-_ERROR_CHARACTERS:]


def _require_known_placeholders(role_id: str, arguments: list[str]) -> None:
    for argument in arguments:
        # Inside a longer argument, such as the script of `sh -c`, an agent's text could be run.
        is_inside = any(each in argument and each != argument for each in (_WRITES, _PROMPT))
        if argument in _TASK_PLACEHOLDERS or is_inside:
            raise InputError(
                f"role {role_id!r}: the placeholder in {argument!r} would not be filled in. A "
                f"command may only have {_WRITES} and {_PROMPT}, each as an argument of its own"
            )


def _task_files(turn: Turn) -> list[str]:
    index, found = GlobIndex(turn.handoff.writes), defaultdict[str, list[str]](list)
    for path in _existing_files(turn):
        for scope in index.covering(path):
            found[scope].append(path)
    files = list[str]()
    for scope in turn.handoff.writes:
        is_plain_path = not re.search(r"[*?]|/$", scope)
        files += found[scope] or [scope] * is_plain_path
    allowed = (path for path in dict.fromkeys(files) if not covers(turn.protected or (), path))
    return [f"./{path}" if path[0] in "-+@" else path for path in allowed]  # not a flag


def _existing_files(turn: Turn) -> list[str]:
    """List the files in the turn's folder. In a clone, leave out those that git does not track."""
    if turn.protected is None:
        found = glob.glob("**", root_dir=turn.workdir, recursive=True)  # noqa: PTH207
        return sorted(path for path in found if (turn.workdir / path).is_file())
    argv = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z"]
    listed = subprocess.check_output(argv, cwd=turn.workdir, env=environment())
    return os.fsdecode(listed).split("\0")[:-1]
