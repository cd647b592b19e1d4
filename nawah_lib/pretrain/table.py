"""A word table, in which a text's vector is the sum of its tokens' rows, and a BERT that equals it.

A table learns from some 40 times as many texts in a second as a BERT does, so it goes first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.model import layers_of, sinusoid_width
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.runs.display import Progress

Rows = Sequence[Sequence[int]] | Ids
Embed = Callable[[Rows], Tensor]
"""Turns texts' ids into unit vectors."""
TableLoss = Callable[[Embed, int], Tensor]
"""Given the table as it stands and a step's number, returns that step's loss."""

_COMMON = 1e-3  # A token of this frequency counts half as much as a rare one.
_LEARNING_RATE = 0.008
_ROW_SCALE = 0.06  # Of a word embedding's entries, beside sinusoids of 0.16


def embed(table: Tensor, rows: Rows, weights: Tensor | None = None) -> Tensor:
    """Return the unit vector of each row of ids; `weights` has one for each token of the table."""
    lengths = np.array([len(row) for row in rows])
    ids, starts = (
        torch.from_numpy(one) for one in (np.concatenate(rows), lengths.cumsum() - lengths)
    )
    own = None if weights is None else weights[ids]
    return normalize(embedding_bag(ids, table, starts, mode="sum", per_sample_weights=own))


def _spellings(data: Data) -> csr_array:
    """Return [tokens, pieces]: the character 3- to 5-grams that several tokens have."""

    def pieces(token: str) -> list[str]:
        word = f"<{token.strip().lower()}>"
        grams = [word[i : i + n] for n in (3, 4, 5) for i in range(len(word) - n + 1)]
        return [] if "\ufffd" in word else [*grams, word]  # Part of a character spells nothing.

    tokens = data.tokenizer.decode_batch([[number] for number in range(data.vocabulary.size)])
    return csr_array(TfidfVectorizer(analyzer=pieces, dtype=np.float32).fit_transform(tokens))


def _product(sparse: csr_array) -> Callable[[Tensor], Tensor]:
    """Return `sparse @ dense` by the quickest kernel that torch has for it."""
    ids, starts = torch.tensor(sparse.indices).long(), torch.tensor(sparse.indptr[:-1]).long()
    weights = torch.tensor(sparse.data)
    return lambda dense: embedding_bag(ids, dense, starts, mode="sum", per_sample_weights=weights)


def fit_table(data: Data, width: int, steps: int, loss: TableLoss, seed: int) -> Tensor:
    """Return the table [tokens, width] that lowers `loss(embed, step)`.

    While it learns, a row is its token's own plus those of its character n-grams, as in fastText.
    So a rare token learns from those that are spelled like it.
    """
    spellings = _spellings(data)
    spellings = spellings[:, np.flatnonzero((spellings > 0).sum(0) > 1)]
    spell, unspell = _product(spellings), _product(csr_array(spellings.T))
    generator = torch.Generator().manual_seed(seed)
    own = 0.01 * torch.randn(data.vocabulary.size, width, generator=generator)
    shared = torch.zeros(spellings.shape[1], width)
    weights = torch.tensor(_COMMON / (_COMMON + data.frequencies), dtype=torch.float32)
    weights[list(data.vocabulary.specials)] = 0
    optimizer = torch.optim.Adam([own, shared], _LEARNING_RATE, fused=True)
    with Progress("Word table", steps, "steps") as progress, torch.enable_grad():
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
            table = spell(shared).add_(own).requires_grad_()
            value = loss(lambda rows: embed(table, rows, weights), step)  # noqa: B023
            (own.grad,) = torch.autograd.grad(value, table)
            shared.grad = unspell(own.grad)
            optimizer.step()
            progress.advance(note=f"loss {value.item():.3f}")
    return (own + spell(shared)) * weights[:, None]


def table_width(model: Any, recipe: Recipe) -> int:
    """Return the dimensions that a model has left for the table, which is at least a half."""
    size = model.config.hidden_size
    return size - min(recipe.ballast, size // 4) - sinusoid_width(model, recipe.sinusoids)


@torch.no_grad()
def start_from_table(model: Any, table: Tensor, sinusoids: int) -> None:
    """Make the mean of a BERT's last states point along the table's vector, in its last dimensions.

    LayerNorm would give a short row the weight of a long one. So norm padding, in the dimensions
    between the sinusoids and the table, brings every row to mean 0 and to one norm. The layers
    start as the identity, and the last norm hides all but the table's dimensions.
    """
    embeddings, layers = model.base_model.embeddings, layers_of(model)
    words, positions = embeddings.word_embeddings.weight, embeddings.position_embeddings.weight
    start, first = sinusoid_width(model, sinusoids), model.config.hidden_size - table.shape[1]
    norm, count = _ROW_SCALE * model.config.hidden_size**0.5, first - start
    # The least norm that a row can have with its padding. The longest few rows are shortened.
    least = (table.square().sum(1) + table.sum(1).square() / count).sqrt()
    shrink = norm / least.clamp(min=least.quantile(0.99))
    rows, spare = table * shrink[:, None], (norm**2 - (least * shrink) ** 2).clamp(min=0).sqrt()
    # Each token's padding points its own way, so the layers can tell light words apart.
    ways = words[: len(rows), start:first]
    ways = normalize(ways - ways.mean(1, keepdim=True))
    padding = spare[:, None] * ways * ways[:, :1].sign() - rows.sum(1, keepdim=True) / count
    words.zero_()
    words[: len(rows), start:] = torch.hstack([padding, rows])
    positions[:, start:] = 0
    positions[:, :start] -= positions[:, :start].mean(1, keepdim=True)
    embeddings.token_type_embeddings.weight.zero_()
    for layer in layers:
        layer.attention.output.dense.weight.zero_()
        layer.output.dense.weight.zero_()
    layers[-1].output.LayerNorm.weight[:first] = 0
