"""The providers' protocols for model calls, with one adapter for each."""

from handrail.calls.protocols.chat_completions import ChatCompletions
from handrail.calls.protocols.embeddings import EmbedContent, Embeddings
from handrail.calls.protocols.generate_content import GenerateContent
from handrail.calls.protocols.messages import Messages
from handrail.calls.protocols.protocol import Outcome, Part, Protocol, Stream, Terms
from handrail.calls.protocols.responses import Compaction, Responses
from handrail.models import Json

__all__ = ["PROTOCOLS", "Outcome", "Part", "Protocol", "Stream", "Terms", "protocol_for"]

PROTOCOLS: dict[str, Protocol] = {
    protocol.name: protocol
    for protocol in (
        ChatCompletions(),
        Responses(),
        Compaction(),
        Messages(),
        GenerateContent(),
        Embeddings(),
        EmbedContent(),
    )
}


def protocol_for(path: str, body: Json) -> Protocol | None:
    """Return the adapter for a POST of `body` to this URL path, or None if it is no model call."""
    path = path.partition("?")[0].rstrip("/")
    return next((each for each in PROTOCOLS.values() if each.matches(path, body)), None)
