"""A role's skill: a name, the path of a `SKILL.md`, or a table."""

from pathlib import Path

from handrail.errors import InputError
from handrail.spec.formats import text_of
from handrail.spec.schema import SkillSpec

MAX_BYTES = 1_000_000


def read_skill(given: SkillSpec | str, folder: Path) -> SkillSpec | None:
    """As its name and its text, so that the run needs the file no more."""
    if isinstance(given, str):
        is_path = "/" in given or given.lower().endswith(".md")
        given = SkillSpec(source=given) if is_path else SkillSpec(name=given)
    name, text = given.required_skill or given.name or given.skill_name, given.text
    if source := given.source or given.path or given.worker_skill_source:
        file = folder / Path(source).expanduser()
        file = file / "SKILL.md" if file.is_dir() else file
        text = text_of(file, "a skill", MAX_BYTES)
        name = name or (file.parent.resolve().name if file.stem.upper() == "SKILL" else file.stem)
    if text and not name:
        raise InputError("a skill needs a name, as required_skill")
    return SkillSpec(name=name, text=text) if name else None
