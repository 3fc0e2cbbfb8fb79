"""A command as an agent: the turn envelope on standard input, the return on standard output."""

import json
import os
import shutil
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from handrail import process
from handrail.agents.turn import Turn
from handrail.errors import InputError
from handrail.state import Done, Failed, Json, Return, Role, Usage, Verdict
from handrail.state.plain import plain
from handrail.state.record import explain
from handrail.threads import Leash, OutOfTime

MAX_OUTPUT_BYTES = 16_000_000
_ERROR_CHARACTERS = 4_000
_KINDS = ("done", "failed", "transfer", "verdict")
_RETURN: TypeAdapter[Return] = TypeAdapter(Annotated[Return, Field(discriminator="kind")])


class CommandAgent:
    def __init__(self, role: Role, folder: Path) -> None:
        if not role.agent or not all(isinstance(part, str | os.PathLike) for part in role.agent):
            raise InputError(f"role {role.id!r}: a command is a list of one or more strings")
        program, *self._arguments = map(os.fspath, role.agent)
        found = shutil.which(folder / Path(program).expanduser() if "/" in program else program)
        if found is None:
            raise InputError(f"role {role.id!r}: no executable command {program!r} was found")
        self._program, self._folder = str(Path(found).absolute()), folder

    def __call__(self, turn: Turn, leash: Leash) -> Return:
        ran = process.run(
            [self._program, *self._located(turn.workdir)],
            turn.workdir,
            leash,
            stdin=json.dumps(envelope(turn)) + "\n",
            keep=MAX_OUTPUT_BYTES,
        )
        stated = _stated_return(ran.stdout)
        try:
            # Before anything else: a turn that went wrong has still cost what it reports.
            if stated and (usage := stated.pop("usage", None)) is not None:
                turn.account.charge(Usage.model_validate(usage))
        except ValidationError as error:
            return Failed(f"the command's usage is not valid: {explain(error)}")
        if ran.exit_code is None:
            raise OutOfTime
        return _implied_return(ran, turn.role) if stated is None else _validated(stated)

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
    nearest = turn.frontier.nearest(turn.handoff.task_id)
    return {
        "run_id": turn.run_id,
        "turn_id": turn.id,
        "goal_id": turn.goal_id,
        "role": turn.role.id,
        "lane": turn.role.lane,
        "instructions": turn.role.instructions,
        "transfers_to": turn.role.transfers_to,
        "handoff": turn.handoff.model_dump(mode="json"),
        "frontier": {"counts": turn.frontier.counts(), "tasks": plain(nearest)},
        "shared": plain(turn.shared),
    }


def _stated_return(stdout: str) -> Json | None:
    try:
        last: Any = json.loads(stdout.rstrip().rpartition("\n")[2])
    except (ValueError, RecursionError):
        return None
    return last if isinstance(last, dict) and last.get("kind") in _KINDS else None


def _validated(stated: Json) -> Return:
    try:
        return _RETURN.validate_python(stated)
    except ValidationError as error:
        return Failed(f"the command's return is not valid: {explain(error)}")


def _implied_return(ran: process.Ran, role: Role) -> Return:
    if ran.is_cut:
        return Failed(f"the command printed more than {MAX_OUTPUT_BYTES:,} bytes")
    output = ran.stdout.removesuffix("\n")
    if role.lane == "reviewer":
        findings = output.strip() or (
            ran.stderr.strip()[-_ERROR_CHARACTERS:] if ran.exit_code else ""
        )
        return Verdict(ran.exit_code == 0, [findings] if findings else [])
    if ran.exit_code == 0:
        return Done(output)
    said = f"{output}\n{ran.stderr}".strip()[-_ERROR_CHARACTERS:]
    return Failed(f"the command exited {ran.exit_code}: {said}".removesuffix(": "))
