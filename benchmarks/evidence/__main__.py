"""Measure how many small bugs a model fixes, with handrail's checks and without.

The keys are read from EVIDENCE_API_KEY and EVIDENCE_CHEAP_API_KEY. A local server needs none.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.evidence.arms import Experiment, Unfinished, digest
from benchmarks.evidence.bugs import BUGS
from benchmarks.evidence.metering import metering
from benchmarks.evidence.model import Model
from benchmarks.evidence.report import rendered
from handrail import InputError

_KEPT = Path(__file__).parents[2] / ".services/evidence"
_NO_KEY = "no-key-was-given"


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    strong, cheap = _models(options)
    bugs = [bug for bug in BUGS.values() if bug.name in options.only]
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    metered = folder / f"metering-{digest(strong, bugs[0])}.json"
    try:
        # This part is short, so it goes first: it finds a wrong address or key at once.
        if not metered.exists():
            metered.write_text(json.dumps(metering(strong, bugs[0])))
        arms = Experiment(bugs, folder, options.lanes).arms(strong, cheap)
    except (Unfinished, InputError) as error:
        sys.exit(str(error))
    given = {"strong": strong, "cheap": cheap, "metering": json.loads(metered.read_text())}
    print(rendered("figures.md", arms, **given), end="")
    if options.page:
        options.page.write_text(rendered("page.md", arms, **given))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evidence", description=__doc__)
    add = parser.add_argument
    add("--url", required=True, help="the strong model's base URL, which usually ends in /v1")
    add("--model", required=True, help="the strong model's name")
    add("--cheap-model", help="the name of a model that escalates to the strong one")
    add("--cheap-url", help="its base URL, if that is not the strong model's")
    add("--temperature", type=float, default=Model.temperature, help="default: %(default)s")
    add("--max-tokens", type=int, default=Model.max_tokens, help="of a reply; default: %(default)s")
    add("--seed", type=int, default=Model.seed, help="another seed gives another sample")
    add("--lanes", type=int, default=1, help="how many calls to make at once")
    add("--only", nargs="+", choices=BUGS, default=BUGS, metavar="BUG", help="only these bugs")
    add("--folder", type=Path, default=_KEPT, help="where the runs are stored, and resume from")
    add("--page", type=Path, help="also write the whole page to this file")
    return parser


def _models(options: argparse.Namespace) -> tuple[Model, Model | None]:
    key = os.environ.get("EVIDENCE_API_KEY") or _NO_KEY
    sampling = options.temperature, options.max_tokens, options.seed
    strong = Model(options.model, options.url, key, *sampling)
    if not options.cheap_model:
        if options.cheap_url:
            sys.exit(f"--cheap-url {options.cheap_url} names no model. Give --cheap-model too.")
        return strong, None
    url = options.cheap_url or strong.url
    # A key is sent only to the address that it was given for.
    key = os.environ.get("EVIDENCE_CHEAP_API_KEY") or (key if url == strong.url else _NO_KEY)
    return strong, replace(strong, name=options.cheap_model, url=url, key=key)


if __name__ == "__main__":
    main()
