"""Driving the graph: to its end or a step at a time, on from a stop, or off into a fork."""
