"""HTML for notebooks and the report. All text is escaped, so an agent cannot add markup."""

import json
import re
from functools import cache
from typing import Any, assert_never

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from handrail.errors import plural
from handrail.models import Ask, Done, Failed, Return, Split, Starved, Transfer, Usage, Verdict
from handrail.models.limits import MAX_COUNT
from handrail.models.values import to_json_value
from handrail.state import Roster, StateView
from handrail.views.conversation import conversation, shortened
from handrail.views.diagram import Diagram, routes_in, routes_of
from handrail.views.graph_diagram import GraphDiagram
from handrail.views.graph_run import GraphRun, counted
from handrail.views.graph_values import fields_of
from handrail.views.spend import amount, unmeasured_note, usage_text
from handrail.views.summary import Outcome, by_urgency, cause, counts, detail, gauges, money
from handrail.views.text import duration, excerpt, one_line
from handrail.views.timeline import Timeline

# Control characters, lone surrogates, and the marks that make a browser reorder text.
_INVISIBLE = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]"
)
_NODES = {"worker": "worker", "reviewer": "reviewer", "orchestrator": "coordinator"}


def render(template: str, /, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def _reachable_nodes(team: StateView | Roster, has_workspace: bool) -> set[str]:
    roles = team.roles
    lanes = {"worker", *(_NODES[role.lane] for role in roles.values())}
    if any(getattr(role, "messages_to", None) for role in roles.values()):
        lanes.add("recipient")
    return lanes | ({"lander", "auditor"} if has_workspace else set())


def _excerpt(value: Any, limit: int) -> str:
    is_text = isinstance(value, str)
    text = value if is_text else json.dumps(to_json_value(value), ensure_ascii=False, indent=2)
    return excerpt(text, limit)


def _verb(returned: Return | Starved) -> str:
    match returned:
        case Done():
            return "hands in"
        case Transfer():
            return "transfers"
        case Failed():
            return "fails"
        case Split():
            return "splits"
        case Ask():
            return "asks"
        case Verdict():
            return "approves" if returned.approved else "rejects"
        case Starved():
            return "runs out of budget"
        case _:
            assert_never(returned)


def _escape_invisible(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return _INVISIBLE.sub(lambda found: repr(found[0])[1:-1], value)
    return "" if value is None else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("handrail.views"),
        autoescape=True,
        finalize=_escape_invisible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (by_urgency, cause, counted, detail, duration, gauges, money, one_line, plural)
    environment.filters |= {each.__name__: each for each in filters}
    environment.filters |= {"excerpt": _excerpt, "verb": _verb}
    environment.filters["counts"] = lambda tasks: counts(task.status for task in tasks.values())
    helpers = (
        Diagram,
        GraphDiagram,
        GraphRun,
        Outcome,
        Timeline,
        Usage,
        conversation,
        fields_of,
        shortened,
        routes_in,
        routes_of,
        amount,
        unmeasured_note,
        usage_text,
    )
    environment.globals |= {each.__name__: each for each in helpers}
    environment.globals |= {"lanes": _reachable_nodes, "MAX_COUNT": MAX_COUNT}
    return environment
