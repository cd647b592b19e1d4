"""The normal form of a text, as tokenizer.json stores it: the same words get the same ids."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from tokenizers.normalizers import Normalizer

from nawah_lib.corpus.characters import count_characters
from nawah_lib.tokenizer.sampling import passages

MASK = "<mask>"
# Tatweel, vowel marks, the dagger alef, and direction marks.
_ARABIC_EXTRAS = "[\u0640\u064b-\u0652\u0670\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]"
# What tokenizers strips, less what NFKC makes a plain space. Python also strips U+001C to U+001F.
_WHITE_SPACE = " \t\n\r\v\f\x85\u1680\u2028\u2029"
_JAMO = re.compile("[\u1160-\u11ff]")  # The letters that compose with the one before
_GAP = b"\xff"  # UTF-8 never has this byte.
_STEP = 1 << 17  # Bytes at a time, so that the arrays stay in the processor's cache


def arabic_normalizer() -> Normalizer:
    """Return NFKC, which spells out presentation forms, then removal of marks and tatweel."""
    return normalizers.Sequence(_arabic_steps())


def _arabic_steps() -> list[Normalizer]:
    return [normalizers.NFKC(), normalizers.Replace(Regex(_ARABIC_EXTRAS), "")]


def _steps() -> list[Normalizer]:
    # A removal can bring a letter and its hamza together, or leave a space at an end.
    return [*_arabic_steps(), normalizers.NFC(), normalizers.Strip()]


def standard_normalizer() -> Normalizer:
    """Return `arabic_normalizer`, then NFC, stripping, and a space before the first word."""
    # tokenizers finds the mask by its own normal form, which with a space would miss "(<mask>)".
    bare_mask = normalizers.Replace(Regex(rf"\A (?={MASK}\z)"), "")
    return normalizers.Sequence([*_steps(), normalizers.Prepend(" "), bare_mask])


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
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([*_steps(), *own])
    splitter = tokenizer.pre_tokenizer
    steps: Any = splitter if isinstance(splitter, pre_tokenizers.Sequence) else [splitter]
    for step in steps:
        # "first" means offset 0, where a text whose start was stripped no longer begins.
        if isinstance(step, pre_tokenizers.Metaspace) and step.prepend_scheme == "first":
            step.prepend_scheme = "always"
    return True


def normal_texts(
    texts: Sequence[bytes], code_points: Iterable[int] | None = None
) -> tuple[list[bytes], set[int]]:
    """Return what `standard_normalizer` makes of UTF-8 texts, many times faster than it does.

    The standard form is NFC of the characters' own forms, so one pass over the bytes replaces the
    few that change, and only a text with a combining character is composed. Also returns code
    points that include the result's beyond ASCII. Giving the texts' own saves a pass.
    """
    points = set(count_characters(b"".join(texts)) if code_points is None else code_points)
    forms = {chr(point): _form(point) for point in sorted(points) if point >= 0x80}
    special = {one: form for one, form in forms.items() if form != one or _joins(form)}
    points.update(map(ord, "".join(special.values())))
    if special:
        edits, steps = _Edits(special), np.cumsum([*map(len, texts)]) // _STEP
        bounds = pairwise([*np.unique(steps, return_index=True)[1], len(texts)])
        texts = [text for start, end in bounds for text in edits.apply(texts[start:end], points)]
    bare = (b"", MASK.encode())
    return [text if text in bare else b" " + text for text in map(bytes.strip, texts)], points


@cache
def _form(point: int) -> str:
    return _arabic_form()(chr(point))


@cache
def _arabic_form() -> Callable[[str], str]:
    return arabic_normalizer().normalize_str


@cache
def _joins(form: str) -> bool:
    """Tell whether a character's form may be composed or reordered, or stripped unlike ASCII."""
    return any(
        unicodedata.category(one) in ("Mn", "Mc", "Cn")
        or _JAMO.match(one)
        or one in _WHITE_SPACE[6:]
        for one in form
    )


