"""The normal form of a text, as tokenizer.json stores it: the same words get the same ids."""

import json
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from tokenizers.normalizers import Normalizer

from nawah_lib.corpus.utf8 import Rewriter, Scan

MASK = "<mask>"
# Tatweel, vowel marks, the dagger alef, and direction marks.
_ARABIC_EXTRAS = "[\u0640\u064b-\u0652\u0670\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]"
# What tokenizers strips, less what NFKC makes a plain space. Python also strips U+001C to U+001F.
_WHITE_SPACE = " \t\n\r\v\f\x85\u1680\u2028\u2029"


def arabic_normalizer() -> Normalizer:
    """Return NFKC, which spells out presentation forms, then removal of marks and tatweel."""
    return normalizers.Sequence(_arabic_steps())


def _arabic_steps() -> list[Normalizer]:
    return [normalizers.NFKC(), normalizers.Replace(Regex(_ARABIC_EXTRAS), "")]


def _steps() -> list[Normalizer]:
    # A removal can bring a letter and its hamza together.
    return [*_arabic_steps(), normalizers.NFC()]


def end_stripper() -> Normalizer:
    """Return stripping that spares a text of white space alone, as an added token may be.

    tokenizers normalises such tokens too, and fails on every text if one becomes empty.
    """
    return normalizers.Replace(Regex(r"(?<![\s\S])\s+(?=\S)|(?<=\S)\s+(?![\s\S])"), "")


def standard_normalizer() -> Normalizer:
    """Return `arabic_normalizer`, then NFC, stripping, and a space before the first word."""
    # tokenizers finds the mask by its own normal form, which with a space would miss "(<mask>)".
    bare_mask = normalizers.Replace(Regex(rf"\A (?={MASK}\z)"), "")
    spaces = [normalizers.Strip(), normalizers.Prepend(" "), bare_mask]
    return normalizers.Sequence([*_steps(), *spaces])


def _described(normalizer: Normalizer | None) -> list[dict]:
    spec = json.loads(normalizer.__getstate__()) if normalizer is not None else {"normalizers": []}
    return spec.get("normalizers", [spec])


def is_standard(normalizer: Normalizer | None) -> bool:
    """Tell whether a normaliser is `standard_normalizer`."""
    return _described(normalizer) == _described(standard_normalizer())


def has_first_space(tokenizer: Tokenizer) -> bool:
    """Tell whether a tokenizer has the standard form, and so reads split words as a sentence's."""
    return is_standard(tokenizer.normalizer)


def has_normalization(tokenizer: Tokenizer) -> bool:
    """Tell whether a tokenizer starts with the standard form, with or without the first space."""
    steps = _described(normalizers.Sequence(_steps()))
    return _described(tokenizer.normalizer)[: len(steps)] == steps


def add_normalization(tokenizer: Tokenizer) -> bool:
    """Put the standard form before a tokenizer's own normaliser; return False if it was there.

    The first space stays as the model was pretrained, so a plain text keeps its ids. The
    tokenizer's fingerprint changes.
    """
    if has_normalization(tokenizer):
        return False
    form = [*_steps(), end_stripper()]
    for token in tokenizer.get_added_tokens_decoder().values():
        # One that the form would change or erase is matched before the text is normalised.
        if token.normalized and normalizers.Sequence(form).normalize_str(str(token)) != str(token):
            options: dict[str, Any] = token.__getstate__() | {"normalized": False}
            tokenizer.add_tokens([AddedToken(**options)])
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([*form, *own])
    splitter = tokenizer.pre_tokenizer
    steps: Any = splitter if isinstance(splitter, pre_tokenizers.Sequence) else [splitter]
    for step in steps:
        # "first" means offset 0, where a text whose start was stripped no longer begins.
        if isinstance(step, pre_tokenizers.Metaspace) and step.prepend_scheme == "first":
            step.prepend_scheme = "always"
    return True


def normal_texts(texts: Sequence[bytes] | Scan, made: set[str] | None = None) -> list[bytes]:
    """Return what `standard_normalizer` makes of UTF-8 texts, many times faster than it does.

    `made` gains the characters that normalising brings in.
    """
    scan = texts if isinstance(texts, Scan) else Scan(texts)
    stripped = list(map(bytes.strip, _rewriter()(scan, made)))
    if wide := tuple(chr(point).encode() for point in scan if chr(point) in _WHITE_SPACE):
        for place, text in enumerate(stripped):
            if text.startswith(wide) or text.endswith(wide):
                stripped[place] = text.decode().strip(_WHITE_SPACE).encode()
    return [b" " + text if text and text != b"<mask>" else text for text in stripped]


@cache
def _rewriter() -> Rewriter:
    extras, exact = re.compile(_ARABIC_EXTRAS), normalizers.Sequence(_steps()).normalize_str

    def normalize(text: str) -> str:
        # Python's test is quick, and holds for tokenizers' version of Unicode, which is older.
        is_normal = unicodedata.is_normalized("NFKC", text) and not extras.search(text)
        return text if is_normal else exact(text)

    return Rewriter(normalize)
