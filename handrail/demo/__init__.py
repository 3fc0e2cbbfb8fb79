"""The parts of `handrail demo`: a buggy project, an agent that fixes it, and two bad agents."""
