"""Carry over to clones the git settings that decide what files hold and which files git sees."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from handrail.workspace.git import git, items

Config = Mapping[str, str]

_PLAIN = re.compile(r"core\.(autocrlf|eol|checkroundtripencoding|whitespace)")
_FILES = {"core.excludesfile": "info/users-exclude", "core.attributesfile": "info/users-attributes"}
_DEFAULT_FILES = {"core.excludesfile": "git/ignore", "core.attributesfile": "git/attributes"}
_SETTINGS, _REQUIRED = "settings", "required-filters"
_FILTER = re.compile(r"filter\.(.+)\.(clean|smudge|process)")

COPIED = ("shallow", "info/exclude", "info/attributes")
_INHERITED = {*COPIED, *_FILES.values(), _SETTINGS, "packed-refs"}


def config_of(checkout: Path, *source: str) -> Config:
    """Return the settings that git reads in the checkout, or those of a `--file=` or `--blob=`."""
    listed = items(git(checkout, "config", "--list", "-z", *source, settings=()))
    entries = (os.fsdecode(item).partition("\n") for item in listed)
    return {name: value if has_value else "true" for name, has_value, value in entries}


def is_on(config: Config, name: str, *, default: bool = False) -> bool:
    return config.get(name, str(default)).lower() in ("true", "yes", "on", "1")


def plain_settings(checkout: Path, config: Config) -> dict[str, bytes]:
    """Return, as files for `inherit`, the settings that hold no command and fit any machine."""
    files = {_SETTINGS: as_text(each for each in config.items() if _PLAIN.fullmatch(each[0]))}
    folder = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    for name, default in _DEFAULT_FILES.items():
        try:
            file = checkout / Path(config.get(name, f"{folder}/{default}")).expanduser()
            files[_FILES[name]] = file.read_bytes()
        except (OSError, RuntimeError):  # there is no such file, or no home folder
            files[_FILES[name]] = b""
    return files


def inherit(gitdir: Path, files: Mapping[str, bytes]) -> None:
    """Write the files from `Repository.inherited_files` into a git folder."""
    (gitdir / "info").mkdir(exist_ok=True)
    for name in files.keys() & _INHERITED:
        (gitdir / name).write_bytes(files[name])
    named = {key: str(gitdir / name) for key, name in _FILES.items() if name in files}
    configure(gitdir, {"include.path": _SETTINGS, **named})


def configure(gitdir: Path, config: Config) -> None:
    with (gitdir / "config").open("ab") as file:
        file.write(as_text(config.items()))


def filter_names(config: Config) -> set[str]:
    return {found[1] for name in config if config[name] and (found := _FILTER.fullmatch(name))}


def filters(checkout: Path, config: Config) -> Iterator[tuple[str, str]]:
    """Yield the settings that make a clone use the checkout's filters."""
    # A filter may keep its key or its script in the checkout, so that is where it runs.
    there = f"cd {shlex.quote(str(checkout))} || exit; unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE; "
    for name in filter_names(config) - {"lfs"}:
        yield f"filter.{name}.required", config.get(f"filter.{name}.required", "false")
        for way in ("clean", "smudge"):
            command = config.get(f"filter.{name}.{way}")
            yield f"filter.{name}.{way}", there.replace("%", "%%") + command if command else "cat"
        if command := config.get(f"filter.{name}.process"):
            yield f"filter.{name}.process", there + command


def require_filters(gitdir: Path, config: Config) -> None:
    """Write the settings that `for_storing` includes, which make every filter required."""
    required = ((f"filter.{name}.required", "true") for name in filter_names(config))
    (gitdir / _REQUIRED).write_bytes(as_text(required))


def for_storing(gitdir: Path) -> tuple[str, ...]:
    """Return git's options for storing a turn's files, with which a failed filter is an error."""
    return "-c", f"include.path={gitdir / _REQUIRED}", "-c", "core.sparseCheckout=false"


def as_text(settings: Iterable[tuple[str, str]]) -> bytes:
    """Return the settings in the format of a git config file."""

    def quoted(text: str) -> str:
        return '"{}"'.format(re.sub(r'(["\\])', r"\\\1", text).replace("\n", "\\n"))

    lines = []
    for name, value in settings:
        section, _, rest = name.partition(".")
        middle, _, key = rest.rpartition(".")
        lines.append(f"[{section}{middle and ' ' + quoted(middle)}]\n{key} = {quoted(value)}\n")
    return os.fsencode("".join(lines))
