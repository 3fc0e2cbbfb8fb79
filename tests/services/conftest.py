"""These tests run the real coding CLIs. `make test-services` installs them, and runs these."""

import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.kit import write

INSTALLED = Path(__file__).parents[2] / ".services"
CODEX_CONFIG = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", trace_exporter = "none", metrics_exporter = "none" }
features = { plugins = false, remote_plugin = false, apps = false }
"""
GEMINI_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
}
QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
    "OPENCODE_DISABLE_AUTOUPDATE",
    "OPENCODE_DISABLE_MODELS_FETCH",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS",
    "OPENCODE_DISABLE_LSP_DOWNLOAD",
)


@pytest.fixture(autouse=True)
def programs(isolated, provider, monkeypatch):
    """Our own install, with an empty environment, a throw-away home and a dummy key."""
    modules = INSTALLED / "node_modules"
    claude = next(modules.glob("@anthropic-ai/claude-code-*/claude"), None)
    opencode = min(modules.glob("opencode-*-*/bin/opencode"), default=None)
    assert claude and opencode, "run `make test-services`, which installs the CLIs"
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
            "gemini": modules / ".bin/gemini",
            "opencode": opencode,
            "node": node,
        }.items():
            (own / name).symlink_to(target)
        gemini = json.dumps(GEMINI_SETTINGS)
        write(home, {"config.toml": CODEX_CONFIG, ".gemini/settings.json": gemini})
        settings = dict.fromkeys(("HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR"), home)
        settings |= dict.fromkeys(QUIET, "1") | {"CLAUDE_CODE_MAX_RETRIES": "0"}
        for name, value in (settings | {"PATH": f"{own}:/usr/bin:/bin"}).items():
            monkeypatch.setenv(name, value)
        yield


@pytest.fixture
def no_other_host(programs, provider, monkeypatch):
    """A request for any other host comes to the mock as its proxy, which refuses it."""
    for name, value in {"https_proxy": provider.url, "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.upper(), value)
