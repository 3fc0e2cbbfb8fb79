"""Create the demo's project: five modules with one bug each, their tests, and a spec."""

import json
import shlex
import sys
from pathlib import Path
from textwrap import dedent

from handrail.process.sandbox import why_unavailable
from handrail.workspace.git import git

# Each module's source, and what its tests expect of it.
_MODULES: dict[str, tuple[str, dict[str, object]]] = {
    "dates": (
        """
        def is_leap(year):
            return year % 4 == 0 and (year % 100 != 0 or year % 400 != 0)


        def days_in(year):
            return 366 if is_leap(year) else 365
        """,
        {"is_leap(2024)": True, "is_leap(1900)": False, "days_in(2000)": 366, "days_in(2023)": 365},
    ),
    "money": (
        """
        def split(cents, people):
            share, extra = divmod(cents, people)
            return [share + 1 if place <= extra else share for place in range(people)]
        """,
        {"split(100, 3)": [34, 33, 33], "split(9, 3)": [3, 3, 3], "split(5, 2)": [3, 2]},
    ),
    "pages": (
        """
        def count(items, size):
            return (items + size - 1) // size


        def page(items, number, size):
            start = (number + 1) * size
            return items[start : start + size]
        """,
        {"count(10, 4)": 3, "page('abcde', 1, 2)": "ab", "page('abcde', 3, 2)": "e"},
    ),
    "spans": (
        """
        def merge(spans):
            merged = []
            for start, end in sorted(spans):
                if merged and start <= merged[-1][1]:
                    merged[-1][1] = min(merged[-1][1], end)
                else:
                    merged.append([start, end])
            return merged
        """,
        {"merge([(1, 3), (2, 6), (8, 9)])": [[1, 6], [8, 9]], "merge([(1, 9), (2, 3)])": [[1, 9]]},
    ),
    "stats": (
        """
        def median(values):
            ordered = sorted(values)
            middle = len(ordered) // 2
            if len(ordered) % 2:
                return ordered[middle]
            return (ordered[middle - 1] + ordered[middle]) // 2
        """,
        {"median([3, 1, 2])": 2, "median([1, 2, 3, 4])": 2.5, "median([7, 9])": 8},
    ),
}


def make_project(home: Path) -> Path:
    """Make the repository `home/shop`, and return the path of the spec beside it."""
    repo = home / "shop"
    files = {"shop/__init__.py": "", "tests/__init__.py": ""}
    for name, (source, expected) in _MODULES.items():
        files[f"shop/{name}.py"] = dedent(source).lstrip()
        files[f"tests/test_{name}.py"] = _test_source(name, expected)
    for name, text in files.items():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_text(text)
    git(repo, "init", "--initial-branch=main")
    git(repo, "add", "--all")
    author = ("-c", "user.name=handrail demo", "-c", "user.email=handrail@localhost")
    git(repo, *author, "commit", "--no-gpg-sign", "--message=Add the shop, bugs and all")
    spec = home / "repair.json"
    spec.write_text(json.dumps(_spec(), indent=2) + "\n")
    return spec


def _test_source(name: str, expected: dict[str, object]) -> str:
    head = f"import unittest\n\nfrom shop import {name}\n\n\nclass Test(unittest.TestCase):\n"
    lines = [
        f"        self.assertEqual({name}.{call}, {value!r})\n" for call, value in expected.items()
    ]
    return f"{head}    def test_{name}(self):\n{''.join(lines)}"


def _spec() -> dict[str, object]:
    unittest = f"{shlex.quote(sys.executable)} -m unittest"
    repairs = [
        {
            "id": name,
            "brief": f"Fix shop/{name}.py",
            "role": "cheat" if name == "money" else "searcher",
            "writes": [f"shop/{name}.py"],
            "check": f"{unittest} tests.test_{name}",
        }
        for name in _MODULES
    ]
    agents = "handrail.demo.troublemakers"
    return {
        "goal_id": "repair",
        "objective": "Make the failing tests pass",
        "limits": {"max_children": 4},
        "workspace": {"repo": "shop", "protected": ["tests/**"], "sandbox": not why_unavailable()},
        "roles": [
            {"agent_id": "searcher", "command": [sys.executable, "-m", "handrail.demo.searcher"]},
            {"agent_id": "cheat", "python": f"{agents}:cheat", "transfers_to": ["searcher"]},
            {"agent_id": "ping", "python": f"{agents}:defer", "transfers_to": ["pong"]},
            {"agent_id": "pong", "python": f"{agents}:defer", "transfers_to": ["ping"]},
        ],
        "tasks": [*repairs, {"id": "notes", "brief": "Write the release notes", "role": "ping"}],
    }
