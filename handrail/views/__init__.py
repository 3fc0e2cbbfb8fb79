"""Views of a run, for a terminal, a notebook or an HTML report."""
