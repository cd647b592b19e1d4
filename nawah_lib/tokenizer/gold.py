"""Score token or morph boundaries against those of gold words."""

from collections.abc import Container, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from nawah_lib.tokenizer.bpe import pre_tokens
from nawah_lib.tokenizer.dictionary import Numbers, Words, spell
from nawah_lib.tokenizer.lexicon import Lexicon, find_boundaries

_SPACES = (" ", "Ġ", "▁")  # As tokens spell one


def ratio(part: float, whole: float) -> float:
    """Divide; a share of nothing is NaN, which a CSV shows as an empty cell."""
    return float(part / whole) if whole else float("nan")


def boundary_scores(*matches: Numbers) -> dict[str, float]:
    """Return precision, recall and F1 over the words of all these `GoldWords.match`es."""
    right, found, gold = sum((one.sum(axis=1) for one in matches), np.zeros(3))
    return {
        "boundary_precision": ratio(right, found),
        "boundary_recall": ratio(right, gold),
        "boundary_f1": ratio(2 * right, found + gold),
    }


class GoldWords(NamedTuple):
    """The words to score, each packed after a space, and their true boundaries."""

    lexicon: Lexicon
    words: Words
    morph_starts: NDArray[np.bool_]
    pre_tokens: Words  # The same bytes, as they are encoded

    @classmethod
    def pack(cls, lexicon: Lexicon, leave_out: Container[str] = (), pattern: str = "") -> Self:
        """Pack the words that are not in `leave_out`. With no `pattern` each is one pre-token."""
        kept = {word: morphs for word, morphs in lexicon.items() if word not in leave_out}
        words = pieces = Words.pack({spell(f" {word}"): 1 for word in kept})
        if pattern:
            lengths = [len(piece) for word in kept for piece in pre_tokens(f" {word}", pattern)]
            pieces = Words(words.symbols, np.cumsum([0, *lengths]), np.ones(len(lengths), np.int64))
        return cls(kept, words, find_boundaries(words, kept).morph_starts, pieces)

    def edges(self, tokenizer: Tokenizer) -> NDArray[np.bool_]:
        """Return the bytes at which any tokenizer's tokens start, from its character offsets."""
        texts, edges = self.words.texts(), np.zeros(len(self.words.symbols), np.bool_)
        encoded = tokenizer.encode_batch(texts, add_special_tokens=False)
        for first, text, encoding in zip(self.words.starts, texts, encoded, strict=False):
            reached = inside = 0
            for token, (start, end) in zip(encoding.tokens, encoding.offsets, strict=True):
                if token in _SPACES:  # Its offsets may be those of the letter after it.
                    continue
                # Tokens that share a character have the same offsets, and split between its bytes.
                inside = inside + 1 if start < reached else 0
                if inside < len(text[start : start + 1].encode()):
                    edges[first + len(text[:start].encode()) + inside] = True
                if end > start + 1:
                    inside = 0
                reached = end
        return edges

    def match(self, edges: NDArray[np.bool_]) -> Numbers:
        """Count each word's right, found and gold boundaries, given where pieces start: (3, words).

        An edge before or after the space is not inside the word. One inside a character is wrong.
        """
        inner, starts = edges.copy(), self.words.starts[:-1]
        inner[starts] = inner[starts + 1] = False
        flags = np.array([inner & self.morph_starts, inner, self.morph_starts], np.int64)
        return np.add.reduceat(flags, starts, axis=1)


Gold = Mapping[str, GoldWords]
"""A language, or another label -> its gold words."""
