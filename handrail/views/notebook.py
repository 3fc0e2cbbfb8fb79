"""What a notebook shows of a team, a run, a step, a state or a result: HTML, with no script."""

from collections.abc import Mapping
from typing import Any

from handrail.state import Snapshot, StateView
from handrail.store.reading import NOBODY
from handrail.views.html import render


def cell(what: str, /, state: Mapping[str, Any] | None = None, **given: Any) -> str:
    view = StateView(state) if state else None
    return render("cell.html", what=what, view=view, state=view and Snapshot(view, NOBODY), **given)
