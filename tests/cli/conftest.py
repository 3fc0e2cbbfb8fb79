import tempfile
from multiprocessing.util import get_temp_dir

import pytest


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """A temporary folder of the test's own, since `clean` tidies all that it finds in one."""
    get_temp_dir()  # the fork server's socket outlasts this test, and needs a short path
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder
