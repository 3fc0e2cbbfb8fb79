"""The embeddings of OpenAI and of Gemini. Their replies have no output tokens and no stream."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from handrail.calls.protocols import usage
from handrail.calls.protocols.chat_completions import model_of
from handrail.calls.protocols.generate_content import model_in
from handrail.calls.protocols.prompt import Prompt
from handrail.calls.protocols.protocol import Outcome, Part, Protocol, Stream, Terms
from handrail.calls.protocols.streams import data_event
from handrail.calls.protocols.values import (
    as_count,
    as_dict,
    as_dicts,
    as_list,
    as_text,
    camel_case,
    only,
)
from handrail.models import Json

_TOKENS_PER_INPUT = 2  # the marks at its start and its end


class _Embeddings(Protocol):
    operation = "embeddings"

    def with_limit(self, body: Json, tokens: int) -> Json:
        return dict(body)

    def stream(self, body: Json) -> Stream:
        return _WholeReply()

    def events(self, body: Json, response: Json) -> Iterator[bytes]:
        yield data_event(response)


class Embeddings(_Embeddings):
    name = "embeddings"
    provider = "openai"
    transport_fields = ("user",)

    def matches(self, path: str, body: Json) -> bool:
        return path.endswith("/embeddings") and "input" in body and bool(model_of(path, body))

    def terms(self, path: str, body: Json) -> Terms:
        return _terms(model_of(path, body), as_list(body.get("input")))

    def outcome(self, response: Json) -> Outcome:
        used = as_dict(response.get("usage"))
        tokens = as_count(used.get("prompt_tokens") or used.get("total_tokens"))
        counts = usage.reported(Counter(input_tokens=tokens))
        return Outcome(counts, model=as_text(response.get("model")) or None)


class EmbedContent(_Embeddings):
    name = "embed_content"
    provider = "google"

    def matches(self, path: str, body: Json) -> bool:
        if path.endswith(":predict"):  # Vertex AI
            return "embedding" in model_in(path) and "instances" in body
        is_embedding = path.endswith((":embedContent", ":batchEmbedContents"))
        return is_embedding and ("content" in body or "requests" in body)

    def terms(self, path: str, body: Json) -> Terms:
        requests = as_dicts(body.get("requests") or body.get("instances") or body)
        return _terms(model_in(path), [only(each, "title", "content") for each in requests])

    def outcome(self, response: Json) -> Outcome:
        used = camel_case(camel_case(response).get("usageMetadata"))
        counts = usage.extract("google", "default", used)
        for prediction in as_dicts(response.get("predictions")):
            statistics = camel_case(as_dict(prediction.get("embeddings")).get("statistics"))
            counts["input_tokens"] += as_count(statistics.get("tokenCount"))
        return Outcome(usage.reported(counts))


class _WholeReply(Stream):
    def __init__(self) -> None:
        self._reply: Json = {}

    def add(self, event: Json) -> Part:
        self._reply, self.is_complete = event, not event.get("error")
        return "ending"

    def response(self) -> Json:
        return self._reply


def _terms(model: str, inputs: list[object]) -> Terms:
    prompt = Prompt(model, caches_by_itself=False)
    prompt.overhead = 0
    for each in inputs:  # text, content, a token, or a list of tokens
        prompt.add_content(each)
        prompt.overhead += len(as_list(each)) if isinstance(each, int | list) else _TOKENS_PER_INPUT
    return replace(prompt.terms(), limit=0, least=0)
