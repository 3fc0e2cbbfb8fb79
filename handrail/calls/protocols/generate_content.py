"""Gemini's generateContent and streamGenerateContent, on the Gemini API and on Vertex AI."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from handrail.calls.protocols import usage
from handrail.calls.protocols.prompt import ASSUMED_SEARCHES, Prompt
from handrail.calls.protocols.protocol import Outcome, Part, Protocol, Stream, Terms
from handrail.calls.protocols.streams import (
    OrderedStream,
    append_text,
    data_event,
    dict_at,
    joined,
    list_at,
    update,
)
from handrail.calls.protocols.values import (
    as_count,
    as_dict,
    as_dicts,
    as_list,
    as_text,
    camel_case,
    only,
    without,
)
from handrail.models import Json

# The tools that the caller runs, and the most tokens of the definitions that the provider adds.
_CLIENT_TOOLS = {"functionDeclarations": 0, "computerUse": 4_000}
_SCHEMAS = ("responseSchema", "responseJsonSchema", "responseFormat")
_GROWING = ("citationMetadata", "groundingMetadata", "logprobsResult")
_PAYS_BY_PROMPT = re.compile(r"gemini-[12]\.")  # later models pay for each search
_QUERIES = ("webSearchQueries", "imageSearchQueries")
_BY_NUMBER = {1: "STOP", 2: "MAX_TOKENS"}  # Google's older clients ask for enums as numbers
_STOPS = {"MAX_TOKENS": "length", "CONTINUATION": "pause_turn"}


def model_in(path: str) -> str:
    """Return the model in a path such as `/v1beta/models/gemini-2.5-pro:generateContent`."""
    return path.rpartition(":")[0].rpartition("/")[2]


class GenerateContent(Protocol):
    name = "generate_content"
    provider = "google"
    operation = "generate_content"
    transport_fields = ("labels",)

    def matches(self, path: str, body: Json) -> bool:
        return path.endswith((":generateContent", ":streamGenerateContent")) and "contents" in body

    def comparable(self, body: Json) -> Json:
        """Join the model's chunks. A chat keeps each, and a recorded stream comes back as one."""
        turns: list[Json] = []
        for content in as_dicts(body.get("contents")):
            if not (turns and turns[-1]["content"].get("role") == content.get("role") == "model"):
                turns.append({"content": {}})
            _merge(turns[-1], {"content": content})
        contents = [joined(each["content"]) for each in turns]
        return super().comparable(body) | ({"contents": contents} if contents else {})

    def terms(self, path: str, body: Json) -> Terms:
        body, model = camel_case(body), model_in(path)
        prompt, config = Prompt(model), camel_case(body.get("generationConfig"))
        prompt.add_tools([*as_dicts(body.get("tools")), *only(config, *_SCHEMAS).values()])
        prompt.add_content([body.get("systemInstruction"), body.get("contents")])
        for tool in _tool_types(body):
            prompt.overhead += _CLIENT_TOOLS.get(tool, 0)
            prompt.is_open_ended |= tool not in _CLIENT_TOOLS
            if "Search" in tool and tool != "fileSearch":
                most = 1 if _PAYS_BY_PROMPT.search(model) else ASSUMED_SEARCHES
                prompt.worst_counts["web_searches"] = most
        prompt.is_open_ended |= bool(body.get("cachedContent"))
        terms = prompt.terms(
            config.get("maxOutputTokens"),
            thinking=camel_case(config.get("thinkingConfig")).get("thinkingBudget"),
            choices=config.get("candidateCount"),
            tier=_tier(body.get("serviceTier")),
        )
        if body.get("continuationToken"):
            # The model reads its earlier output again, and a limit would count that output too.
            return replace(terms, is_open_ended=True, accepts_limit=False)
        return terms

    def with_limit(self, body: Json, tokens: int) -> Json:
        key = "generation_config" if "generation_config" in body else "generationConfig"
        config = without(as_dict(body.get(key)), "max_output_tokens")
        return body | {key: config | {"maxOutputTokens": tokens}}

    def count_request(self, path: str, body: Json) -> tuple[str, Json] | None:
        body, count_path = camel_case(body), f"{path.rpartition(':')[0]}:countTokens"
        if body.get("continuationToken") or set(_tool_types(body)) - _CLIENT_TOOLS.keys():
            return None
        if "/publishers/" not in path and "/endpoints/" not in path:
            request = body | {"model": f"models/{model_in(path)}"}
            return count_path, {"generateContentRequest": request}
        if body.get("cachedContent"):  # Vertex AI cannot count it
            return None
        return count_path, only(body, "contents", "systemInstruction", "tools", "generationConfig")

    def counted(self, response: Json) -> int | None:
        return as_count(camel_case(response).get("totalTokens")) or None

    def outcome(self, response: Json) -> Outcome:
        response = camel_case(response)
        candidates = [camel_case(each) for each in as_dicts(response.get("candidates"))]
        parts = [camel_case(part) for first in candidates[:1] for part in _parts(first)]
        calls = [as_dict(part["functionCall"]) for part in parts if part.get("functionCall")]
        used, model = camel_case(response.get("usageMetadata")), response.get("modelVersion")
        reasons = [_block_reason(response), *map(_finish_reason, candidates)]
        stops = [_STOPS.get(why, why) for why in reasons if why not in ("", "STOP")]
        return Outcome(
            counts=usage.reported(_counts(used, candidates, as_text(model))),
            stop="length" if "length" in stops else next(iter(stops), None),
            text="".join(as_text(part.get("text")) for part in parts if not part.get("thought")),
            tool_calls=tuple((as_text(call.get("name")), call.get("args", {})) for call in calls),
            model=as_text(model) or None,
            tier=_tier(used.get("serviceTier")) or _tier(used.get("trafficType")),
            id=as_text(response.get("responseId")) or None,
        )

    def stream(self, body: Json) -> Stream:
        config = camel_case(camel_case(body).get("generationConfig"))
        return _Chunks(as_count(config.get("candidateCount")) or 1)

    def events(self, body: Json, response: Json) -> Iterator[bytes]:
        yield data_event(response)


