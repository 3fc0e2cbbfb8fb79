"""A full disk fails whatever runs on it. That must stop the run, and cost no task an attempt."""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_LEAST_FREE_BYTES = 256 * 1024
FULL = (errno.ENOSPC, errno.EDQUOT)


def require_space(folder: Path) -> None:
    """For after something has failed in `folder`, with its output in the temporary one."""
    for each in (folder, Path(tempfile.gettempdir())):
        with suppress(FileNotFoundError):
            usage = shutil.disk_usage(each)
            if usage.total and usage.free < _LEAST_FREE_BYTES and os.access(each, os.W_OK):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(each))
