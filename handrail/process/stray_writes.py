"""The write guard's names, which are defined in `confinement`."""

from handrail.process.confinement import IsUsers, WriteGuard

__all__ = ["IsUsers", "WriteGuard"]
