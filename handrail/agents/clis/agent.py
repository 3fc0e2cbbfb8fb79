"""Run one turn of a coding CLI. The gateway meters its model calls, and those of its sub-agents."""

import json
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic import BaseModel, Field, create_model

from handrail import process
from handrail.agents import prompts
from handrail.agents.clis import codex
from handrail.agents.clis.adapter import CliAdapter, Connection, EventFile, Launch, Report
from handrail.agents.clis.claude import Claude
from handrail.agents.clis.routes import Escape
from handrail.agents.replies import BadReply, describe_error, parse_verdict
from handrail.agents.team_tools import DelegateArgs, TransferArgs, build_transfer, signal_field
from handrail.agents.turn import Turn
from handrail.errors import InputError
from handrail.models import (
    Ask,
    CodingCli,
    Done,
    Failed,
    Json,
    Limits,
    Return,
    Role,
    Split,
    Stage,
    Task,
)
from handrail.models.values import as_text
from handrail.process.launcher import find_program
from handrail.threads import CancelScope

_ADAPTERS: dict[str, type[CliAdapter]] = {"claude": Claude, "codex": codex.Codex}
_KEPT_BYTES = 4_000


def adapter_for(role: Role, cli: CodingCli, folder: Path) -> CliAdapter:
    name = cli.program or cli.name
    if not (found := find_program(name, folder)):
        raise InputError(f"role {role.id!r}: the coding CLI {name!r} was not found")
    return _ADAPTERS[cli.name](role, cli, found, folder)


class CliAgent:
    def __init__(self, role: Role, cli: CodingCli, limits: Limits, folder: Path) -> None:
        self._cli, self._adapter = cli, adapter_for(role, cli, folder)
        self._route = self._adapter.route()
        if isinstance(self._route, Escape):
            self._route.refuse_under_cap(role, limits)

    def __call__(self, turn: Turn, cancel_scope: CancelScope) -> Return:
        model = _reply_model(turn)
        schema = model.model_json_schema() if model else None
        session = (turn.meter.recall() or {}).get(self._cli.name)
        report = self._run(turn, cancel_scope, schema, session)
        if session and report.error and not (report.has_model_replied or turn.meter.trouble):
            # The session may be on another machine, deleted, or too long for the model.
            report = self._run(turn, cancel_scope, schema, None)
        if report.lacks_credentials:
            turn.meter.stop_run(f"{self._cli.name} has no valid login or key: {report.error}")
        if report.error:
            return Failed(f"{self._cli.name}: {report.error}")
        return _parse_reply(turn, model, report.reply)

    def _run(
        self, turn: Turn, cancel_scope: CancelScope, schema: Json | None, session: str | None
    ) -> Report:
        """Run the CLI once, in a new session or else in `session`."""
        launcher = self._with_sandbox(turn.launcher)
        fresh_prompt = prompts.single_prompt(turn, has_schema=bool(schema))
        with TemporaryDirectory(prefix="handrail-") as scratch:
            launch = Launch(
                workdir=turn.workdir,
                scratch=Path(scratch),
                may_edit=turn.role.lane == "worker" and bool(turn.handoff.writes),
                writable=launcher.sandbox.writable if launcher.sandbox else None,
                check=turn.handoff.check,
                schema=schema,
                connection=self._connect(turn),
                has_cap=turn.account.free() != (None, None),
                session=session,
            )
            argv, variables = self._adapter.command(launch)
            if not launch.connection:  # the turn's token is of no use to its provider
                variables |= {name: os.environ.get(name) for name in self._adapter.key_variables}
            report, events = Report(), EventFile(launch.scratch / "events")

            def read_events() -> None:
                had_replied = report.has_model_replied
                for event in events.read_new():
                    self._adapter.read(event, launch, report, launcher.show or (lambda text: None))
                # Note the session at once, because this process may be killed.
                if report.has_model_replied and not had_replied and turn.role.lane != "reviewer":
                    turn.meter.remember({self._cli.name: report.session})

            try:
                ran = launcher.run(
                    argv,
                    turn.workdir,
                    cancel_scope,
                    stdin=prompts.follow_up(turn) if session else fresh_prompt,
                    keep=_KEPT_BYTES,
                    env=variables,
                    watch=process.Watch(events.path, read_events),
                )
            finally:
                read_events()
        turn.meter.keep_printed(ran.stderr)  # its output is events, which its calls show better
        ran.require_exit(cancel_scope)
        if ran.has_flooded:
            report.error = f"it printed more than {process.MAX_PRINTED_BYTES:,} bytes"
        elif not report.error and (ran.exit_code or not report.has_ended):
            report.error = f"it exited {ran.exit_code} with no result: {ran.stderr or ran.stdout}"
        return report

    def _connect(self, turn: Turn) -> Connection | None:
        if isinstance(route := self._route, Escape):
            route.refuse_under_cap(turn.role, turn.view.limits)
            turn.meter.unmeasured(route.cause)
            return None
        address = turn.meter.address_of(route.upstream, route.key, route.takes_limit)
        return Connection(address, turn.meter.token, route)

    def _with_sandbox(self, launcher: process.Launcher) -> process.Launcher:
        if not (sandbox := launcher.sandbox):
            return launcher
        if self._cli.name == "codex" and codex.has_own_sandbox(self._cli):
            return replace(launcher, sandbox=replace(sandbox, is_left_to_the_command=True))
        # `Launcher` picks the CLI's state folders by file name, which `cli.program` may change.
        return replace(launcher, sandbox=sandbox.for_program(self._cli.name))


