"""What `handrail demo` runs: a buggy project, an agent that searches, and two that misbehave."""
