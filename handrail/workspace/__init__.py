"""The git workspace: private clones, the changes that turns make, and landing those changes."""
