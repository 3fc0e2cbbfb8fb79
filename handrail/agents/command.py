"""A command as an agent: the turn envelope on standard input, the return on standard output."""

import glob
import json
import os
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from handrail import process
from handrail.agents.command_output import Printed, is_negative, returns_in
from handrail.agents.replies import BadReply
from handrail.agents.turn import Turn
from handrail.errors import InputError
from handrail.models import Done, Failed, Json, Record, Return, Role, Usage, Verdict
from handrail.models.base import explain
from handrail.models.globs import GlobIndex, covers
from handrail.models.values import MAX_OUTPUT_BYTES, to_json_value
from handrail.process import environment
from handrail.secrets import Secrets
from handrail.threads import CancelScope

_ERROR_CHARACTERS = 4_000
_RETURN: TypeAdapter[Return] = TypeAdapter(Annotated[Return, Field(discriminator="kind")])


class _Sent(Record):
    to: str
    payload: Any = None


_MESSAGES = TypeAdapter(list[_Sent])


class CommandAgent:
    def __init__(self, role: Role, folder: Path) -> None:
        if not role.agent or not all(isinstance(part, str | os.PathLike) for part in role.agent):
            raise InputError(f"role {role.id!r}: a command is a list of one or more strings")
        program, *self._arguments = map(os.fspath, role.agent)
        require_known_placeholders(role.id, self._arguments)
        found = shutil.which(folder / Path(program).expanduser() if "/" in program else program)
        if found is None:
            raise InputError(f"role {role.id!r}: no executable command {program!r} was found")
        self._program, self._folder = str(Path(found).absolute()), folder

    def __call__(self, turn: Turn, cancel_scope: CancelScope) -> Return:
        if (arguments := with_files(self._located(turn.workdir), turn)) is None:
            return Failed(f"the task's writes name no file for {WRITES}", retry=False)
        ran = turn.launcher.run(
            [self._program, *arguments],
            turn.workdir,
            cancel_scope,
            stdin=json.dumps(envelope(turn)) + "\n",
            keep=MAX_OUTPUT_BYTES,
        )
        printed = _printed_by(ran)
        # Before anything else: a turn that went wrong has still cost what it reports.
        meant = printed.stated or [each for each in printed.quoted if is_negative(each)]
        usages = [usage for each in meant if (usage := each.pop("usage", None)) is not None]
        if usages and (fault := _charge(turn, usages[-1])):
            return Failed(f"the command's usage is not valid: {fault}")
        ran.require_exit(cancel_scope)
        if ran.has_flooded:
            return Failed(f"the command printed more than {process.MAX_PRINTED_BYTES:,} bytes")
        returned = _stated_return(printed, ran, turn) or _implied_return(printed, ran, turn.role)
        if isinstance(returned, Verdict) and returned.approved and printed.has_rejection:
            return Failed(
                'it printed "approved": false but exited 0; '
                'a verdict must be the last line, and have "kind": "verdict"'
            )
        return returned

    def _located(self, workdir: Path) -> list[str]:
        """In `python agent.py`, a script that the clone lacks is the one beside the spec."""
        arguments = list(self._arguments)
        for place, argument in enumerate(arguments):
            if not argument.startswith("-"):
                script = self._folder / argument
                # `os.path` says False where `Path` raises: on a long argument that is no path.
                if os.path.isfile(script) and not (workdir / argument).exists():  # noqa: PTH113
                    arguments[place] = str(script)
                break
        return arguments


def envelope(turn: Turn) -> Json:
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


def _printed_by(ran: process.Ran) -> Printed:
    """Returns belong on standard output. But with none there, a failure in its log counts."""
    if (printed := returns_in(ran.stdout)).stated:
        return printed
    logged = returns_in(ran.stderr)
    has_rejection = printed.has_rejection or logged.has_rejection
    return Printed([*filter(is_negative, logged.stated)], printed.quoted, has_rejection)


def _stated_return(printed: Printed, ran: process.Ran, turn: Turn) -> Return | None:
    """A failure or a rejection wins over any other. Of several of one kind, the last counts."""
    if not printed.stated:
        return None
    negative = [*filter(is_negative, printed.stated)]
    stated, kinds = (negative or printed.stated)[-1], {each["kind"] for each in printed.stated}
    if not negative and len(kinds) > 1:
        return Failed(f"the command printed returns of different kinds: {', '.join(sorted(kinds))}")
    if ran.exit_code and not negative and stated["kind"] != "ask":
        return None
    if fault := _send(turn, stated.pop("messages", None) or []):
        return Failed(f"the command's messages are not valid: {fault}")
    return _validated(stated)


