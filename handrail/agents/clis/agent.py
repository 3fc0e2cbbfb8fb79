"""One turn of a coding CLI.

Its calls cannot be reserved one by one. So a slice of the budget is reserved for the turn, the CLI
gets that as its own cap, and its events are watched in case it passes the slice all the same.
"""

import json
import shutil
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, create_model

from handrail import process
from handrail.agents import prompts
from handrail.agents.clis import codex
from handrail.agents.clis.adapter import CliAdapter, Launch, Report
from handrail.agents.clis.claude import Claude
from handrail.agents.prompts import may_ask, may_split
from handrail.agents.replies import BadReply, verdict
from handrail.agents.team_tools import Delegation, Passing, signalling, transfer_from
from handrail.agents.turn import Turn
from handrail.budget import Reservation, Want
from handrail.calls import NO_PRICE, Meter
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
    Usage,
)
from handrail.models.base import explain
from handrail.models.values import as_text
from handrail.threads import CancelScope, spawn

_DIALECTS: dict[str, type[CliAdapter]] = {"claude": Claude, "codex": codex.Codex}
_UNITS = 1_000
_KEPT_BYTES = 4_000


class CliAgent:
    def __init__(self, role: Role, cli: CodingCli, limits: Limits, folder: Path) -> None:
        name = cli.program or cli.name
        if (found := shutil.which(folder / name if "/" in name else name)) is None:
            raise InputError(f"role {role.id!r}: the coding CLI {name!r} was not found")
        if cli.name == "codex" and limits.caps_dollars_of(role.id) and not codex.tariff(role, cli):
            raise InputError(
                NO_PRICE.format(role=role.id) + ", or name a model with a listed price"
            )
        self._cli, self._program = cli, str(Path(found).absolute())

    def __call__(self, turn: Turn, cancel_scope: CancelScope) -> Return:
        form, meter, least = form_for(turn), Meter(turn.account, turn.role), Usage()
        schema = form.model_json_schema() if form else None
        for failures in count(1):
            report, reserved = self._launch(turn, cancel_scope, schema, least)
            if report.is_over_cap:
                # Its edits stay in the clone. Only much more room is worth another launch; if there
                # is none, reserving ends the turn, and no attempt is used.
                least = reserved + reserved
            elif report.provider_error and report.provider_error.remedy != "none":
                pause = meter.back_off(report.provider_error, failures)
                cancel_scope.wait_for(spawn(partial(turn.account.pause, pause)))
            else:
                break
        if report.is_out_of_calls:
            turn.ran_out.set()
        if report.error:
            return Failed(f"{self._cli.name}: {report.error}")
        return read_form(turn, form, report.reply)

    def _launcher(self, launcher: process.Launcher) -> process.Launcher:
        if not (sandbox := launcher.sandbox):
            return launcher
        if self._cli.name == "codex" and codex.has_own_sandbox(self._cli):
            return replace(launcher, sandbox=replace(sandbox, is_left_to_the_command=True))
        return replace(launcher, sandbox=sandbox.for_program(self._cli.name))

    def _launch(
        self, turn: Turn, cancel_scope: CancelScope, schema: Json | None, least: Usage
    ) -> tuple[Report, Usage]:
        tokens, usd = turn.account.free()
        reservation = cancel_scope.wait_for(
            spawn(Reservation(turn.account, _slice(turn, least)).take)
        )
        reserved = reservation.granted.usage
        prompt = f"{prompts.system_prompt(turn, has_form=bool(schema))}\n\n{prompts.request(turn)}"
        launcher = self._launcher(turn.launcher)
        with TemporaryDirectory(prefix="handrail-") as scratch:
            launch = Launch(
                role=turn.role,
                cli=self._cli,
                workdir=turn.workdir,
                scratch=Path(scratch),
                may_edit=turn.role.lane == "worker" and bool(turn.handoff.writes),
                writable=launcher.sandbox.writable if launcher.sandbox else None,
                check=turn.handoff.check,
                schema=schema,
                tokens=None if tokens is None else reserved.tokens,
                usd=None if usd is None else reserved.usd,
                show=turn.launcher.show or (lambda text: None),
            )
            dialect = _DIALECTS[self._cli.name](launch)
            try:
                ran = launcher.run(
                    [self._program, *dialect.arguments(), *self._cli.args],
                    turn.workdir,
                    cancel_scope,
                    stdin=prompt,
                    keep=_KEPT_BYTES,
                    env=dialect.environment(),
                    watch=process.Watch(
                        launch.scratch / "events", lambda: _is_past(dialect, launch)
                    ),
                )
            finally:
                report = dialect.read()
                if report.provider_error and not report.provider_error.may_be_billed:
                    report.usage = report.usage or Usage()
                reservation.close(
                    report.usage, report.provider_error.cause if report.provider_error else ""
                )
        ran.require_exit(cancel_scope)
        # A cap that stops it far short of ours is one of the user's own, and must stand.
        is_ours = report.is_over_cap and _has_used(report, launch, share=0.5)
        report.is_over_cap = ran.was_interrupted or is_ours
        if report.usage is None or (ran.exit_code and not report.error):
            report.error = f"it exited {ran.exit_code} with no result: {ran.stderr or ran.stdout}"
        if ran.has_flooded:
            report.error = f"it printed more than {process.MAX_PRINTED_BYTES:,} bytes"
        return report, reserved


