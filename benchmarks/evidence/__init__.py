"""Whether handrail's checks, feedback and escalation help a real model to fix small bugs."""
