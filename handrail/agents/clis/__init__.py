"""Coding CLIs as agents. They run headless in the turn's clone, on a slice of the budget."""