def _charge(turn: Turn, usage: Any) -> str | None:
    """Charge each figure that is valid, and say what is wrong with the rest."""
    if not isinstance(usage, dict):
        return "it must be an object with `tokens` and `usd`"
    valid, fault = Usage(), None
    for name, figure in usage.items():
        try:
            valid += Usage.model_validate({} if figure is None else {name: figure})
        except ValidationError as error:
            fault = explain(error)
    turn.account.charge(valid)
    return fault


def _send(turn: Turn, messages: Any) -> str | None:
    try:
        for message in _MESSAGES.validate_python(messages):
            turn.send(message.to, message.payload)
    except ValueError as error:
        turn.outbox.clear()
        return explain(error) if isinstance(error, ValidationError) else str(error)
    return None


def _validated(stated: Json) -> Return:
    try:
        return _RETURN.validate_python(stated)
    except ValidationError as error:
        return Failed(str(BadReply(f"the command's return is not valid: {explain(error)}", stated)))


def _implied_return(printed: Printed, ran: process.Ran, role: Role) -> Return:
    if ran.is_cut:
        return Failed(f"the command printed more than {MAX_OUTPUT_BYTES:,} bytes")
    output = ran.stdout.removesuffix("\n")
    unclear = [each for each in printed.quoted if each["kind"] != "done"]
    if role.lane == "reviewer":
        unclear = [*filter(is_negative, unclear)]
    if ran.exit_code == 0 and unclear:
        fault = (
            f"the command printed what may be a return of the kind {unclear[0]['kind']!r}. "
            "Print a return as valid JSON on a line of its own, and put text that only quotes one "
            'in the "output" of a "done" or the "findings" of a "verdict"'
        )
        return Failed(str(BadReply(fault, _end_of(output))))
    if role.lane == "reviewer":
        findings = output.strip() or (_end_of(ran.stderr) if ran.exit_code else "")
        return Verdict(ran.exit_code == 0, [findings] if findings else [])
    if ran.exit_code == 0:
        return Done(output)
    said = _end_of(f"{output}\n{ran.stderr}")
    return Failed(f"the command exited {ran.exit_code}: {said}".removesuffix(": "))


def _end_of(printed: str) -> str:
    """Keys go first, as half of one could not be hidden later."""
    return str(Secrets().hidden_in(printed.strip()))[-_ERROR_CHARACTERS:]


WRITES = "{writes}"
_OF_A_TASK = ("{path}", "{stem}", "{item}")


def require_known_placeholders(role_id: str, arguments: list[str]) -> None:
    for given in arguments:
        if given in _OF_A_TASK or (WRITES in given and given != WRITES):
            raise InputError(
                f"role {role_id!r}: nothing is filled in in {given!r}. In a command, {WRITES} as "
                "an argument of its own stands for the task's files"
            )


def with_files(arguments: list[str], turn: Turn) -> list[str] | None:
    """None if there is no file to give: most tools would then take them all."""
    if WRITES not in arguments:
        return arguments
    if not (files := _files_of(turn)):
        return None
    return [each for given in arguments for each in (files if given == WRITES else [given])]


def _files_of(turn: Turn) -> list[str]:
    index, found = GlobIndex(turn.handoff.writes), defaultdict[str, list[str]](list)
    for path in _present(turn):
        for scope in index.covering(path):
            found[scope].append(path)
    files = list[str]()
    for scope in turn.handoff.writes:
        is_to_be_made = not re.search(r"[*?]|/$", scope)
        files += found[scope] or [scope] * is_to_be_made
    allowed = (path for path in dict.fromkeys(files) if not covers(turn.protected or (), path))
    return [f"./{path}" if path[0] in "-+@" else path for path in allowed]  # or it is a flag


def _present(turn: Turn) -> list[str]:
    """In a clone, without what its setup has left."""
    if turn.protected is None:
        found = glob.glob("**", root_dir=turn.workdir, recursive=True)  # noqa: PTH207
        return sorted(path for path in found if (turn.workdir / path).is_file())
    argv = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z"]
    listed = subprocess.check_output(argv, cwd=turn.workdir, env=environment())
    return os.fsdecode(listed).split("\0")[:-1]
