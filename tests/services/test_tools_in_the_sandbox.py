"""The usual tools install and test within the sandbox, with no setting and a new home folder."""

import os
import sys
import zipfile
from pathlib import Path

import pytest

from handrail import Task
from tests.kit import git, goal, team, write

WHEEL = "tiny-1-py3-none-any.whl"
PACKAGE = '{"name": "%s", "version": "1.0.0"%s}'
CRATE = '[package]\nname = "%s"\nversion = "1.0.0"\nedition = "2021"\n'


@pytest.fixture
def library(tmp_path, monkeypatch):
    """One tiny library, for each of the tools."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for name in ("npm", "npx"):
        (Path.home() / "bin" / name).symlink_to(
            (Path.home() / "bin/node").readlink().with_name(name)
        )
    folder = tmp_path / "tiny"
    write(folder, {"package.json": PACKAGE % ("tiny", ""), "index.js": ""})
    write(folder, {"Cargo.toml": CRATE % "tiny", "src/lib.rs": "pub fn it() {}"})
    for command in ("init", "add --all", "commit --message=Start"):
        git(folder, *command.split())
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    return folder


@pytest.mark.parametrize("tool", ["pip", "uv", "npm", "cargo", "pytest"])
def test_it_installs_and_checks(tool, library, repo):
    imports = ".venv/bin/python -c 'import tiny'"
    setup, check, cache = {
        "pip": (f"python -m venv .venv; .venv/bin/pip install {library}/{WHEEL}", imports, ""),
        "uv": (f"uv venv; uv pip install --offline {library}/{WHEEL}", imports, ".cache/uv"),
        "npm": (
            "npm install --no-audit --no-update-notifier",
            "node -r tiny -e 0",
            ".npm/_cacache",
        ),
        "cargo": ("cargo fetch", "cargo test", ".cargo/git/db"),
        "pytest": (None, "python -m pytest", ""),
    }[tool]
    url = library.as_uri()
    project = repo(
        {
            "package.json": PACKAGE % ("app", f', "dependencies": {{"tiny": "git+{url}"}}'),
            "Cargo.toml": CRATE % "app" + f'[dependencies]\ntiny = {{ git = "{url}" }}',
            "src/lib.rs": "#[test] fn works() { tiny::it() }",
            "test_it.py": "def test_it(tmp_path): (tmp_path / 'x').touch()",
            ".gitignore": "target",
        }
    )
    agent = ["sh", "-ec", f"{check}; echo new > a"]
    crew = team(agent, workspace=project.workspace(setup=setup), max_attempts=1)
    assert crew.run(goal(Task(id="t", writes="a", check=check))).tasks["t"].feedback == []
    assert (Path.home() / cache).is_dir()
