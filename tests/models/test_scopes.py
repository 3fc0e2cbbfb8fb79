import pytest
from hypothesis import given, settings, strategies as st

from handrail import Task
from handrail.models.globs import GlobIndex, covers, overlap, overlapping_pairs


@pytest.mark.parametrize(
    ("glob", "inside", "outside"),
    [
        ("README.md", "README.md", "docs/README.md"),
        ("./src/a.py", "src/a.py", "src/a.pyc"),
        ("src", "src/deep/a.py", "src2/a.py"),
        ("src/", "src/a.py", "lib/src/a.py"),
        ("src/*", "src/deep/a.py", "a.py"),
        ("src/**", "src/.hidden", "src/../secret"),
        ("*.py", "a.py", "src/a.py"),
        ("**/*.py", "a.py", "a.py/b.txt"),
        ("src/**/test_?.py", "src/x/y/test_a.py", "src/test_ab.py"),
        ("app/[id]/page.tsx", "app/[id]/page.tsx", "app/x/page.tsx"),
        ("src/a.py", "src/a.py", "**"),
        ("my notes/é.txt", "my notes/é.txt", "My notes/é.txt"),
    ],
)
def test_globs_start_at_the_root(glob, inside, outside):
    assert covers([glob], inside)
    assert not covers([glob], outside)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("src/**", "src/a.py", True),
        ("src", "src/a.py", True),
        (".", "src/a.py", True),
        ("src/a*.py", "src/*b.py", True),
        ("src/a.py", "src/b.py", False),
        ("src/**", "docs/**", False),
        ("**/*.py", "**/*.md", False),
        ("src/a*", "src/b*", False),
    ],
)
def test_overlap(one, other, expected):
    assert overlap([one], [other]) == overlap([other], [one]) == expected


def joined(names):
    return st.lists(st.sampled_from(names), min_size=1, max_size=3).map("/".join)


globs = joined(["a", "ab", "b", "*", "**", "a*", "*b", "?", "[ab]", "[ab]b"])


@settings(max_examples=500)
@given(globs, globs, joined(["a", "ab", "b", "[ab]"]))
def test_two_globs_that_cover_one_path_always_overlap(one, other, path):
    assert overlap([one], [other]) or not (covers([one], path) and covers([other], path))


@settings(max_examples=300)
@given(st.lists(globs, max_size=40), globs, joined(["a", "ab", "b", "[ab]", "*", "ba"]))
def test_an_index_gives_what_comparing_each_glob_would(many, one, path):
    index, different = GlobIndex(many), list(dict.fromkeys(many))
    assert index.overlapping([one]) == [glob for glob in different if overlap([one], [glob])]
    assert [*index.covering(path)] == [glob for glob in different if covers([glob], path)]


def test_a_list_that_has_changed_is_read_again():
    many = [f"src/{number}" for number in range(20)]
    assert covers(many, "src/3")
    many[3] = "docs"
    assert covers(many, "docs/a") and not covers(many, "src/3")


def test_globs_of_one_scope_alone_are_no_pair():
    scopes = [["src", "src/a.py", "docs/a.md"], ["docs"]]
    assert [*overlapping_pairs(scopes)] == [("docs/a.md", "docs")]


@pytest.mark.parametrize(
    "glob", ["../x", "src/../../x", "/etc/passwd", "!src", "{a,b}.py", "src\\a.py", " "]
)
def test_a_glob_that_could_mislead_is_refused(glob):
    with pytest.raises(ValueError, match="writes"):
        Task(id="t", writes=[glob])
