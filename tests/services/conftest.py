"""These tests run the real coding CLIs. `make test-services` installs them, and runs these."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

INSTALLED = Path(__file__).parents[2] / ".services"
CODEX_CONFIG = """
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", trace_exporter = "none", metrics_exporter = "none" }
features = { plugins = false, remote_plugin = false, apps = false }
"""
QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
)


@pytest.fixture(autouse=True)
def programs(isolated, provider, monkeypatch):
    """Our own install, with an empty environment, a throw-away home and a dummy key."""
    modules = INSTALLED / "node_modules"
    claude = next(modules.glob("@anthropic-ai/claude-code-*/claude"), None)
    assert claude, "run `make test-services`, which installs the CLIs"
    node = shutil.which("node")
    kept = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GIT_CONFIG_GLOBAL", "PYTEST_CURRENT_TEST")
    for name in os.environ.keys() - kept:
        monkeypatch.delenv(name)
    # Codex makes no helper programs in a home that is under the temporary folder.
    with TemporaryDirectory(dir=INSTALLED, ignore_cleanup_errors=True) as home:
        (own := Path(home, "bin")).mkdir()
        for name, target in {
            "claude": claude,
            "codex": modules / ".bin/codex",
            "node": node,
        }.items():
            (own / name).symlink_to(target)
        Path(home, "config.toml").write_text(CODEX_CONFIG)
        settings = dict.fromkeys(("HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR"), home)
        settings |= dict.fromkeys(QUIET, "1") | {"CLAUDE_CODE_MAX_RETRIES": "0"}
        for name, value in (settings | {"PATH": f"{own}:/usr/bin:/bin"}).items():
            monkeypatch.setenv(name, value)
        yield
