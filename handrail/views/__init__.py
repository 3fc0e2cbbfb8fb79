"""Showing a run in a terminal, a notebook or a page."""
