"""Collect what a model reads in a request, so that its input tokens can be bounded."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from handrail.calls.protocols.protocol import Terms
from handrail.calls.protocols.values import as_count, as_dict, as_text, camel_case, without
from handrail.models import Json


class _Overhead(NamedTuple):
    """The most tokens that a provider adds for a request, for having tools, and for an image."""

    request: int
    tools: int
    image: int


_OVERHEADS = {
    "gpt-4o-mini": _Overhead(16, 64, 48_169),  # 2,833, and 5,667 for each of 8 tiles
    r"gpt-4\.1-(mini|nano)": _Overhead(16, 64, 10_077),  # 4,096 patches, at up to 2.46 tokens
    r"gpt-[34]": _Overhead(16, 64, 1_445),  # 85, and 170 for each of 8 tiles
    r"gpt-5(\.[1-3])?(-|$)|(^|/)o\d": _Overhead(16, 200, 7_046),  # 4,096, at up to 1.72
    r"gpt-\d": _Overhead(16, 200, 36_000),  # 30,000 patches at full size, at 1.2 tokens
    "claude": _Overhead(48, 804, 4_800),
    "gemini": _Overhead(8, 64, 4_400),
    "": _Overhead(96, 804, 36_000),  # the template of an open model may add a system prompt
}
_TOKENS_PER_BLOCK = 4  # the marks around a message, or around a part of one
_TOKENS_PER_VALUE = 2  # the punctuation around a value in JSON
_AUDIO_CHARACTERS_PER_TOKEN = 16  # a second is 32 tokens, and over 512 characters of base64
_LEAST_OUTPUT = 16  # OpenAI's Responses API refuses a lower limit

ASSUMED_SEARCHES = 20
"""How many searches are reserved for a request that does not limit them."""

_DATA_FIELDS = {"input", "args", "arguments", "response", "tools", "action", "operation"}
_DATA_FIELDS |= {"input_schema", "parameters"}  # a tool may be defined in mid-conversation
_IMAGES = {"image", "image_url", "input_image", "computer_screenshot"}
_FILES = {"file", "input_file", "document_url", "audio_url", "video_url", "input_video"}
_FILES |= {"audio", "video"}  # LangChain's
_STORED = {"item_reference", "container_upload"}
_BLOBS = {"inlineData", "inline_data", "fileData", "file_data"}
_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
_LONG_WRITES = {"1h": "cache_write_1h_tokens", "12h": "cache_write_12h_tokens"}
_INPUT_UNITS = ("input_tokens", "cache_write_tokens", *_LONG_WRITES.values(), "input_audio_tokens")


class Prompt:
    """The input of one request. The protocols spell their content alike, so it reads them all."""

    def __init__(self, model: str, *, caches_by_itself: bool = True) -> None:
        self._model = model
        self._adds = next(adds for name, adds in _OVERHEADS.items() if re.search(name, model))
        self._texts: list[str] = []
        self._dearest = "cache_write_tokens" if caches_by_itself else "input_tokens"
        self.overhead = self._adds.request
        self.is_open_ended = False
        self.worst_counts: dict[str, int] = {}

    def add_content(self, content: object) -> None:
        """Add text, messages or their parts."""
        if isinstance(content, str):
            self._texts.append(content)
        elif isinstance(content, list):
            for item in content:
                self.add_content(item)
        elif isinstance(content, dict):
            self.overhead += _TOKENS_PER_BLOCK
            for key in _CACHE_MARKS:
                self.add_cache_mark(content.get(key))
            if not self._add_media(content):
                for key, value in content.items():
                    if key in _DATA_FIELDS:
                        self.add_data(value)
                    elif key not in _CACHE_MARKS:
                        self.add_content(value)

    def add_data(self, data: object) -> None:
        """Add JSON that the model reads with its keys, such as a schema or a tool's arguments."""
        if isinstance(data, dict):
            self.overhead += _TOKENS_PER_VALUE * len(data)
            for key, value in data.items():
                self._texts.append(key)
                self.add_data(value)
        elif isinstance(data, list):
            self.overhead += _TOKENS_PER_VALUE * len(data)
            for item in data:
                self.add_data(item)
        elif data is not None:
            self._texts.append(str(data))

    def add_tools(self, tools: Iterable[object]) -> None:
        """Add the definitions of tools and of output formats, and the provider's preamble."""
        if given := [as_dict(tool) for tool in tools if tool]:
            self.overhead += self._adds.tools
        for tool in given:
            self.add_cache_mark(tool.get("cache_control"))
            self.add_data(without(tool, "cache_control"))

    def add_cache_mark(self, mark: object) -> None:
        if mark:
            lifetime = as_text(as_dict(mark).get("ttl"))
            self._may_bill(_LONG_WRITES.get(lifetime, "cache_write_tokens"))

    def terms(
        self,
        *limits: object,
        thinking: object = None,
        choices: object = None,
        continues: object = None,
        tier: object = None,
    ) -> Terms:
        """Return the terms, given the request's own values for its output limits and the rest."""
        limit = min(filter(None, map(as_count, limits)), default=None)
        least = max(_LEAST_OUTPUT, as_count(thinking) + 1)
        return Terms(
            model=self._model,
            # JSON can hold half of a surrogate pair, which UTF-8 cannot.
            text=" ".join(self._texts).encode(errors="replace").decode(),
            overhead=self.overhead,
            limit=limit,
            least=min(least, limit or least),
            choices=as_count(choices) or 1,
            continues=as_text(continues) or None,
            is_open_ended=self.is_open_ended,
            worst_counts=self.worst_counts,
            dearest_input=self._dearest,
            tier=as_text(tier).lower() or None,
        )

    def _add_media(self, part: Json) -> bool:
        """Add the part if it is an image, a sound or a file, and return whether it is."""
        kind, data = as_text(part.get("type")), ""
        if blob := next((camel_case(part[key]) for key in _BLOBS.intersection(part)), None):
            media, data = as_text(blob.get("mimeType")).split("/")[0], as_text(blob.get("data"))
        elif kind in _IMAGES:
            media = "image"
        elif kind == "input_audio":
            media, data = "audio", as_text(as_dict(part.get(kind)).get("data"))
        elif kind == "document":
            if as_dict(part.get("source")).get("type") in ("text", "content"):
                self.add_tools([part.get("citations")])
                return False
            media = "file"
        elif kind in _FILES or kind in _STORED or as_dict(part.get("audio")).get("id"):
            media = "file"
        else:
            return False

        if media == "image":
            self.overhead += self._adds.image
        elif media == "audio" and data:
            self.overhead += len(data) // _AUDIO_CHARACTERS_PER_TOKEN
            self._may_bill("input_audio_tokens")
        elif media == "text" and data:
            self.overhead += len(data)
        else:  # even an inline PDF or video is compressed, so its size bounds nothing
            self.is_open_ended = True
        return True

    def _may_bill(self, unit: str) -> None:
        self._dearest = max(self._dearest, unit, key=_INPUT_UNITS.index)
