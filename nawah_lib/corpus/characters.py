"""What a corpus is written in: its scripts, and the marks that matter in Arabic."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping

MARKS = {
    "vowel_marks": re.compile("[\u064b-\u0652\u0670]"),
    "tatweel": re.compile("\u0640"),
    "presentation_forms": re.compile("[\ufb50-\ufdff\ufe70-\ufefc]"),
    "direction_marks": re.compile("[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]"),
}
# Names that say which script to expect, alone or as a part, such as `en-news` or `urd_Arab`.
_SCRIPTS = {
    **dict.fromkeys(["ar", "ara", "arb", "arab", "arabic"], "Arabic"),
    **dict.fromkeys(["en", "eng", "english", "latn"], "Latin"),
}
_HAN = ("CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC")


def _script(letter: str) -> str:
    """Return the script of a letter, which is the first word of its plain form's name."""
    plain = next((c for c in unicodedata.normalize("NFKC", letter) if c.isalpha()), letter)
    word = unicodedata.name(plain, "Unknown").split()[0]
    return "CJK" if word in _HAN else word.title()


def describe_characters(counts: Mapping[int, int], language: str) -> dict[str, str | float]:
    """Return a language's `script`, and shares from 0 to 1.

    `wrong_script` is a share of the letters, and each of `MARKS` a share of all characters.
    The script is the one that the language's name implies, or else the commonest.
    """
    scripts: Counter[str] = Counter()
    marks = dict.fromkeys(MARKS, 0)
    for point, count in sorted(counts.items()):
        if chr(point).isalpha():
            scripts[_script(chr(point))] += count
        for name, pattern in MARKS.items():
            marks[name] += count if pattern.match(chr(point)) else 0
    implied = [_SCRIPTS.get(part) for part in re.split(r"[\W_]+", language.lower())]
    script = [*filter(None, reversed(implied)), *dict(scripts.most_common(1)), "Latin"][0]
    return {
        "script": script,
        "wrong_script": (scripts.total() - scripts[script]) / max(scripts.total(), 1),
        **{name: count / max(sum(counts.values()), 1) for name, count in marks.items()},
    }
