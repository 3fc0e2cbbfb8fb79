"""Every change that handrail makes to another library. Each has its reason and a canary test."""
