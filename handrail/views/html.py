"""HTML for notebooks and the report. All text is escaped, so what agents wrote stays text."""

import json
import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from handrail.errors import plural
from handrail.models.values import to_json_value
from handrail.state import Roster, StateView
from handrail.views.diagram import Diagram, routes_in, routes_of
from handrail.views.summary import Outcome, by_urgency, counts, detail, gauges, money
from handrail.views.text import duration, one_line
from handrail.views.timeline import Timeline

# Controls, and the marks that would have a browser show text in another order than it has.
_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_NODES = {"worker": "worker", "reviewer": "reviewer", "orchestrator": "coordinator"}


def render(template: str, /, **given: Any) -> str:
    return _environment().get_template(template).render(given)


def source(name: str) -> str:
    environment = _environment()
    assert environment.loader is not None
    return environment.loader.get_source(environment, name)[0]


def _lanes(team: StateView | Roster, has_workspace: bool) -> set[str]:
    roles = team.roles
    lanes = {"worker", *(_NODES[role.lane] for role in roles.values())}
    if any(getattr(role, "messages_to", None) for role in roles.values()):
        lanes.add("recipient")
    return lanes | ({"lander", "auditor"} if has_workspace else set())


def _shown(value: Any, most: int) -> str:
    """Its start and its end, where a test runner sums up."""
    is_text = isinstance(value, str)
    text: str = value if is_text else json.dumps(to_json_value(value), ensure_ascii=False, indent=2)
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[{len(text) - most:,} characters left out]\n{text[-most // 2 :]}"


def _spelt_out(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return _UNSEEN.sub(lambda found: repr(found[0])[1:-1], value)
    return "" if value is None else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("handrail.views"),
        autoescape=True,
        finalize=_spelt_out,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (by_urgency, detail, duration, gauges, money, one_line, plural)
    environment.filters |= {each.__name__: each for each in filters} | {"shown": _shown}
    environment.filters["counts"] = lambda tasks: counts(task.status for task in tasks.values())
    makers = (Diagram, Outcome, Timeline, routes_in, routes_of)
    environment.globals |= {each.__name__: each for each in makers} | {"lanes": _lanes}
    return environment
