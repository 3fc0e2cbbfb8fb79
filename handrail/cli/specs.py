"""The commands about spec files: init, schema and plan."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.text import Text

from handrail.cli.terminal import json_output, plain_console
from handrail.errors import InputError, printable
from handrail.models import Contract
from handrail.spec import Plan, load_spec
from handrail.spec.plan import Bounds, PlannedRole, PlannedTask
from handrail.store.files import write_new
from handrail.views.summary import money
from handrail.views.text import duration, one_line

_SHIPPED = Path(__file__).parents[1] / "spec"


def init(path: Path) -> int:
    path = path / "handrail.toml" if path.is_dir() else path
    if path.suffix.lower() != ".toml":
        raise InputError(f"the starter is TOML, so its name must end in .toml, and {path} does not")
    try:
        write_new(path, (_SHIPPED / "starter.toml").read_bytes())
    except FileExistsError:
        raise InputError(f"{path} exists already, and is left as it is") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    print(f"Wrote {path}. To see what it would do: handrail plan {shlex.quote(str(path))}")
    return 0


def schema() -> int:
    print((_SHIPPED / "schema.json").read_text(encoding="utf-8"), end="")
    return 0


_MOST_LINES = 60
_MOST_NAMES = 8


def plan(path: Path, agent: str | None, objective: str | None, *, as_json: bool) -> int:
    with json_output(as_json) as document:
        made = load_spec(path, agent, objective).plan()
        if document:
            print(made.model_dump_json(ensure_ascii=True), file=document)
        else:
            plain_console().print(Text("\n").join(_lines(made)))
    return 0


def _lines(plan: Plan) -> Iterator[Text]:
    yield Text.assemble(
        (f"Goal {plan.goal_id}", "bold"), f": {one_line(plan.objective)}".rstrip(": ")
    )
    yield from _part("Lanes", _aligned([_role(role, plan.contract) for role in plan.roles]))
    yield from _part("Contract", [str(plan.contract)])
    in_waves = sorted(plan.tasks, key=lambda task: task.wave)
    rows = _aligned([_task(task) for task in in_waves[: _MOST_LINES + 1]])
    yield from _part(f"Tasks ({len(plan.tasks):,})", rows or ["the coordinator will plan them"])
    in_turn = [f"{_some(o.tasks)}: {' and '.join(o.writes)}" for o in plan.overlaps]
    yield from _part("Will run in turn, as their writes overlap", in_turn)
    yield from _part("Worst case", _aligned(list(_bounds(plan.bounds))))
    yield from _part("Notes", plan.notes)


def _part(title: str, lines: Sequence[str]) -> Iterator[Text]:
    if lines:
        yield Text(f"\n{title}", "bold")
    for line in lines[:_MOST_LINES]:
        yield Text(f"  {printable(line)}".rstrip())
    if lines[_MOST_LINES:]:
        yield Text("  and more; --json lists them all", "dim")


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in rows]


def _role(role: PlannedRole, contract: Contract) -> list[str]:
    places = {
        "coordinator": [contract.coordinator],
        "peer": contract.peer_lanes,
        "deferred": contract.deferred,
    }
    place = [name for name, roles in places.items() if role.agent_id in roles]
    about = {
        "role": role.role_id != role.agent_id and role.role_id,
        "lane": role.lane_id != role.role_id and role.lane_id,
        "agent": one_line(role.agent or "none"),
        "scope": one_line(role.scope),
        "hints": ", ".join(role.hints),
        "skill": role.skill,
        "effort": role.reasoning_effort,
        "share of turns": role.max_steps and f"{role.max_steps:,}",
        "share of dollars": role.max_usd and money(role.max_usd),
    }
    return [role.agent_id, ", ".join([role.lane, *place]), _those_given(about)]


def _task(task: PlannedTask) -> list[str]:
    about = {
        "by": task.role,
        "after": _some(task.after),
        "writes": _some(task.writes),
        "check": one_line(task.check or ""),
    }
    return [f"wave {task.wave}", task.id, _those_given(about)]


def _bounds(bounds: Bounds) -> Iterator[list[str]]:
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


def _those_given(about: Mapping[str, object]) -> str:
    return "; ".join(f"{name}: {text}" for name, text in about.items() if text)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if names[_MOST_NAMES:] else ""
    return ", ".join(names[:_MOST_NAMES]) + more
