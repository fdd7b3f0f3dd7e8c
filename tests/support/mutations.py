"""Strategies that damage good samples a little. Random input would fail a parser's first check, and test no more."""

import contextlib
import copy
import math
import re
from functools import reduce

from hypothesis import example, given, settings
from hypothesis import strategies as st

NUMBERS = [0, -1, 1, 2, 255, 2**31, 2**63, -(2**63) - 1, 10**400, 0.5, 1e-9, 1e18, 1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "1", "1.1", "n1", "../x", "\0", "\n", "\x1b[2J", "\ud800", "٣", "²", "%s{0}", "'\"", "9" * 5000]
SCALARS = st.sampled_from([None, True, False, *NUMBERS, *TEXTS]) | st.text(max_size=5)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.sampled_from(TEXTS), SCALARS, max_size=1)
PIECES = [*TEXTS, "9" * 400, "N/A", "-", ":", ".", ",", "+", "<", ">", "&"]


def fewer(test):
    """Try a fifth as many inputs, for a test that works on a disk."""
    return settings(max_examples=settings().max_examples // 5)(test)


@st.composite
def damaged_json(draw, samples):
    """Draw one of the samples, with up to two of its values, at any depth, replaced or removed."""
    sample = copy.deepcopy(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(0, 2))):
        if places := list(_places(sample)):
            holder, key = places[draw(st.integers(0, len(places) - 1))]
            if draw(st.integers(0, 9)) == 9:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(draw(_like(holder[key]) | VALUES))
    return sample


@st.composite
def damaged_text(draw, samples):
    """Draw one of the samples, with up to three words or signs replaced, removed or repeated. It may be cut short."""
    words = re.findall(r"(?s)[0-9]+|[^\W\d]+|.", draw(st.sampled_from(samples)))
    numbers = [place for place, word in enumerate(words) if word.isdigit()]
    places = st.integers(0, len(words) - 1)
    for place in draw(st.lists(st.sampled_from(numbers) | places if numbers else places, max_size=3)):
        words[place] = draw(st.sampled_from([*PIECES, words[place] * 2]) | st.integers(0, 99999).map(str))
    return "".join(words[: draw(places)] if draw(st.integers(0, 9)) == 9 else words)


def sound_and(damage, samples):
    """Run a test on every sample as it is, and then on damaged ones."""
    return lambda test: reduce(lambda it, each: example(each)(it), samples, given(damage(list(samples)))(test))


def refusable(value, samples, *errors):
    """Only what is damaged may be refused. Otherwise a parser that refused everything would pass."""
    return contextlib.nullcontext() if value in samples else contextlib.suppress(*errors)


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _like(value):
    """Return a strategy for values of the same type, which pass a parser's first checks."""
    return st.sampled_from(TEXTS if isinstance(value, str) else NUMBERS)


def as_typed(text):
    """Return what a command line can hold of this text: no NUL, and only the surrogates that stand for bytes."""
    return text.replace("\0", "").replace("\ud800", "\udcff")


def words_of(line):
    return as_typed(line).split(" ")
