"""Lexicons of `word<TAB>morph morph`, their boundaries in a dictionary, and the choice of them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from nawah_lib.corpus.text import text_lines
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path, expand, portable, resolve
from nawah_lib.runs.settings import Locations, Settings, as_list
from nawah_lib.tokenizer.dictionary import Words

MORFESSOR = "morfessor"


def hundredths(alpha: float) -> int:
    """Return alpha as the trainer takes it, refusing one that it could only round."""
    if not 0 <= alpha <= 1:
        raise InputError(f"alpha is {alpha}, but it must be from 0 to 1.")
    if abs(100 * alpha - round(100 * alpha)) > 1e-6:
        raise InputError(f"alpha is {alpha}, but it must be in hundredths, such as {alpha:.2f}.")
    return round(100 * alpha)


Alpha = Annotated[float, AfterValidator(lambda alpha: hundredths(alpha) / 100)]


def _files(value: Any) -> Any:
    """Let language -> files stand for all the files, since a word shows its language itself."""
    if isinstance(value, Mapping):
        return [file for files in value.values() for file in as_list(files)]
    return value


def _segmentation(value: Any) -> str | list[str]:
    names = [str(name) for name in as_list(_files(value))]
    if [name.lower() for name in names] in ([], [MORFESSOR]):
        return MORFESSOR
    return [resolve(name) for name in names]


def _stored(value: str | list[str]) -> str | list[str]:
    return value if isinstance(value, str) else [portable(name) for name in value]


class SegmentOptions(Settings):
    """Which segmenter to use."""

    segmentation: Annotated[
        str | list[str],
        BeforeValidator(_segmentation),
        PlainSerializer(_stored, when_used="json"),
    ] = MORFESSOR
    """`"morfessor"`, or lexicon files."""
    annotations: Annotated[Locations, BeforeValidator(_files)] = []
    """Lexicon files that make Morfessor semi-supervised."""
    morfessor_types: int = Field(50_000, ge=1)
    """How many of each script's most frequent words Morfessor learns from."""

    @model_validator(mode="after")
    def _annotations_need_morfessor(self) -> Self:
        if self.annotations and self.segmentation != MORFESSOR:
            raise ValueError(
                "annotations teach Morfessor, but segmentation names a lexicon. "
                "Set segmentation to morfessor, or list the annotations among its files."
            )
        return self

    def segmentation_files(self) -> list[str]:
        """Return the files whose words steer the training: the lexicons, or the annotations."""
        return self.annotations if isinstance(self.segmentation, str) else self.segmentation


Lexicon = Mapping[str, Sequence[str]]
"""A word in plain text -> the morphs that spell it."""


def read_lexicon(patterns: Iterable[str | Path]) -> dict[str, tuple[str, ...]]:
    """Read lexicon files as one. Where two files have a word, the earlier one stands."""
    lexicon: dict[str, tuple[str, ...]] = {}
    for pattern in patterns:
        if not (paths := expand(pattern)):
            raise InputError(f"{pattern}: no such file of segmented words. Check the path.")
        for path in paths:
            for word, morphs in _read_file(path).items():
                lexicon.setdefault(word, morphs)
    return lexicon


def _read_file(path: str) -> dict[str, tuple[str, ...]]:
    lexicon: dict[str, tuple[str, ...]] = {}
    for number, line in text_lines(path):
        # Spreadsheets pad rows with tabs.
        fields = line.strip(" \t\r\n").split("\t")
        if len(fields) != 2:
            if not line.strip():
                continue
            raise InputError(
                f"{path}, line {number}: expected a word, one tab and its morphs, but found "
                f"{line.strip()[:60]!r}. Write it like 'walked<TAB>walk ed'."
            )
        if all(len(field) > 2 and field[0] == field[-1] == '"' for field in fields):
            fields = [field[1:-1].replace('""', '"') for field in fields]  # As spreadsheets quote
        word, morphs = fields[0].strip(" "), tuple(filter(None, fields[1].split(" ")))
        if "".join(morphs) != word:
            raise InputError(
                f"{path}, line {number}: the morphs {fields[1][:60]!r} do not spell the word "
                f"{word[:60]!r}. Cut the word as it is written, or remove the line."
            )
        if lexicon.setdefault(word, morphs) != morphs:
            raise InputError(
                f"{path}, line {number}: {word[:60]!r} was cut as "
                f"{' '.join(lexicon[word])[:60]!r} on an earlier line. Keep one of the two."
            )
    if not lexicon:
        raise InputError(f"{path}: no words in it. Give lines like 'walked<TAB>walk ed'.")
    return lexicon


def write_lexicon(path: Path, lexicon: Lexicon) -> None:
    """Write a lexicon atomically."""
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{word}\t{' '.join(morphs)}\n" for word, morphs in lexicon.items())


def plain_words(words: Words) -> list[str]:
    """Return what to look up for each pre-token: its text without a leading space."""
    return [text.removeprefix(" ") for text in words.texts()]


class Boundaries(NamedTuple):
    """A lexicon laid over packed words."""

    cuts: NDArray[np.bool_]  # (bytes,) a morph other than the word's first starts here
    known: NDArray[np.bool_]  # (words,) the lexicon has this word

    def coverage(self, words: Words) -> dict[str, float]:
        """Return the shares of the types, and of their occurrences, that are segmented."""
        return {
            "type_coverage": float(self.known.mean()),
            "text_coverage": float(words.counts[self.known].sum() / words.counts.sum()),
        }


def find_boundaries(words: Words, lexicon: Lexicon) -> Boundaries:
    """Look each word up. A leading space belongs to the first morph."""
    found = [lexicon.get(word) for word in plain_words(words)]
    places = []
    for place, morphs in zip(words.starts[1:].tolist(), found, strict=True):
        for morph in morphs[:0:-1] if morphs else ():
            place -= len(morph.encode())
            places.append(place)
    cuts = np.zeros(len(words.symbols), np.bool_)
    cuts[places] = True
    return Boundaries(cuts, np.array([morphs is not None for morphs in found], np.bool_))


def coverage(dictionary: Mapping[str, int], lexicon: Lexicon) -> dict[str, float]:
    """Return `Boundaries.coverage` for a dictionary."""
    words = Words.pack(dictionary)
    return find_boundaries(words, lexicon).coverage(words)
