"""Running the graph again on what was recorded, and saying where it decides otherwise."""
