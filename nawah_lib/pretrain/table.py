"""Word embeddings that learn from their spelling, and a word table that has no model around it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.head import frequency_weights

Rows = Sequence[Sequence[int]] | Ids
Embed = Callable[[Rows], Tensor]
"""Turns texts' ids into unit vectors."""
TableLoss = Callable[[Embed, int], Tensor]
"""Given the table as it stands and a step's number, returns that step's loss."""

_LEARNING_RATE = 0.008
_TYPED_ALIKE = str.maketrans("أإآةى", "اااهي")


def _spellings(data: Data) -> csr_array:
    """Return [tokens, pieces]: the character 3- to 5-grams that several tokens have."""

    def pieces(token: str) -> list[str]:
        word = f"<{token.strip().lower().translate(_TYPED_ALIKE)}>"
        grams = [word[i : i + n] for n in (3, 4, 5) for i in range(len(word) - n + 1)]
        return [] if "\ufffd" in word else [*grams, word]  # Part of a character spells nothing.

    tokens = data.tokenizer.decode_batch([[number] for number in range(data.vocabulary.size)])
    found = csr_array(TfidfVectorizer(analyzer=pieces, dtype=np.float32).fit_transform(tokens))
    return found[:, np.flatnonzero((found > 0).sum(0) > 1)]


def _product(sparse: csr_array, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return `sparse @ dense` by the quickest kernel that torch has for it."""
    parts = sparse.indices.astype(np.int64), sparse.indptr[:-1].astype(np.int64), sparse.data
    ids, starts, weights = (torch.tensor(part, device=device) for part in parts)
    return lambda dense: embedding_bag(ids, dense, starts, mode="sum", per_sample_weights=weights)


class SpellingAdam(torch.optim.Adam):
    """Moves word embeddings as if each were also the sum of rows for its character n-grams.

    As in fastText, a rare token then learns from those that are spelled like it. Only the sums
    matter, so the n-grams' rows are never kept: each step's change goes straight to the words.
    """

    def __init__(self, words: Tensor, data: Data, learning_rate: float) -> None:
        spellings = _spellings(data)
        self._spell = _product(spellings, words.device)
        self._unspell = _product(csr_array(spellings.T), words.device)
        self._words, self._count = words, data.vocabulary.size  # A model may have spare rows.
        self._change = words.new_zeros(spellings.shape[1], words.shape[1])
        super().__init__([self._change], learning_rate, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        gradient = self._words.grad
        self._change.zero_().grad = None if gradient is None else self._unspell(gradient)
        super().step()
        self._words[: self._count] += self._spell(self._change)


def embed(table: Tensor, rows: Rows, weights: Tensor | None = None) -> Tensor:
    """Return the unit vector of each row of ids; `weights` has one for each token of the table."""
    lengths = np.array([len(row) for row in rows])
    ids, starts = (
        torch.from_numpy(one) for one in (np.concatenate(rows), lengths.cumsum() - lengths)
    )
    own = None if weights is None else weights[ids]
    return normalize(embedding_bag(ids, table, starts, mode="sum", per_sample_weights=own))


def fit_table(data: Data, width: int, steps: int, loss: TableLoss, seed: int) -> Tensor:
    """Return the table [tokens, width] that lowers `loss(embed, step)`.

    A text is the sum of its tokens' rows. That tries out a loss on texts in seconds.
    """
    generator, weights = torch.Generator().manual_seed(seed), frequency_weights(data)
    table = (0.01 * torch.randn(data.vocabulary.size, width, generator=generator)).requires_grad_()
    optimizers = torch.optim.Adam([table], fused=True), SpellingAdam(table, data, _LEARNING_RATE)
    for step in range(steps):
        with torch.enable_grad():
            value = loss(lambda rows: embed(table, rows, weights), step)
            (table.grad,) = torch.autograd.grad(value, table)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
            optimizer.step()
    return table.detach() * weights[:, None]
