"""Spec files: a team and its goal in JSON, TOML or YAML."""

from handrail.spec.loading import Spec, load_spec
from handrail.spec.plan import Plan

__all__ = ["Plan", "Spec", "load_spec"]
