"""The commands about spec files: init, schema and plan.

Only `plan` imports `handrail.spec`, which imports LangGraph and so is slow to load.
"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text

from handrail.cli.terminal import json_output, plain_console
from handrail.errors import InputError, plural, printable
from handrail.models import Contract
from handrail.store.files import write_new
from handrail.views.summary import money
from handrail.views.text import duration, one_line

if TYPE_CHECKING:
    from handrail.spec.plan import Bounds, Plan, PlannedRole, PlannedTask

_SPEC_PACKAGE = Path(__file__).parents[1] / "spec"
_MAX_LINES = 60
_MAX_NAMES = 8


def init(path: Path) -> None:
    path = path / "handrail.toml" if path.is_dir() else path
    if path.suffix.lower() != ".toml":
        raise InputError(f"{path} must end in .toml, because the starter spec is TOML")
    try:
        write_new(path, (_SPEC_PACKAGE / "starter.toml").read_bytes())
    except FileExistsError:
        raise InputError(f"{path} exists already; give another name, or remove it first") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    print(f"Wrote {path}. To see what it would do: handrail plan {shlex.quote(str(path))}")


def schema() -> None:
    print((_SPEC_PACKAGE / "schema.json").read_text(encoding="utf-8"), end="")


def plan(path: Path, agent: str | None, objective: str | None, *, as_json: bool) -> None:
    from handrail.spec import load_spec

    with json_output(as_json) as document:
        spec_plan = load_spec(path, agent, objective).plan()
        if document:
            print(spec_plan.model_dump_json(ensure_ascii=True), file=document)
        else:
            plain_console().print(Text("\n").join(_plan_lines(spec_plan)))


def _plan_lines(plan: "Plan") -> Iterator[Text]:
    objective = f": {one_line(plan.objective)}".rstrip(": ")
    yield Text.assemble((f"Goal {plan.goal_id}", "bold"), objective)
    yield from _section("Lanes", _aligned([_role_row(role, plan.contract) for role in plan.roles]))
    yield from _section("Contract", [str(plan.contract)])
    in_waves = sorted(plan.tasks, key=lambda task: task.wave)
    rows = _aligned([_task_row(task) for task in in_waves[: _MAX_LINES + 1]])
    yield from _section(f"Tasks ({len(plan.tasks):,})", rows or ["the coordinator will plan them"])
    overlaps = [f"{_first_names(o.tasks)}: {' and '.join(o.writes)}" for o in plan.overlaps]
    yield from _section("Will run in turn, as their writes overlap", overlaps)
    yield from _section("Worst case", _aligned(list(_bound_rows(plan.bounds))))
    yield from _section("Notes", plan.notes)


def _section(title: str, lines: Sequence[str]) -> Iterator[Text]:
    if lines:
        yield Text(f"\n{title}", "bold")
    for line in lines[:_MAX_LINES]:
        yield Text(f"  {printable(line)}".rstrip())
    if lines[_MAX_LINES:]:
        yield Text("  and more; --json lists them all", "dim")


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in rows]


def _role_row(role: "PlannedRole", contract: Contract) -> list[str]:
    places = {
        "coordinator": [contract.coordinator],
        "peer": contract.peer_lanes,
        "deferred": contract.deferred,
    }
    place = [name for name, roles in places.items() if role.agent_id in roles]
    details = {
        "role": role.role_id != role.agent_id and role.role_id,
        "lane": role.lane_id != role.role_id and role.lane_id,
        "agent": one_line(role.agent or "none"),
        "paid by": role.paid_by,
        "scope": one_line(role.scope),
        "hints": ", ".join(role.hints),
        "skill": role.skill,
        "effort": role.reasoning_effort,
        "share of turns": role.max_steps and f"{role.max_steps:,}",
        "share of dollars": role.max_usd and money(role.max_usd),
    }
    return [role.agent_id, ", ".join([role.lane, *place]), _join_details(details)]


def _task_row(task: "PlannedTask") -> list[str]:
    details = {
        "by": task.role,
        "after": _first_names(task.after),
        "need": task.need is not None and str(task.need),
        "writes": _first_names(task.writes),
        "shares": _first_names(task.shares or []),
        "check": one_line(str(task.check or "")),
    }
    return [f"wave {task.wave}", task.id, _join_details(details)]


def _bound_rows(bounds: "Bounds") -> Iterator[list[str]]:
    worst = {
        "turns": ("turns", f"{bounds.turns:,}"),
        "usd": ("dollars", money(bounds.usd or 0)),
        "tokens": ("tokens", f"{bounds.tokens or 0:,}"),
        "seconds": ("time", duration(bounds.seconds)),
    }
    for key, (name, figure) in worst.items():
        if key not in bounds.by:
            yield [name, "no cap", f"give limits.max_{key} for one"]
        else:
            fewest = f"; {bounds.fewest_turns:,} if all goes well" if key == "turns" else ""
            yield [name, figure, f"by {bounds.by[key]}{fewest}"]
    for each in bounds.escalations:
        failure = f"{each.role} fails {plural(each.after, 'time')} at {plural(each.tasks, 'task')}"
        yield [f"attempts by {each.to}", f"{each.attempts:,}", f"if {failure}; 0 if all goes well"]


def _join_details(details: Mapping[str, object]) -> str:
    return "; ".join(f"{name}: {text}" for name, text in details.items() if text)


def _first_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES:,} more" if names[_MAX_NAMES:] else ""
    return ", ".join(names[:_MAX_NAMES]) + more
