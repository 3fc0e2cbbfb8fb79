"""Parse `db`, which names a SQLite file or a Postgres database. A password is never shown."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from handrail.errors import InputError

_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)
_SECRET_SETTINGS = ("password", "sslpassword", "oauth_client_secret")
_HOST = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")
_LOOKS_LIKE_URL = re.compile(
    r"://|\bpostgres(ql)?(:/|//)|:[^/]*@|\b(password|dbname)\s*=", re.IGNORECASE
)
_FORM = "postgresql://USER:PASSWORD@HOST:PORT/NAME"
OWN_FOLDER = ".handrail"


@dataclass(frozen=True)
class PostgresUrl:
    shown: str
    """The URL without its passwords."""
    whole: str = field(repr=False, compare=False)
    passwords: tuple[str, ...] = field(repr=False, compare=False)
    """Each password, both as typed and percent-decoded."""

    def __str__(self) -> str:
        return self.shown


Address = Path | PostgresUrl
Database = str | os.PathLike[str] | PostgresUrl


def as_given(db: Database) -> Address:
    """Parse `db`, leaving a path as typed. No error quotes `db`, since it may hold a password."""
    if isinstance(db, PostgresUrl):
        return db
    if url := _URL.fullmatch(os.fspath(db).strip()):
        return _parse_postgres(url[1])
    if _LOOKS_LIKE_URL.search(os.fspath(db)):
        raise InputError(f"db must be the path of a SQLite file, or a string such as {_FORM}")
    return Path(db)


def address_of(db: Database) -> Address:
    """Parse `db`, and make a path absolute."""
    address = as_given(db)
    return address.expanduser().resolve() if isinstance(address, Path) else address


def in_full(address: Address) -> str:
    """Return the address with its passwords, for another process that must open the database."""
    return address.whole if isinstance(address, PostgresUrl) else str(address)


def beside(address: Address, name: str) -> Path:
    """Return the path for a file about the database's runs, such as a report."""
    return address.with_name(name) if isinstance(address, Path) else Path(OWN_FOLDER, name)


def lanes_of(address: Address, run_id: str) -> Path:
    """Return the folder that holds the output of a watched run's lanes."""
    name = address.name if isinstance(address, Path) else "postgres"
    return beside(address, f"{name}-lanes").absolute() / run_id


def _parse_postgres(rest: str) -> PostgresUrl:
    login, _, place = rest.rpartition("@")
    user, _, password = login.partition(":")
    where, _, query = place.partition("?")
    settings = [setting.partition("=") for setting in query.split("&") if setting]
    # libpq would misread a part of such a password as another field, and print it.
    if re.search("[@/]", login) or "?" in user or not all(equals for _, equals, _ in settings):
        raise InputError("in the URL of a database, write a value's @ as %40, / as %2F, & as %26")
    for host in where.partition("/")[0].split(","):
        if not _HOST.fullmatch(host):
            raise InputError(f"db must have the form {_FORM}")
    secret = [setting for setting in settings if unquote(setting[0]).lower() in _SECRET_SETTINGS]
    query = "&".join("".join(setting) for setting in settings if setting not in secret)
    shown = f"postgresql://{user}{'@' * bool(user)}{where}?{query}".removesuffix("?")
    typed = [each for each in (password, *(value for *_, value in secret)) if each]
    return PostgresUrl(shown, f"postgresql://{rest}", (*typed, *map(unquote, typed)))
