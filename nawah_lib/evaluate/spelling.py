"""What lets a classifier read spellings that its training did not have, as in a new dialect."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer, strip_accents_unicode
from torch import Tensor
from torch.nn.functional import embedding_bag

from nawah_lib.evaluate.entities import entities
from nawah_lib.tokenizer.folder import decode_each

# Probabilities, at a noise of 1
_TYPO = 0.3  # That a word has a letter dropped, added or changed
_OMIT = 0.1  # That a word is left out
_SPLICE = 0.5  # That a text ends as another with its label does
_TAGGED_TYPO = 0.15  # `_TYPO` for a tagger, each of whose words must still be told by itself
_SWAP = 0.5  # That an entity is replaced by another of its type


def _misspelt(word: str, text: str, random: Random) -> str:
    # A letter of the text itself is in the right script.
    place, letter = random.randrange(len(word) + 1), random.choice(text)
    new, dropped = random.choice([("", 1), (letter, 0), (letter, 1)])
    return word[:place] + new + word[place + dropped :]


def augment(
    texts: Sequence[str], labels: Sequence[int] | None, noise: float, random: Random
) -> list[str]:
    """Return the texts with typos and gaps and, given their `labels`, spliced within a class."""
    words, alike = [text.split() for text in texts], defaultdict(list)
    for label, own in zip(() if labels is None else labels, words, strict=False):
        alike[label].append(own)

    results = []
    for i, (text, own) in enumerate(zip(texts, words, strict=True)):
        if labels is not None and random.random() < noise * _SPLICE:
            other, share = random.choice(alike[labels[i]]), random.random()
            own = own[: round(share * len(own))] + other[round(share * len(other)) :]
        kept = [word for word in own if random.random() >= noise * _OMIT]
        typed = [_misspelt(w, text, random) if random.random() < noise * _TYPO else w for w in kept]
        results.append(" ".join(typed).strip() or text)
    return results


def augment_tagged(
    texts: Sequence[str], tags: NDArray[Any], labels: Sequence[str], noise: float, random: Random
) -> tuple[list[str], NDArray[Any]]:
    """Return the sentences with typos, and all their words' tags, which stay right.

    Given the `labels` of tags that mark entities, some are replaced by others of their type. That
    makes a tagger read the context, where it could have learnt the names by heart.
    """
    remaining, alike = iter(tags.tolist()), defaultdict(list)
    sentences = [[(word, next(remaining)) for word in text.split(" ")] for text in texts]
    spans = [entities([labels[tag] for _, tag in own]) if labels else [] for own in sentences]

    def kind(word: str, tag: int) -> tuple[int, str]:
        return tag, unicodedata.name(word[0], "").partition(" ")[0]  # Such as ARABIC or LATIN

    for own, found in zip(sentences, spans, strict=True):
        for _, first, last in found:
            alike[kind(*own[first])].append(own[first : last + 1])
    results = []
    for own, found in zip(sentences, spans, strict=True):
        for _, first, last in reversed(found):
            if random.random() < noise * _SWAP:
                own[first : last + 1] = random.choice(alike[kind(*own[first])])
        words, chance = [word for word, _ in own], noise * _TAGGED_TYPO
        letters = "".join(words)
        typed = (random.random() < chance and _misspelt(w, letters, random) for w in words)
        results.append(" ".join(new or old for new, old in zip(typed, words, strict=True)))
    return results, np.array([tag for own in sentences for _, tag in own])


class SpelledTable(torch.optim.Optimizer):
    """Trains a word table through the tokens' letter pieces, as fastText does.

    A row is what it was, plus a vector for each of its pieces. So what one token learns reaches
    all that are spelt like it, and a step costs only as much as its own tokens. The pieces learn
    by Adagrad, whose steps are large for a rare piece and shrink for a common one.
    """

    def __init__(self, table: Tensor, tokenizer: Any, seen: NDArray[np.int64], rate: float) -> None:
        """Only the pieces of the tokens that training has `seen` are learnt."""
        super().__init__([table], {"lr": rate})
        self.table, self._start = table, table.detach().clone()
        names = decode_each(tokenizer.backend_tokenizer, range(len(tokenizer)))

        def pieces(number: int) -> list[str]:
            name = strip_accents_unicode(names[number].lower())
            name = "" if "\ufffd" in name else name  # Part of a character spells nothing.
            found = [name[i : i + n] for n in (2, 3, 4) for i in range(len(name) - n + 1)]
            # All capitalised tokens share a piece, which is what marks a name that is new.
            first = names[number].lstrip()[:1]
            shape = ["a capital"] * first.isupper() + ["a digit"] * first.isdigit()
            return [f"token {number}", *shape, *found]

        spell = TfidfVectorizer(analyzer=pieces, binary=True, use_idf=False, dtype=np.float32)
        self._spelling = spell.fit(seen).transform(range(len(names)))  # (tokens, pieces)
        self.pieces = table.new_zeros(self._spelling.shape[1], table.shape[1])
        self._squares = torch.zeros_like(self.pieces)  # The sum of those of all their gradients

    def _moved(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self.table.device, non_blocking=True)

    def _times(self, sparse: Any, dense: Tensor) -> Tensor:
        """Multiply a CSR matrix by a tensor. Torch's sparse tensors would wait for a GPU."""
        ids, starts, weights = map(self._moved, (sparse.indices, sparse.indptr[:-1], sparse.data))
        return embedding_bag(ids, dense, starts, mode="sum", per_sample_weights=weights)

    def write(self, tokens: NDArray[np.int64] | None = None) -> None:
        """Bring some rows of the table, distinct and ascending, up to date; or all."""
        tokens = np.arange(self._spelling.shape[0]) if tokens is None else tokens
        self._rows, self._own = self._moved(tokens), self._spelling[tokens]
        self.table.data[self._rows] = self._start[self._rows] + self._times(self._own, self.pieces)

    def _of_rows(self, gradient: Tensor) -> Tensor:
        if not gradient.is_sparse:
            return gradient[self._rows]
        places, values = torch.searchsorted(self._rows, gradient._indices()[0]), gradient._values()
        return values.new_zeros(len(self._rows), values.shape[1]).index_add_(0, places, values)

    def step(self, closure: Any = None) -> Any:
        """Pass the gradient of the rows last written on to their pieces, and update those."""
        if self.table.grad is None:  # A frozen table stays as it is.
            return
        used = np.unique(self._own.indices).astype(np.int64)
        gradient = self._times(self._own[:, used].T.tocsr(), self._of_rows(self.table.grad))
        squares = self._squares[at := self._moved(used)] + gradient**2
        self._squares[at] = squares
        self.pieces[at] -= self.param_groups[0]["lr"] * gradient / (squares.sqrt() + 1e-10)
