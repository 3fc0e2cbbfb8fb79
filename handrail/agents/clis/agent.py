"""One turn of a coding CLI.

Its calls cannot be reserved one by one. So a slice of the budget is reserved for the turn, the CLI
gets that as its own cap, and its events are watched in case it passes the slice all the same.
"""

import shutil
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from handrail import process
from handrail.agents import prompts
from handrail.agents.clis import codex
from handrail.agents.clis.claude import Claude
from handrail.agents.clis.dialect import Dialect, Launch, Report
from handrail.agents.clis.form import form_for, read_form
from handrail.agents.turn import Turn
from handrail.budget import Reservation, Want
from handrail.errors import InputError
from handrail.metering import NO_PRICE, Meter
from handrail.state import CodingCli, Failed, Json, Limits, Return, Role, Usage
from handrail.threads import Leash, spawn

_DIALECTS: dict[str, type[Dialect]] = {"claude": Claude, "codex": codex.Codex}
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

    def __call__(self, turn: Turn, leash: Leash) -> Return:
        form, meter, least = form_for(turn), Meter(turn.account, turn.role), Usage()
        schema = form.model_json_schema() if form else None
        for failures in count(1):
            report, reserved = self._launch(turn, leash, schema, least)
            if report.is_over_cap:
                # Its edits stay in the clone. Only much more room is worth another launch; if there
                # is none, reserving ends the turn, and no attempt is used.
                least = reserved + reserved
            elif report.trouble and report.trouble.remedy != "none":
                pause = meter.back_off(report.trouble, failures)
                leash.wait_for(spawn(partial(turn.account.pause, pause)))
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
        self, turn: Turn, leash: Leash, schema: Json | None, least: Usage
    ) -> tuple[Report, Usage]:
        tokens, usd = turn.account.free()
        reservation = leash.wait_for(spawn(Reservation(turn.account, _slice(turn, least)).take))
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
                    leash,
                    stdin=prompt,
                    keep=_KEPT_BYTES,
                    env=dialect.environment(),
                    watch=process.Watch(
                        launch.scratch / "events", lambda: _is_past(dialect, launch)
                    ),
                )
            finally:
                report = dialect.read()
                if report.trouble and not report.trouble.may_be_billed:
                    report.usage = report.usage or Usage()
                reservation.close(report.usage, report.trouble.cause if report.trouble else "")
        ran.require_exit(leash)
        # A cap that stops it far short of ours is one of the user's own, and must stand.
        is_ours = report.is_over_cap and _has_used(report, launch, share=0.5)
        report.is_over_cap = ran.was_interrupted or is_ours
        if report.usage is None or (ran.exit_code and not report.error):
            report.error = f"it exited {ran.exit_code} with no result: {ran.stderr or ran.stdout}"
        if ran.has_flooded:
            report.error = f"it printed more than {process.MAX_PRINTED_BYTES:,} bytes"
        return report, reserved


def _is_past(dialect: Dialect, launch: Launch) -> bool:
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
