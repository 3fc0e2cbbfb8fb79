"""Other libraries that run teams of agents, measured with scripted models.

All but handrail live in an environment of their own, made from `requirements.txt`.
"""

import os

# Set here, because this runs before any peer can be imported.
os.environ.update(
    AUTOGEN_DISABLE_RUNTIME_TRACING="true",
    DO_NOT_TRACK="1",
    LANGCHAIN_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="true",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)
