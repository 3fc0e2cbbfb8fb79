"""What differs between providers' clients: the output limit, retries, and usage in streams."""

from typing import Any

from langchain_core.language_models import BaseChatModel

_LIMIT_SETTINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")
_PASSED_ON = ("model_kwargs", "extra_body")
_LIMIT_FIELDS = ("max_output_tokens", "num_predict")  # Google's and Ollama's


def own_limit(model: BaseChatModel, settings: dict[str, Any]) -> int | None:
    """The output limit that the user's own code gave this call."""
    places = [settings, settings.get("extra_body"), *(getattr(model, n, None) for n in _PASSED_ON)]
    given = [
        (place or {}).get(name) for place in [*places, vars(model)] for name in _LIMIT_SETTINGS
    ]
    return min((limit for limit in given if isinstance(limit, int) and limit > 0), default=None)


def choices(model: BaseChatModel, settings: dict[str, Any]) -> int:
    """The replies that one request asks for. Each may use the whole limit."""
    asked = settings.get("n") or getattr(model, "n", None)
    return asked if isinstance(asked, int) and hasattr(model, "root_client") else 1


def limited(
    model: BaseChatModel, settings: dict[str, Any], tokens: int
) -> tuple[BaseChatModel, dict[str, Any]]:
    """Every place where a limit was given is overruled, since clients differ in which one wins."""

    def held(given: dict[str, Any]) -> dict[str, Any]:
        return {name: tokens if name in _LIMIT_SETTINGS else v for name, v in given.items()}

    fields = type(model).model_fields
    changes = {name: held(given) for name in _PASSED_ON if (given := getattr(model, name, None))}
    settings = {name: value for name, value in settings.items() if name not in _LIMIT_SETTINGS}
    if settings.get("extra_body"):
        settings["extra_body"] = held(settings["extra_body"])
    if hasattr(model, "root_client"):  # OpenAI's Responses API prefers the model's own
        return model.model_copy(update={**changes, "max_tokens": tokens}), settings
    if field := next((name for name in _LIMIT_FIELDS if name in fields), None):
        return model.model_copy(update={**changes, field: tokens}), settings
    settings["max_tokens"] = tokens
    return model.model_copy(update=changes) if changes else model, settings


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
