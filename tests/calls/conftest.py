import os

import pytest

from handrail.calls.routes import PROVIDERS
from tests.calls.kit import ANSWER, KEY


@pytest.fixture
def served(provider, monkeypatch):
    """The mock, as the only provider that the environment names."""
    for name in list(os.environ):
        is_for_a_provider = any(name in (*each.keys, *each.urls) for each in PROVIDERS)
        if is_for_a_provider or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    provider.script = [ANSWER]
    return provider
