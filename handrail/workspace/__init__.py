"""The git workspace: private clones, what a turn changed there, and landing it on the branch."""
