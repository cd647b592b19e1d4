"""What a corpus is written in: its scripts, and the marks that matter in Arabic."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping

import numpy as np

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
_STEP = 1 << 18  # Bytes at a time, so that the arrays stay in the processor's cache


def count_characters(data: bytes) -> dict[int, int]:
    """Return code point -> count for valid UTF-8.

    Counting ASCII in full would take longer than encoding it, so its letters all count as `a`
    and the rest of it as spaces.
    """
    raw = np.frombuffer(data, np.uint8)
    letters = below = 0
    pairs = np.zeros(1 << 13, np.int64)
    longer = [np.empty(0, np.intp)]
    for at in range(0, len(raw), _STEP):
        part, rest = raw[at : at + _STEP], raw[at + 1 :]
        below += int(np.count_nonzero(part < 0x80))
        letters += int(np.count_nonzero((part | 0x20) - ord("a") < 26))
        if (leads := np.flatnonzero(part - 0xC0 < 0x20)).size:
            points = (part.take(leads) & 0x1F).astype(np.uint16) << 6 | rest.take(leads) & 0x3F
            pairs += np.bincount(points, minlength=len(pairs))
        longer.append(np.flatnonzero(part >= 0xE0) + at)
    leads = np.concatenate(longer)
    first, *more = (raw.take(leads + n, mode="clip").astype(np.int32) for n in range(4))
    three = (first & 0x0F) << 12 | (more[0] & 0x3F) << 6 | more[1] & 0x3F
    wide, counts = np.unique(
        np.where(first < 0xF0, three, three << 6 | more[2] & 0x3F), return_counts=True
    )
    found = {ord("a"): letters, ord(" "): below - letters}
    found.update(zip(np.flatnonzero(pairs).tolist(), pairs[pairs > 0].tolist(), strict=True))
    found.update(zip(wide.tolist(), counts.tolist(), strict=True))
    return found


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
