"""Real prose, real code and dense text. The same seed gives the same text."""

import base64
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

_MODULES = ("argparse", "inspect", "tarfile", "typing", "pydoc", "doctest", "mailbox", "difflib")


def prose(size: int, seed: object) -> str:
    """Return a passage of Python's language reference."""
    return _passage(_reference(), size, seed)


def code(size: int, seed: object) -> str:
    """Return a passage of Python's standard library."""
    return _passage(_library(), size, seed)


def dense(size: int, seed: object) -> str:
    """Return base64, or rare Chinese characters, which take nearly a token for each byte."""
    random = Random(str(seed))
    if random.random() < 0.25:
        return base64.b64encode(random.randbytes(size * 3 // 4)).decode()
    return "".join(chr(random.randrange(0x20000, 0x2A6DF)) for _ in range(size // 4))


def mixed(size: int, seed: object) -> str:
    return Random(f"kind {seed}").choice((prose, code, dense))(size, seed)


TEXTS = {"mixed": mixed, "dense": dense}


def _passage(text: str, size: int, seed: object) -> str:
    start = Random(str(seed)).randrange(len(text) - size)
    return text[start : start + size]


@cache
def _reference() -> str:
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    return "\n".join(dict.fromkeys(each for each in paragraphs if each.endswith(".")))


@cache
def _library() -> str:
    folder = Path(sysconfig.get_path("stdlib"))
    return "".join((folder / f"{name}.py").read_text() for name in _MODULES)
