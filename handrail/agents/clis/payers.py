"""Say who pays for a role's model calls."""

import os
from pathlib import Path

from langchain_core.language_models import BaseChatModel

from handrail.agents.clis.agent import adapter_for
from handrail.calls.routes import PROVIDERS
from handrail.models import CodingCli, Role


def who_pays(role: Role, folder: Path = Path()) -> str:
    """Return the login or the key that pays, in words. Raise `InputError` if a CLI cannot start."""
    if isinstance(role.agent, CodingCli):
        return adapter_for(role, role.agent, folder).route().payer
    if isinstance(getattr(role.agent, "bound", role.agent), BaseChatModel):
        return "the key that its model was made with"
    keys = [name for provider in PROVIDERS for name in provider.keys if os.environ.get(name)]
    if isinstance(role.agent, str):
        provider = role.agent.partition(":")[0].removesuffix("_genai").upper()
        names = [f"{provider}_API_KEY", *(["GEMINI_API_KEY"] if provider == "GOOGLE" else [])]
        name = next(filter(os.environ.get, names), None)
        return f"the key in {name}" if name else "the credential that its client finds, if any"
    return f"any key that it uses, such as {' or '.join(keys)}" if keys else "any key that it uses"
