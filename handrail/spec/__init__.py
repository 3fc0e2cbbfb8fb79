"""Spec files: a team and its goal in JSON, TOML or YAML."""

from handrail.spec.loading import Spec, load_spec

__all__ = ["Spec", "load_spec"]
