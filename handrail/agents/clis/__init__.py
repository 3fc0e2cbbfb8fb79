"""Coding CLIs as agents. They run headless in the turn's clone, and call through the gateway."""