class _Chunks(OrderedStream):
    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._head: Json = {}
        self._candidates: dict[int, Json] = {}
        self._finished: set[int] = set()

    def _read(self, event: Json) -> Part:
        event, has_content = camel_case(event), False
        update(self._head, without(event, "candidates", "usageMetadata"))
        if used := camel_case(event.get("usageMetadata")):
            update(dict_at(self._head, "usageMetadata"), used)
        for chunk in map(camel_case, as_dicts(event.get("candidates"))):
            index = as_count(chunk.get("index"))
            _merge(self._candidates.setdefault(index, {}), chunk)
            has_content |= any(any(part.values()) for part in _parts(chunk))
            if _finish_reason(chunk):
                self._finished.add(index)
        is_blocked, has_failed = bool(_block_reason(self._head)), bool(self._head.get("error"))
        self.is_complete = (is_blocked or len(self._finished) >= self._expected) and not has_failed
        if self._finished or is_blocked or has_failed:
            return "ending"
        return "content" if has_content else "opening"

    def response(self) -> Json:
        candidates = [self._candidates[index] for index in sorted(self._candidates)]
        response: Json = joined(self._head | ({"candidates": candidates} if candidates else {}))
        return response


def _merge(candidate: Json, chunk: Json) -> None:
    update(candidate, without(chunk, "content", *_GROWING))
    for name, fields in only(chunk, *_GROWING).items():
        for key, value in as_dict(fields).items():
            if isinstance(value, list):
                list_at(dict_at(candidate, name), key).extend(value)
            else:
                dict_at(candidate, name)[key] = value
    if content := as_dict(chunk.get("content")):
        update(dict_at(candidate, "content"), without(content, "parts"))
    for part in _parts(chunk):
        parts = list_at(candidate["content"], "parts")
        if parts and _is_same_text(parts[-1], part):
            append_text(parts[-1], "text", as_text(part["text"]))
        else:
            parts.append(dict(part))


def _is_same_text(last: Json, part: Json) -> bool:
    # A part with a signature must go back to the model as it came, so it stays apart.
    are_plain = all(each.keys() - {"thought"} == {"text"} for each in (last, part))
    return are_plain and last.get("thought") == part.get("thought")


def _parts(candidate: Json) -> list[Json]:
    return as_dicts(as_dict(candidate.get("content")).get("parts"))


def _tool_types(body: Json) -> list[str]:
    tools = map(camel_case, as_dicts(body.get("tools")))
    return [name for tool in tools for name, value in tool.items() if value is not None]


def _finish_reason(candidate: Json) -> str:
    reason = candidate.get("finishReason")
    return _BY_NUMBER.get(as_count(reason)) or _reason(reason)


def _block_reason(response: Json) -> str:
    return _reason(camel_case(response.get("promptFeedback")).get("blockReason"))


def _reason(value: object) -> str:
    """Return the name of an enum's value, or nothing if the value only says that there is none."""
    name = "OTHER" if as_count(value) else as_text(value)
    return "" if name.endswith("_UNSPECIFIED") else name


def _tier(name: object) -> str | None:
    """Return the tier in a name such as `flex` or `ON_DEMAND_PRIORITY`."""
    tier = as_text(name).lower().rpartition("_")[2]
    return "standard" if tier == "demand" else None if tier in ("", "unspecified") else tier


def _counts(used: Json, candidates: list[Json], model: str) -> Counter[str]:
    details = {key: value for key, value in used.items() if key.endswith("Details")}
    used = used | {key: list(map(camel_case, as_dicts(value))) for key, value in details.items()}
    counts = usage.extract("google", "default", used)
    grounding = [camel_case(each.get("groundingMetadata")) for each in candidates]
    lists = [(kind, as_list(each.get(kind))) for each in grounding for kind in _QUERIES]
    searches = len({(kind, q) for kind, queries in lists for q in map(as_text, queries) if q})
    if searches and not any(map(_has_billed_tool_input, candidates)):
        counts["input_tokens"] -= counts.pop("input_tool_tokens", 0)  # the fee covers the results
    counts["web_searches"] = min(searches, 1) if _PAYS_BY_PROMPT.search(model) else searches
    return counts


def _has_billed_tool_input(candidate: Json) -> bool:
    """Return whether the model read a page, a stored file, or the result of its own code."""
    chunks = as_dicts(camel_case(candidate.get("groundingMetadata")).get("groundingChunks"))
    holders = map(camel_case, [candidate, *chunks, *_parts(candidate)])
    signs = ("urlContextMetadata", "retrievedContext", "codeExecutionResult")
    return any(holder.get(sign) for holder in holders for sign in signs)