def _is_past(dialect: CliAdapter, launch: Launch) -> bool:
    report = dialect.read()
    return bool(report.error) and _has_used(report, launch, share=1)


def _has_used(report: Report, launch: Launch, share: float) -> bool:
    used = report.usage or Usage()
    limits = [(used.tokens, launch.tokens), (used.usd, launch.usd)]
    return any(cap is not None and spent > share * cap for spent, cap in limits)


def _slice(turn: Turn, least: Usage) -> Want:
    """A lane's share of what is left, or twice the role's dearest charge if that is more."""
    dearest, lanes = turn.account.budget.dearest[turn.role.id], turn.view.limits.max_children

    def share(free: float | None, usual: float, needed: float, smallest: float) -> float:
        if free is None:
            return 0
        return max(min(max(free / lanes, 2 * usual), free), needed, smallest)

    free_tokens, free_usd = turn.account.free()
    tokens = share(free_tokens, dearest.tokens, least.tokens, smallest=_UNITS)
    usd = share(free_usd, dearest.usd, least.usd, smallest=0.001)
    # Other lanes spend while this one waits, so a first launch makes do with half.
    units = _UNITS // 2 if least == Usage() else _UNITS
    return Want(Usage(), units, _UNITS, usd / _UNITS, tokens / _UNITS)


class _Review(BaseModel):
    approved: bool
    findings: list[str]


class _Update(BaseModel):
    key: str
    json_value: str


def form_for(turn: Turn) -> type[BaseModel] | None:
    """None where plain text says all that the role can."""
    role, fields = turn.role, dict[str, Any]()
    if role.lane == "reviewer":
        return _Review
    signal = signalling(role.hints)
    if role.hints[1:] and turn.lease.stage == Stage.WORK:
        fields |= signal
    if role.transfers_to and turn.lease.stage == Stage.WORK:
        names: Any = Literal[tuple(role.transfers_to)]
        passing = create_model("Transfer", __base__=Passing, to=(names, ...), **signal)
        fields["transfer"] = (passing | None, Field(None, description="Only to pass the task on."))
    if may_split(turn):
        fields["tasks"] = (
            list[Delegation],
            Field([], description="Only to have these done first."),
        )
    if may_ask(turn):
        fields["question"] = (str | None, Field(None, description="Only to ask a person first."))
    if keys := turn.roster.shared.described():
        fields["shared"] = (list[_Update], Field([], description=f"Updates to the keys: {keys}"))
    output: Any = role.output if turn.lease.stage == Stage.WORK and role.output else str
    if not fields and output is str:
        return None
    return create_model("Reply", output=(output | None, ...), **fields)


def read_form(turn: Turn, form: type[BaseModel] | None, reply: Any) -> Return:
    text = as_text(reply)
    if reply is None or not text.strip():
        raise BadReply("it gave no reply" if form is None else "it gave no structured reply")
    if form is None:
        return Done(reply)
    if form is _Review:
        return verdict(reply)
    try:
        filled = dict(form.model_validate_json(text))
        shared = {each.key: json.loads(each.json_value) for each in filled.get("shared", ())}
        if filled.get("question"):
            return Ask(filled["question"])
        if filled.get("tasks"):
            return Split([Task(**dict(task)) for task in filled["tasks"]], shared=shared)
    except ValueError as error:
        fault = explain(error) if isinstance(error, ValidationError) else error
        raise BadReply(f"its reply does not fit the schema: {fault}", reply) from None
    if transfer := filled.get("transfer"):
        return transfer_from(transfer, shared=shared)
    if filled["output"] in (None, ""):
        raise BadReply("its reply has no output", reply)
    output = json.loads(text)["output"]  # as it was given, to be validated once
    return Done(output, shared=shared, signals=filled.get("signal", []))
