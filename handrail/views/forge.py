"""Text for a forge, such as GitHub or GitLab, which obeys keywords in commits and pull requests."""

import re

_KEYWORD = r"\b(?:clos(?:e[sd]?|ing)|fix(?:e[sd]|ing)?|resolv(?:e[sd]?|ing)|implement(?:s|ed|ing)?)"
_REFERENCE = r"[\w./-]*[#!]\d+|gh-\d+|\[issue:\d+\]|https?://\S+"
# A text's start counts too, since a commit's subject begins with an id such as `fix`.
_CLOSES = re.compile(
    rf"(?:\A(?!https?:)[\s:]*+|{_KEYWORD}[\s:]++(?:issues?\s++)?)({_REFERENCE})", re.IGNORECASE
)
_SKIPS_CI = re.compile(r"\[((?:skip|no)[ _-](?:ci|actions)|(?:ci|actions)[ _-]skip)\]", re.I)
_TRAILER = re.compile(r"^(?=[ \t]*+(?:handrail-\w+|[\w-]+-by|skip-checks):)", re.I | re.MULTILINE)
_CONTEXT_CHARACTERS = 200


def without_keywords(text: str, before: str = "") -> str:
    """Return the text so that it closes no issue, skips no CI run and adds no trailer to a commit.

    The words stay: `Fixes #7` becomes `Fixes (#7)`. `before` is the text that it will follow.
    """
    before = before[-_CONTEXT_CHARACTERS:]

    def in_brackets(found: re.Match[str]) -> str:
        if found.end() <= len(before):
            return found[0]
        start = max(found.start(1), len(before))
        return f"{found.string[found.start() : start]}({found.string[start : found.end()]})"

    text = _CLOSES.sub(in_brackets, before + text)[len(before) :]
    return _TRAILER.sub("> ", _SKIPS_CI.sub(r"(\1)", text))
