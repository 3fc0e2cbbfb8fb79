"""Run one turn of a coding CLI.

A CLI's model calls cannot be reserved one by one. So the turn reserves a slice of the budget and
gives that to the CLI as its own cap. The CLI's events are watched in case it spends more anyway.
"""

import json
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic import BaseModel, Field, create_model

from handrail import process
from handrail.agents import prompts
from handrail.agents.clis import codex
from handrail.agents.clis.adapter import CliAdapter, Launch, Report
from handrail.agents.clis.claude import Claude
from handrail.agents.replies import BadReply, describe_error, parse_verdict
from handrail.agents.team_tools import DelegateArgs, TransferArgs, build_transfer, signal_field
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
from handrail.models.values import as_text
from handrail.process.launcher import find_program
from handrail.threads import CancelScope, spawn

_ADAPTERS: dict[str, type[CliAdapter]] = {"claude": Claude, "codex": codex.Codex}
_UNITS = 1_000  # a slice is reserved as this many equal parts
_KEPT_BYTES = 4_000


class CliAgent:
    def __init__(self, role: Role, cli: CodingCli, limits: Limits, folder: Path) -> None:
        name = cli.program or cli.name
        if not (found := find_program(name, folder)):
            raise InputError(f"role {role.id!r}: the coding CLI {name!r} was not found")
        if cli.name == "codex" and limits.caps_dollars_of(role.id) and not codex.tariff(role, cli):
            advice = ", or name a model with a listed price"
            raise InputError(NO_PRICE.format(role=role.id) + advice)
        self._cli, self._program = cli, found

    def __call__(self, turn: Turn, cancel_scope: CancelScope) -> Return:
        model, meter, least = _reply_model(turn), Meter(turn.account, turn.role), Usage()
        schema = model.model_json_schema() if model else None
        for failures in count(1):
            report, reserved = self._launch(turn, cancel_scope, schema, least)
            if report.is_over_cap:
                # The edits stay in the clone. Another launch is worthwhile only with twice the
                # budget. If that is not free, reserving ends the turn, and no attempt is used.
                least = reserved + reserved
            elif report.provider_error and report.provider_error.remedy != "none":
                pause = meter.back_off(report.provider_error, failures)
                cancel_scope.wait_for(spawn(partial(turn.account.pause, pause)))
            else:
                break
        if report.is_out_of_calls:
            turn.hit_limit.set()
        if report.error:
            return Failed(f"{self._cli.name}: {report.error}")
        return _parse_reply(turn, model, report.reply)

    def _with_sandbox(self, launcher: process.Launcher) -> process.Launcher:
        if not (sandbox := launcher.sandbox):
            return launcher
        if self._cli.name == "codex" and codex.has_own_sandbox(self._cli):
            return replace(launcher, sandbox=replace(sandbox, is_left_to_the_command=True))
        # `Launcher` picks the CLI's state folders by file name, which `cli.program` may change.
        return replace(launcher, sandbox=sandbox.for_program(self._cli.name))

    def _launch(
        self, turn: Turn, cancel_scope: CancelScope, schema: Json | None, least: Usage
    ) -> tuple[Report, Usage]:
        """Run the CLI once, on a budget of at least `least`. Return its report and that budget."""
        tokens, usd = turn.account.free()
        want = _budget_slice(turn, least)
        reservation = cancel_scope.wait_for(spawn(Reservation(turn.account, want).take))
        reserved = reservation.granted.usage
        launcher = self._with_sandbox(turn.launcher)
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
            adapter = _ADAPTERS[self._cli.name](launch)
            try:
                ran = launcher.run(
                    [self._program, *adapter.arguments(), *self._cli.args],
                    turn.workdir,
                    cancel_scope,
                    stdin=prompts.single_prompt(turn, has_schema=bool(schema)),
                    keep=_KEPT_BYTES,
                    env=adapter.environment(),
                    watch=process.Watch(launch.scratch / "events", adapter.is_over_budget),
                )
            finally:
                report = adapter.read()
                if (error := report.provider_error) and not error.may_be_billed:
                    report.usage = report.usage or Usage()
                reservation.close(report.usage, error.cause if error else "")
        ran.require_exit(cancel_scope)
        # A cap that stops the CLI far below ours is the user's own, so do not launch again.
        is_our_cap = report.is_over_cap and adapter.has_used(share=0.5)
        report.is_over_cap = ran.was_interrupted or is_our_cap
        if report.usage is None or (ran.exit_code and not report.error):
            report.error = f"it exited {ran.exit_code} with no result: {ran.stderr or ran.stdout}"
        if ran.has_flooded:
            report.error = f"it printed more than {process.MAX_PRINTED_BYTES:,} bytes"
        return report, reserved


def _budget_slice(turn: Turn, least: Usage) -> Want:
    """Ask for one lane's share of what is free, or twice the role's largest charge if more."""
    largest, slots = turn.account.budget.largest_charge[turn.role.id], turn.view.limits.max_children

    def share(free: float | None, largest_charge: float, needed: float, smallest: float) -> float:
        if free is None:
            return 0
        return max(min(max(free / slots, 2 * largest_charge), free), needed, smallest)

    free_tokens, free_usd = turn.account.free()
    tokens = share(free_tokens, largest.tokens, least.tokens, smallest=_UNITS)
    usd = share(free_usd, largest.usd, least.usd, smallest=0.001)
    # Other turns spend while this one waits, so a first launch accepts half of the slice.
    units = _UNITS // 2 if least == Usage() else _UNITS
    return Want(Usage(), units, _UNITS, usd / _UNITS, tokens / _UNITS)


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
