"""Showing a run in a terminal."""

from handrail.views.progress import watching
from handrail.views.summary import summary

__all__ = ["summary", "watching"]
