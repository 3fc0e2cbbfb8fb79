"""The bound on a request's input is never below what a subword tokenizer counts."""

import re
from functools import cache

from hypothesis import given, strategies as st

from handrail.calls.bounds import History, Input
from handrail.calls.protocols import Outcome, Terms

OVERHEAD = 8
# Like real tokenizers, it first splits the text by the kind of character, and joins no two parts.
PART = re.compile(r" ?[^\W\d_]+| ?\d{1,3}| ?(?:[^\w\s]|_)+|\s+(?!\S)|\s+")
VOCABULARY = {" owl", "owl", " hunt", "ing", " the", "night", "123", "  ", "    ", "()", "==", "龍"}
PIECES = st.sampled_from([*sorted(VOCABULARY), *" \n_.,sx7é🦉"])
TEXTS = st.lists(st.tuples(PIECES, st.sampled_from([1, 1, 1, 2, 30])), max_size=40).map(
    lambda pieces: [piece * times for piece, times in pieces]
)


def count(text):
    return sum(map(tokens_in, PART.findall(text))) + OVERHEAD


@cache
def tokens_in(part):
    """Takes the longest known token at each place, or else one token for each byte."""
    tokens = 0
    while part:
        known = max((each for each in VOCABULARY if part.startswith(each)), key=len, default="")
        tokens += 1 if known else len(part[0].encode())
        part = part[len(known) or 1 :]
    return tokens


def request(text):
    return Input(Terms("model", text, OVERHEAD))


def after(*texts, added=0):
    history = History()
    for text in texts:
        counts = {"input_tokens": count(text) + added, "output_tokens": 1}
        history.add(request(text), Outcome(counts), "turn", "role")
    return history


@given(st.data(), st.sampled_from(["", "the owl is hunting. " * 600]), TEXTS)
def test_no_bound_is_too_low_however_the_text_is_changed(data, opening, pieces):
    texts = [opening + "".join(pieces)]
    for _ in range(3):
        start = data.draw(st.integers(0, len(pieces)))
        end = data.draw(st.integers(start, len(pieces)))
        pieces = [*pieces[:start], *data.draw(TEXTS), *pieces[end:]]
        history, text = after(*texts), opening + "".join(pieces)
        assert history.input_bound(request(text), None) >= count(text)
        assert history.tight_bound(request(text), "turn") >= count(text)
        assert history.tight_bound(request(text), "another turn") >= count(text)
        texts.append(text)


@given(TEXTS, TEXTS)
def test_a_conversation_that_grows_is_bounded_by_little_more_than_its_new_bytes(old, new):
    old, new = "".join(old) + " owl", " " + "".join(new)
    bound = after(old).tight_bound(request(old + new), "turn")
    assert count(old + new) <= bound <= count(old) + len(new.encode()) + 16


def test_what_a_server_adds_to_each_request_is_learned():
    assert after("x", added=500).input_bound(request("sss"), None) >= count("sss") + 500
