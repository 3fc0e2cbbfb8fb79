"""The one import that points upwards: a record that a notebook shows asks the views for HTML."""

from typing import Any


def draw(what: str, /, **given: Any) -> str:
    from handrail.views.notebook import cell

    return cell(what, **given)