def _composed(text: str, points: set[int]) -> str:
    # Python's test is quick, and holds for tokenizers' version of Unicode, which is older.
    if unicodedata.is_normalized("NFC", text):
        return text
    compose = normalizers.NFC().normalize_str
    words = text.split(" ")
    for place, word in enumerate(words):
        if not unicodedata.is_normalized("NFC", word):
            words[place] = compose(word)
            points.update(map(ord, words[place]))
    return " ".join(words)


class _Edits:
    """Puts forms in place of some characters, which are sorted and not ASCII."""

    def __init__(self, forms: dict[str, str]) -> None:
        self._pairs = [(one.encode(), form.encode()) for one, form in forms.items()]
        self._opens = np.zeros(1 << 16, bool)  # By a character's first two bytes
        self._opens[[int.from_bytes(old[:2], "little") for old, _ in self._pairs]] = True
        self._keys = np.array([int.from_bytes(old.ljust(4, b"\0")) for old, _ in self._pairs])
        self._sizes = np.array([len(old) for old, _ in self._pairs])
        self._longer = np.array([len(new) > len(old) for old, new in self._pairs])
        self._joins = np.array([*map(_joins, forms.values())])
        fitted = (min(new, old, key=len).ljust(4, _GAP) for old, new in self._pairs)
        self._fitted = np.frombuffer(b"".join(fitted), np.uint8).reshape(-1, 4)

    def apply(self, texts: Sequence[bytes], points: set[int]) -> list[bytes]:
        """Return the texts with the forms, composed. What composing makes is added to `points`."""
        data, bounds = bytearray().join([*texts, b"   "]), np.cumsum([0, *map(len, texts)])
        raw, texts = np.frombuffer(data, np.uint8), list(texts)
        starts, kinds = self._find(data)
        # A form that fits is written over its character, so that nothing moves.
        hits, offsets = np.nonzero(np.arange(4) < self._sizes[kinds, None])
        raw[starts[hits] + offsets] = self._fitted[kinds[hits], offsets]
        owners = np.searchsorted(bounds, starts, "right") - 1
        for n in np.flatnonzero(np.bincount(owners)).tolist():
            texts[n] = raw[bounds[n] : bounds[n + 1]].tobytes().replace(_GAP, b"")
        longer = self._longer[kinds]
        for n, kind in set(zip(owners[longer].tolist(), kinds[longer].tolist(), strict=True)):
            texts[n] = texts[n].replace(*self._pairs[kind])
        for n in set(owners[self._joins[kinds]].tolist()):
            parts = passages(texts[n].decode().strip(_WHITE_SPACE))
            texts[n] = "".join(_composed(part, points) for part in parts).encode()
        return texts

    def _find(self, data: bytearray) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return where the characters start, and which each is. `data` ends in three spaces."""
        raw, found = np.frombuffer(data, np.uint8), []
        # The two and the four bytes from each place on
        two = np.ndarray(len(raw) - 1, "<u2", data, strides=(1,))
        four = np.ndarray(len(raw) - 3, ">u4", data, strides=(1,))
        for at in range(0, len(two), _STEP):
            is_lead = raw[at : at + _STEP] >= 0xC0
            if np.count_nonzero(is_lead) > len(is_lead) // 8:
                found.append(at + np.flatnonzero(self._opens.take(two[at : at + _STEP])))
            else:  # In Latin script it is quicker to look at the few that are not ASCII.
                leads = at + np.flatnonzero(is_lead)
                found.append(leads[self._opens[two[leads]]])
        read = four[starts := np.concatenate(found)]
        # UTF-8 sorts as code points do, so what starts with a character sorts just after it.
        kinds = np.searchsorted(self._keys, read, "right") - 1
        same = (read ^ self._keys[kinds]) >> 8 * (4 - self._sizes[kinds]) == 0
        return starts[same], kinds[same]
