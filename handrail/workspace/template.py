"""The git folder that each clone starts from, so that it behaves as the user's checkout does.

It reads the repository's objects, and cannot write to the repository. A git worktree would not do,
as it shares its refs and its stash with the checkout.
"""

import os
import posixpath
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from handrail.workspace import lfs, settings
from handrail.workspace.checkout import CACHES, Checkout, Sparse
from handrail.workspace.git import SUBMODULE, GitError, git
from handrail.workspace.repository import Repository
from handrail.workspace.settings import Config

_FOR_AGENTS = {
    "core.bare": "false",
    "core.trustctime": "false",  # see `SetupWatch`
    "user.name": "handrail",
    "user.email": "handrail@localhost",
    # Nobody is there to answer a signing prompt, and these commits never land.
    "commit.gpgsign": "false",
    "tag.gpgsign": "false",
    "tag.forcesignannotated": "false",
    "lfs.storage": "lfs",
}


@dataclass(frozen=True)
class Template:
    """A git folder to copy for each clone, with the templates of its submodules."""

    gitdir: Path
    for_agents: Config = field(default_factory=dict)
    """Extra settings for the `.git` inside a clone, which is the one that agents use."""
    sparse: Sparse | None = None
    has_filters: bool = False
    submodules: dict[str, "Template | None"] = field(default_factory=dict)
    """The templates by path. The value is None if the user has not checked the submodule out."""

    @classmethod
    def make(cls, gitdir: Path, repository: Repository, writes: Sequence[str] = ()) -> Self:
        """Make the template in `gitdir`. A sparse checkout is widened to cover `writes`."""
        init = ("init", "--bare", "--template=", f"--object-format={repository.hashing()}", gitdir)
        git(gitdir.parent, *init, env={"GIT_DEFAULT_REF_FORMAT": "files"})
        borrow_objects(gitdir, repository.own("objects"))
        settings.inherit(gitdir, repository.inherited_files())

        checkout = repository.checkout
        config = settings.config_of(checkout)
        filters = dict(settings.filters(checkout, config))
        if store := repository.lfs:
            filters |= lfs.FILTER | {"lfs.storage": str(store.folder)}
        sparse = repository.sparse(writes)
        cone = {"core.sparsecheckout": str(bool(sparse)), "core.sparsecheckoutcone": "false"}
        settings.configure(gitdir, filters | cone)
        settings.require_filters(gitdir, config)

        urls, submodules = {}, dict[str, Template | None]()
        listed = submodules_in(repository.path, f"--blob={repository.start}:.gitmodules")
        for place, (name, path, url) in enumerate(listed):
            entry = git(repository.path, "ls-tree", repository.start, "--", f":(literal){path}")
            if not entry.startswith(SUBMODULE):  # it has been removed, or is plain files now
                continue
            key = f"submodule.{name}.url"
            urls[key] = config.get(key) or _resolved(url, config)
            submodules[path] = None
            if (checkout / path / ".git").exists():
                inner = Repository(checkout / path, "")
                submodules[path] = cls.make(gitdir.with_name(f"{gitdir.name}-{place}"), inner)
        for_agents = _FOR_AGENTS | urls | dict(_promisors(config))
        template = cls(gitdir, for_agents, sparse, bool(filters), submodules)
        template.ignore(*CACHES)
        return template

    def ignore(self, *patterns: str) -> None:
        """Have git ignore more files in each clone, so that they do not land."""
        with (self.gitdir / "info/exclude").open("a", encoding="utf-8") as excludes:
            excludes.writelines(f"\n{pattern}" for pattern in patterns)

    def renew_agents_git(self, checkout: Checkout, commit: str, as_set_up: Path) -> None:
        """Replace the clone's `.git`, from `as_set_up` if that exists. Fetched submodules stay."""
        dot_git = checkout.path / ".git"
        if dot_git.is_symlink() or dot_git.is_file():
            dot_git.unlink()
        for entry in dot_git.iterdir() if dot_git.is_dir() else ():
            if entry.is_symlink() or not entry.is_dir():
                entry.unlink()
            elif entry.name != "modules":
                shutil.rmtree(entry)
        if as_set_up.exists():
            shutil.copytree(as_set_up, dot_git, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copytree(self.gitdir, dot_git, dirs_exist_ok=True)
            settings.configure(dot_git, self.for_agents)
            # Git LFS finds the user's content only beside objects that are named here directly.
            borrow_objects(dot_git, checkout.gitdir / "objects")
        (dot_git / "HEAD").write_text(f"{commit}\n")
        for name in ("index", "info/exclude", *["info/sparse-checkout"] * bool(self.sparse)):
            shutil.copy2(checkout.gitdir / name, dot_git / name)


def borrow_objects(gitdir: Path, objects: Path) -> None:
    with (gitdir / "objects/info/alternates").open("a") as alternates:
        alternates.write(f"{objects}\n")


def submodules_in(folder: Path, source: str) -> Iterator[tuple[str, str, str]]:
    """Yield the name, path and URL of each submodule in a `--blob=` or a `--file=`."""
    try:
        config = settings.config_of(folder, source)
    except GitError:
        return
    for key, path in config.items():
        if key.startswith("submodule.") and key.endswith(".path"):
            name = key.removeprefix("submodule.").removesuffix(".path")
            yield name, path.rstrip("/"), config.get(f"submodule.{name}.url", "")


def _resolved(url: str, config: Config) -> str:
    """Resolve a relative URL against the user's origin, since a clone has no remote."""
    if not (url.startswith(("./", "../")) and (origin := config.get("remote.origin.url"))):
        return url
    start, slashes, rest = origin.rpartition("//" if "://" in origin else ":")
    return start + slashes + posixpath.normpath(f"{rest}/{url}")


def _promisors(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the settings with which an agent's git fetches what a partial clone lacks."""
    for name in config:
        if name.endswith(".promisor") and settings.is_on(config, name):
            remote = name.removesuffix(".promisor")
            yield from [(name, "true"), (f"{remote}.pushurl", os.devnull)]
            yield f"{remote}.url", config.get(f"{remote}.url", "")
