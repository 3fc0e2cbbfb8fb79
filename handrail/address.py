"""What `db` names: a SQLite file, or a Postgres database whose password is never shown."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from handrail.errors import InputError

_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)
_SECRETS = ("password", "sslpassword", "oauth_client_secret")
_HOST = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")
_NO_FILE = re.compile(r"://|\bpostgres(ql)?(:/|//)|:[^/]*@|\b(password|dbname)\s*=", re.IGNORECASE)
_FORM = "postgresql://USER:PASSWORD@HOST:PORT/NAME"
OWN_FOLDER = ".handrail"


@dataclass(frozen=True)
class PostgresUrl:
    shown: str
    """Without its passwords."""
    whole: str = field(repr=False, compare=False)
    passwords: tuple[str, ...] = field(repr=False, compare=False)
    """As they were typed, and as they are meant."""

    def __str__(self) -> str:
        return self.shown


Address = Path | PostgresUrl
Database = str | os.PathLike[str] | PostgresUrl


def as_given(db: Database) -> Address:
    """No error repeats the text, as any part of it may be a password."""
    if isinstance(db, PostgresUrl):
        return db
    if url := _URL.fullmatch(os.fspath(db).strip()):
        return _postgres(url[1])
    if _NO_FILE.search(os.fspath(db)):
        raise InputError(f"db must be the path of a SQLite file, or a string such as {_FORM}")
    return Path(db)


def address_of(db: Database) -> Address:
    address = as_given(db)
    return address.expanduser().resolve() if isinstance(address, Path) else address


def in_full(address: Address) -> str:
    """For another process that must open it."""
    return address.whole if isinstance(address, PostgresUrl) else str(address)


def beside(address: Address, name: str) -> Path:
    """Where a file about its runs goes."""
    return address.with_name(name) if isinstance(address, Path) else Path(OWN_FOLDER, name)


def lanes_of(address: Address, run_id: str) -> Path:
    """The folder that has the output of a run's lanes, if it was watched."""
    name = address.name if isinstance(address, Path) else "postgres"
    return beside(address, f"{name}-lanes").absolute() / run_id


def _postgres(rest: str) -> PostgresUrl:
    login, _, place = rest.rpartition("@")
    user, _, password = login.partition(":")
    where, _, query = place.partition("?")
    settings = [setting.partition("=") for setting in query.split("&") if setting]
    # libpq would take a part of such a password for something else, and print that.
    if re.search("[@/]", login) or "?" in user or not all(equals for _, equals, _ in settings):
        raise InputError("in the URL of a database, write a value's @ as %40, / as %2F, & as %26")
    for host in where.partition("/")[0].split(","):
        if not _HOST.fullmatch(host):
            raise InputError(f"db must have the form {_FORM}")
    secret = [setting for setting in settings if unquote(setting[0]).lower() in _SECRETS]
    query = "&".join("".join(setting) for setting in settings if setting not in secret)
    shown = f"postgresql://{user}{'@' * bool(user)}{where}?{query}".removesuffix("?")
    typed = [each for each in (password, *(value for *_, value in secret)) if each]
    return PostgresUrl(shown, f"postgresql://{rest}", (*typed, *map(unquote, typed)))
