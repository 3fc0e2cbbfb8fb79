"""What handrail costs and how full it keeps its lanes. `make bench` runs all of it."""

import os

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
