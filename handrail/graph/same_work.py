"""When a gate from `add_gate` counts work as the same as work that it has refused before.

Work is a mapping, such as the state. It is the same if each value is. A list that has grown, such
as `messages`, is judged by the items that were added. When in doubt, work counts as new: the only
cost of that is another attempt, and `max_attempts` limits those.
"""

import json
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from itertools import dropwhile
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage
from typing_extensions import TypedDict

from handrail.models.values import NotJson, to_json_value

_DIFFERS_IN_EACH_REPLY = {"id", "index", "extras"}


class Fingerprint(TypedDict):
    """What is remembered of refused work. It is small, and plain JSON."""

    digests: dict[str, str | None]
    """None for a value with no JSON form, which cannot be compared."""
    lengths: dict[str, int]
    """The length of each value that is a list."""


def fingerprint(work: Mapping[str, Any]) -> Fingerprint:
    """Give the fingerprint of the work, which is equal in every process."""
    return Fingerprint(
        digests={key: _digest(value) for key, value in work.items()},
        lengths={key: len(value) for key, value in work.items() if isinstance(value, list)},
    )


def is_repeat(work: Mapping[str, Any], refused: Sequence[Fingerprint]) -> bool:
    """Whether the work is the same as any of the refused work, which is given oldest first."""
    return any(
        work.keys() == earlier["digests"].keys()
        and all(_is_same(key, value, earlier, refused[-1]) for key, value in work.items())
        for earlier in refused
    )


def _is_same(key: str, value: Any, earlier: Fingerprint, latest: Fingerprint) -> bool:
    if _matches(value, earlier["digests"][key]):
        return True
    if not (_has_grown(key, value, earlier) and _has_grown(key, value, latest)):
        return False
    added = value[latest["lengths"][key] :]
    # A node may put the feedback into the conversation before it asks the model again.
    added = [*dropwhile(_is_prompt, added)] or added
    return _matches(added, _digest(value[: earlier["lengths"][key]][-len(added) :]))


def _is_prompt(item: object) -> bool:
    return isinstance(item, HumanMessage | SystemMessage)


def _has_grown(key: str, value: Any, since: Fingerprint) -> bool:
    """Whether the value is the list that it was then, with more items at its end."""
    length = since["lengths"].get(key)
    if length is None or not isinstance(value, list) or len(value) <= length:
        return False
    return _matches(value[:length], since["digests"][key])


def _matches(value: Any, digest: str | None) -> bool:
    return digest is not None and _digest(value) == digest


def _digest(value: Any) -> str | None:
    content = [*map(_content, value)] if isinstance(value, list) else _content(value)
    try:
        text = json.dumps(to_json_value(content), sort_keys=True)
    except NotJson:
        return None
    return blake2b(text.encode(), digest_size=12).hexdigest()


def _content(value: Any) -> Any:
    """Of a message, keep only what it says and which tools it calls."""
    if not isinstance(value, BaseMessage):
        return value
    blocks = [
        {key: part for key, part in block.items() if key not in _DIFFERS_IN_EACH_REPLY}
        for block in value.content_blocks
        if block["type"] != "reasoning"
    ]
    return [value.type, blocks]
