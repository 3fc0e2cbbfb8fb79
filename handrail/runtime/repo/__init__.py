"""The git workspace: private clones, what a turn changed there, and its way to the branch."""
