"""Gold words, and how well a set of cuts finds their morpheme boundaries."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nawah_lib.tokenizer.lexicon import Lexicon, find_boundaries
from nawah_lib.tokenizer.words import Words, spell


class Matches(NamedTuple):
    """Counts of inner boundaries, which add up over languages."""

    right: int = 0
    found: int = 0
    gold: int = 0

    def scores(self) -> dict[str, float]:
        """Return precision, recall and F1; one with nothing to divide by is NaN."""
        return {
            "boundary_precision": ratio(self.right, self.found),
            "boundary_recall": ratio(self.right, self.gold),
            "boundary_f1": ratio(2 * self.right, self.found + self.gold),
        }


def pooled(matches: Iterable[Matches]) -> Matches:
    """Add up the matches of several languages."""
    return Matches(*map(sum, zip(*matches, strict=True)))


def ratio(part: float, whole: float) -> float:
    """Divide; a share of nothing is NaN, which a CSV shows as an empty cell."""
    return float(part / whole) if whole else float("nan")


@dataclass(frozen=True)
class GoldWords:
    """The words to score, each packed after a space, and their true cuts."""

    lexicon: Lexicon
    words: Words
    cuts: NDArray[np.bool_]

    @classmethod
    def pack(cls, lexicon: Lexicon, leave_out: Container[str] = ()) -> "GoldWords":
        """Pack the words of `lexicon` that are not in `leave_out`."""
        kept = {word: morphs for word, morphs in lexicon.items() if word not in leave_out}
        words = Words.pack({spell(f" {word}"): 1 for word in kept})
        return cls(kept, words, find_boundaries(words, kept).cuts)

    def match(self, edges: NDArray[np.bool_]) -> Matches:
        """Score the bytes at which pieces start.

        A cut before or after the space is not inside the word. One inside a character is wrong.
        """
        inner = edges.copy()
        inner[self.words.starts[:-1]] = inner[self.words.starts[:-1] + 1] = False
        return Matches(*(int(np.count_nonzero(x)) for x in (inner & self.cuts, inner, self.cuts)))
