"""Add what is new to the record of the public surface. Nothing is ever taken out of it."""

from contextlib import chdir
from tempfile import TemporaryDirectory

from tests.surface.facts import RECORD, facts

if __name__ == "__main__":
    with TemporaryDirectory() as folder, chdir(folder):
        lines = {*RECORD.read_text().splitlines(), *facts()}
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))
