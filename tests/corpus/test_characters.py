import re
from collections import Counter

import numpy as np
import pytest

from nawah_lib.corpus.characters import describe_characters
from nawah_lib.corpus.utf8 import Scan


def test_counts_equal_pythons_for_characters_of_every_width():
    rng = np.random.default_rng(0)
    edges = [0, 0x80, 0x800, 0xD800, 0xE000, 0x10000, 0x110000]
    points = [rng.integers(edges[n], edges[n + 1], 30_000) for n in (0, 1, 2, 4, 5)]
    text = "".join(map(chr, rng.permutation(np.concatenate(points))))
    lumped = (c if not c.isascii() else "a" if c.isalpha() else " " for c in text)
    lumped = re.sub("[\u0621-\u063f\u0641-\u064a]", "ا", "".join(lumped))
    assert Scan([text.encode()]).counts() == Counter(map(ord, lumped))


def test_shares_of_a_text_counted_by_hand():
    text = "كَتَب\u0640\u0640\u0640 \ufefb\u200f ab 12"  # 17 characters; tatweel is a letter
    assert describe_characters(Scan([text.encode()]).counts(), "ar") == pytest.approx(
        {
            "script": "Arabic",
            "wrong_script": 2 / 9,
            "vowel_marks": 2 / 17,
            "tatweel": 3 / 17,
            "presentation_forms": 1 / 17,
            "direction_marks": 1 / 17,
        }
    )


@pytest.mark.parametrize(
    ("language", "text", "script", "wrong"),
    [
        ("ar", "all Latin", "Arabic", 1),
        ("en-news", "كتاب word", "Latin", 0.5),
        ("ar_Latn", "kitab", "Latin", 0),
        ("ru", "мир a", "Cyrillic", 0.25),
        ("ja", "日本のカ", "CJK", 0),
        ("fr", "123", "Latin", 0),
    ],
)
def test_the_script_is_the_names_or_else_the_commonest(language, text, script, wrong):
    found = describe_characters(Scan([text.encode()]).counts(), language)
    assert (found["script"], found["wrong_script"]) == (script, wrong)
