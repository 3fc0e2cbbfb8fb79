"""The files that help in writing a spec."""

import shlex
from pathlib import Path

from handrail.errors import InputError
from handrail.store.files import write_new

_SHIPPED = Path(__file__).parents[1] / "spec"


def init(path: Path) -> int:
    path = path / "handrail.toml" if path.is_dir() else path
    if path.suffix.lower() != ".toml":
        raise InputError(f"the starter is TOML, so its name must end in .toml, and {path} does not")
    try:
        write_new(path, (_SHIPPED / "starter.toml").read_bytes())
    except FileExistsError:
        raise InputError(f"{path} exists already, and is left as it is") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    print(f"Wrote {path}. To see what it would do: handrail plan {shlex.quote(str(path))}")
    return 0


def schema() -> int:
    print((_SHIPPED / "schema.json").read_text(encoding="utf-8"), end="")
    return 0
