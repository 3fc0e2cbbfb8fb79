"""What can be known to be wrong before anything is spent."""

from handrail.runtime.preflight.notices import notices
from handrail.runtime.preflight.survey import in_folder, in_workspace, wrapper

__all__ = ["in_folder", "in_workspace", "notices", "wrapper"]