class _Review(BaseModel):
    approved: bool
    findings: list[str]


class _Update(BaseModel):
    key: str
    json_value: str


def _reply_model(turn: Turn) -> type[BaseModel] | None:
    """Build the model for the CLI's structured reply. Return None if plain text is enough."""
    role, fields = turn.role, dict[str, Any]()
    if role.lane == "reviewer":
        return _Review
    signal = signal_field(role.hints)
    if role.hints[1:] and turn.lease.stage == Stage.WORK:
        fields |= signal
    if role.transfers_to and turn.lease.stage == Stage.WORK:
        names: Any = Literal[tuple(role.transfers_to)]
        transfer = create_model("Transfer", __base__=TransferArgs, to=(names, ...), **signal)
        fields["transfer"] = (transfer | None, Field(None, description="Only to pass the task on."))
    if prompts.may_split(turn):
        description = "Only to have these done first."
        fields["tasks"] = (list[DelegateArgs], Field([], description=description))
    if prompts.may_ask(turn):
        fields["question"] = (str | None, Field(None, description="Only to ask a person first."))
    if keys := turn.roster.shared.described():
        fields["shared"] = (list[_Update], Field([], description=f"Updates to the keys: {keys}"))
    output: Any = role.output if turn.lease.stage == Stage.WORK and role.output else str
    if not fields and output is str:
        return None
    return create_model("Reply", output=(output | None, ...), **fields)


def _parse_reply(turn: Turn, model: type[BaseModel] | None, reply: Any) -> Return:
    text = as_text(reply)
    if reply is None or not text.strip():
        raise BadReply(f"the CLI gave no {'structured reply' if model else 'reply'}")
    if model is None:
        return Done(reply)
    if model is _Review:
        return parse_verdict(reply)
    try:
        fields = dict(model.model_validate_json(text))
        shared = {each.key: json.loads(each.json_value) for each in fields.get("shared", ())}
        if fields.get("question"):
            return Ask(fields["question"])
        if fields.get("tasks"):
            return Split([Task(**dict(task)) for task in fields["tasks"]], shared=shared)
    except ValueError as error:
        raise BadReply(f"the reply is not valid: {describe_error(error)}", reply) from None
    if transfer := fields.get("transfer"):
        return build_transfer(transfer, shared=shared)
    if fields["output"] in (None, ""):
        raise BadReply("the reply has no output", reply)
    output = json.loads(text)["output"]  # raw, so that it is not validated twice
    return Done(output, shared=shared, signals=fields.get("signal", []))
