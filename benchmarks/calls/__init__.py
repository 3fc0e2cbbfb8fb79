"""What metering a model call achieves and what it costs, against a mock that keeps its own bill."""

import os

os.environ.update(
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    OPENAI_AGENTS_DISABLE_TRACING="1",
)
