"""Showing a run in a terminal, a notebook or a page."""

from handrail.views.progress import watching
from handrail.views.summary import question_in_full, summary

__all__ = ["question_in_full", "summary", "watching"]
