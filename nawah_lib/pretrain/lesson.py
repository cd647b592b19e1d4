"""What text vectors learn from: a teacher's targets, translations and neighbouring crops."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.head import HEAD
from nawah_lib.pretrain.method import TextLoss
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.pretrain.table import Embed, fit_table
from nawah_lib.pretrain.texts import encode_texts, short_texts
from nawah_lib.training.devices import short_text_attention
from nawah_lib.training.models import pad_rows

MOST_TEXTS = 2**20  # One process labels them, and each holds them all.
_HELD_OUT_TEXTS, _TIMED_TEXTS = 256, 2048  # Of each language; and to time a teacher
_CROP, _FARTHEST = 32, 200  # Tokens
_CROPPED_TOKENS = 2**26  # Of each language
_TABLE_CROPS = 768  # Pairs in a step of a table alone

Pair = tuple[str, str]
Label = Callable[[Sequence[str]], Tensor]
"""Gives texts their unit target vectors."""


@dataclass(frozen=True)
class TextTargets:
    """Translations, short texts, and perhaps `targets`: one for each text, then for each pair.

    The last texts are held out, `held_out` of each language.
    """

    pairs: Sequence[Pair] = ()
    texts: Sequence[str] = ()
    targets: Tensor | None = None
    held_out: dict[str, int] = field(default_factory=dict)

    @property
    def trained(self) -> int:
        """The number of texts to train on."""
        return len(self.texts) - sum(self.held_out.values())


def _count(data: Data, recipe: Recipe, steps: int) -> int:
    each = recipe.texts_per_chunk * data.chunks_per_step
    return min(MOST_TEXTS, max(each, round(steps * each / recipe.text_passes)))


def text_targets(
    data: Data, recipe: Recipe, steps: int, label: Label | None, pairs: Sequence[Pair] = ()
) -> TextTargets:
    """Return the texts of a run of `steps`. Both sides of a pair get its first side's target."""
    if not label:
        return TextTargets(pairs)
    texts, held_out = short_texts(data, _count(data, recipe, steps)), {}
    seen = set(texts)
    for language, chunks in data.clean_held_out.items():
        own = short_texts(data, _HELD_OUT_TEXTS, chunks)
        held_out[language] = len(unseen := [text for text in own if text not in seen])
        texts += unseen
    return TextTargets(pairs, texts, label([*texts, *(pair[0] for pair in pairs)]), held_out)


def random_targets(
    data: Data, width: int, count: int = _TIMED_TEXTS, pairs: Sequence[Pair] = ()
) -> TextTargets:
    """Return targets that teach nothing, and cost a step what real ones do."""
    texts = short_texts(data, count)
    noise = np.random.default_rng(0).standard_normal((len(texts) + len(pairs), width), np.float32)
    return TextTargets(pairs, texts, normalize(torch.from_numpy(noise)))


def seconds_for_targets(
    data: Data, recipe: Recipe, label: Callable[[Sequence[str]], Any], pairs: int = 0
) -> Callable[[int], float]:
    """Time `label`. Return the seconds of `text_targets` by a run's steps, with nothing cached."""
    texts, started = short_texts(data, _TIMED_TEXTS), time.perf_counter()
    label(texts)
    each = (time.perf_counter() - started) / len(texts)
    return lambda steps: each * (pairs + _count(data, recipe, steps))


class Crops:
    """Draws pairs of crops that lie near each other in a document of the training chunks."""

    def __init__(self, data: Data) -> None:
        stream, self._specials = data.stream, data.vocabulary.specials
        languages = stream.by_language(np.sort(stream.trainable)).values()
        chunks = (own[: _CROPPED_TOKENS // stream.length] for own in languages if len(own))
        self._sources = [data.checked(stream.read(own)).astype(np.int32).ravel() for own in chunks]
        self._edges = [
            np.union1d(np.flatnonzero(tokens == self._specials.eos) + 1, [0, len(tokens)])
            for tokens in self._sources
        ]

    def draw(self, step: int, count: int, rng: np.random.Generator) -> Ids:
        """Return at most `count` padded crops, and after them their neighbours.

        A step has one language, or telling the languages apart would be most of the task.
        """
        tokens, edges = (one[step % len(one)] for one in (self._sources, self._edges))
        places = rng.integers(len(tokens), size=(min(count, 2 + len(tokens) // _CROP), 1))
        document = np.searchsorted(edges, places, side="right") - 1
        start, length = edges[document], edges[document + 1] - edges[document]
        # Both crops stay in their document, going round its end. A short one gives its halves.
        size = np.maximum(1, np.minimum(_CROP, length // 2))
        gap = rng.integers(size, np.clip(length - size, size, _FARTHEST), endpoint=True)
        crops = [tokens[start + (places + shift + np.arange(_CROP)) % length] for shift in (0, gap)]
        padded = [np.where(np.arange(_CROP) < size, one, self._specials.pad) for one in crops]
        return np.vstack(padded).astype(np.int64)


def pair_loss(vectors: Tensor, text_loss: TextLoss, recipe: Recipe, temperature: float) -> Tensor:
    """Return the loss by which each vector picks out its partner in the other half."""
    # Both sides learn here, so a plain pull would bring all vectors together.
    recipe = replace(recipe, cosine_weight=0.0, temperature=temperature)
    first, second = vectors.chunk(2)
    return text_loss(first, second, recipe) + text_loss(second, first, recipe)


def table_from_crops(
    data: Data, width: int, steps: int, recipe: Recipe, text_loss: TextLoss, seed: int
) -> Tensor:
    """Return a word table in which two crops that lie near each other have like vectors."""
    crops = Crops(data)

    def loss(vectors: Embed, step: int) -> Tensor:
        rows = crops.draw(step, _TABLE_CROPS, np.random.default_rng([seed, 3, step]))
        return pair_loss(vectors(rows), text_loss, recipe, recipe.crop_temperature)

    return fit_table(data, width, steps, loss, seed)


def text_vectors(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """Return each text's unit vector: by the model's `TextHead`, or else its mean last state."""
    if head := getattr(model, HEAD, None):
        states = model.base_model.embeddings(input_ids=input_ids)
        return normalize(head(states, input_ids, attention_mask).float())
    with short_text_attention(input_ids):
        states = model.base_model(input_ids=input_ids, attention_mask=attention_mask)[0].float()
    return normalize((states * attention_mask[..., None]).sum(1))


@torch.no_grad()
def embed_texts(model: Any, data: Data, texts: Sequence[str]) -> Tensor:
    """Return the texts' unit vectors by a model, which is left in evaluation mode."""
    model.eval()
    rows, parts = encode_texts(data, texts), []
    order = np.argsort([len(row) for row in rows], kind="stable")
    for chosen in np.array_split(order, -(-len(rows) // 64)):
        batch = pad_rows([rows[i] for i in chosen], data.vocabulary.specials.pad)
        parts.append(text_vectors(model, *(tensor.to(model.device) for tensor in batch)))
    return torch.cat(parts).cpu()[np.argsort(order)]
