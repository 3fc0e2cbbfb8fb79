"""A deterministic simulator: the real graph, session, budget and store, with the rest faked."""
