"""Lexicons of `word<TAB>morph morph`, and their boundaries in a dictionary."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from nawah_lib.corpus.formats import list_corpus
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import records
from nawah_lib.corpus.sample import sample_gold
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.dictionary import Words
from nawah_lib.tokenizer.normal_form import normal_texts

Lexicon = Mapping[str, Sequence[str]]
"""A word in plain text -> the morphs that spell it."""

# Direction marks, zero-width spaces and byte-order marks, which come along with pasted words
_INVISIBLE = dict.fromkeys(
    [0x61C, 0x200B, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A), 0xFEFF]
)


def read_lexicon(patterns: Iterable[str | Path], encoding: str = "auto") -> Lexicon:
    """Read lexicon files as one. Where two files have a word, the earlier one stands."""
    lexicon: dict[str, Sequence[str]] = {}
    for path in list_corpus([*patterns], ReadOptions(file_format="tsv"), "all")[0]:
        for word, morphs in _read_file(path, "auto" if is_sample(path) else encoding).items():
            lexicon.setdefault(word, morphs)
    return lexicon


def normal_lexicon(lexicon: Lexicon) -> Lexicon:
    """Return a lexicon in the standard normal form. Of words that become one, the first stands."""
    normal: dict[str, Sequence[str]] = {}
    for line in normal_texts([" ".join(morphs).encode() for morphs in lexicon.values()]):
        if morphs := tuple(line.decode().split()):
            normal.setdefault("".join(morphs), morphs)
    return normal


def is_sample(path: str) -> bool:
    """Tell whether a file is one of the sample's gold lists, which are model-labelled UTF-8."""
    return str(Path(path).resolve()) in sample_gold().values()


def _read_file(path: str, encoding: str) -> Lexicon:
    lexicon: dict[str, tuple[str, ...]] = {}
    for record in records(path, encoding=encoding, columns=("word", "morphs")):
        word, given = (cell.translate(_INVISIBLE).strip() for cell in record.fields.values())
        morphs = tuple(given.split())
        if not word or "".join(morphs) != word:
            raise record.error(
                f"the morphs {given[:60]!r} do not spell the word {word[:60]!r}. "
                "Segment the word as it is written, or remove the line."
            )
        # Some systems save letters decomposed. The order of vowel marks stays as typed.
        if len(normalize("NFC", word)) < len(word):
            morphs = tuple(normalize("NFC", morph) for morph in morphs)
            word = "".join(morphs)
        if lexicon.setdefault(word, morphs) != morphs:
            raise record.error(
                f"{word[:60]!r} was {' '.join(lexicon[word])[:60]!r} on an earlier line. "
                "Keep one of the two."
            )
    if not lexicon:
        raise InputError(f"{path}: no words in it. Give lines like 'walked<TAB>walk ed'.")
    return lexicon


def write_lexicon(path: Path, lexicon: Lexicon) -> None:
    """Write a line for each word."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{word}\t{' '.join(morphs)}\n" for word, morphs in lexicon.items())


def plain_words(words: Words) -> list[str]:
    """Return what to look up for each pre-token: its text without a leading space."""
    return [text.removeprefix(" ") for text in words.texts()]


class Boundaries(NamedTuple):
    """A lexicon laid over packed words."""

    morph_starts: NDArray[np.bool_]  # (bytes,) a morph other than the word's first starts here
    known: NDArray[np.bool_]  # (words,) the lexicon has this word

    def report_coverage(self, words: Words) -> dict[str, float]:
        """Print and return the shares of the types, and of their occurrences, that it has."""
        types, text = self.known.mean(), np.average(self.known, weights=words.counts)
        say(f"The segmentation steers {types:.1%} of the pre-token types, {text:.1%} of the text.")
        return {"type_coverage": float(types), "text_coverage": float(text)}


def find_boundaries(words: Words, lexicon: Lexicon) -> Boundaries:
    """Look each word up. A leading space belongs to the first morph."""
    found = [lexicon.get(word) or _decomposed(word, lexicon) for word in plain_words(words)]
    places = []
    for place, morphs in zip(words.starts[1:].tolist(), found, strict=True):
        for morph in morphs[:0:-1] if morphs else ():
            place -= len(morph.encode())
            places.append(place)
    starts = np.zeros(len(words.symbols), np.bool_)
    starts[places] = True
    return Boundaries(starts, np.array([morphs is not None for morphs in found], np.bool_))


def _decomposed(word: str, lexicon: Lexicon) -> list[str] | None:
    """Return the morphs of a word from a corpus whose letters are decomposed."""
    morphs = [normalize("NFD", morph) for morph in lexicon.get(normalize("NFC", word), ())]
    return morphs if morphs and "".join(morphs) == word else None
