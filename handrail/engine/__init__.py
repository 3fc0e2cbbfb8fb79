"""`Team` and `Run`: drive, resume, step through, fork and replay a run."""
