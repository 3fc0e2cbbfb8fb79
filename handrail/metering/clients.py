"""What differs between providers' clients: the output limit, retries, and usage in streams."""

from typing import Any

from langchain_core.language_models import BaseChatModel

_LIMIT_SETTINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")
_LIMIT_FIELDS = ("max_output_tokens", "num_predict")  # Google's and Ollama's


def own_limit(model: BaseChatModel, settings: dict[str, Any]) -> int | None:
    """The output limit that the user's own code gave this call."""
    given = [
        *map(settings.get, _LIMIT_SETTINGS),
        *(getattr(model, n, None) for n in _LIMIT_SETTINGS),
    ]
    return next((limit for limit in given if isinstance(limit, int) and limit > 0), None)


def limited(
    model: BaseChatModel, settings: dict[str, Any], tokens: int
) -> tuple[BaseChatModel, dict[str, Any]]:
    settings = {name: value for name, value in settings.items() if name not in _LIMIT_SETTINGS}
    for name in _LIMIT_FIELDS:
        if name in type(model).model_fields:
            return model.model_copy(update={name: tokens}), settings
    return model, {**settings, "max_tokens": tokens}


def accountable(model: BaseChatModel) -> BaseChatModel:
    """A copy that reports usage in streams, and whose client never retries on its own.

    A retry after a timeout is a second bill that nobody reserved. The user's object is not changed.
    """
    changes: dict[str, Any] = {}
    if "stream_usage" in type(model).model_fields:
        changes["stream_usage"] = True
    for root, leaf in (("root_client", "client"), ("root_async_client", "async_client")):  # OpenAI
        if getattr(client := getattr(model, root, None), "max_retries", 0):
            changes[root] = client.with_options(max_retries=0)  # type: ignore[union-attr]
            changes[leaf] = changes[root].chat.completions
    if hasattr(type(model), "_client_params"):  # Anthropic, whose clients are cached properties
        for name in ("_client", "_async_client"):
            changes[name] = getattr(model, name).with_options(max_retries=0)
    return model.model_copy(update=changes) if changes else model
