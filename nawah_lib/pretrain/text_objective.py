"""The loss on text vectors: towards their targets, translations and neighbouring crops."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.head import HEAD, has_text_vectors
from nawah_lib.pretrain.lesson import Crops, TextTargets, embed_texts, pair_loss, text_vectors
from nawah_lib.pretrain.method import TextLoss
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.pretrain.texts import encode_texts, retype
from nawah_lib.training.job import Batch

_BLOCK = 2**16  # Texts that are encoded at a time
_SENTENCE_WORDS = 3  # A pair is drawn as many times as it has words, up to this.
_LAYERS_COST = 8  # A model that gives its vectors by its layers gets so many times fewer texts.
_KEEPING_TEMPERATURE = 0.01
_SHORTEST_GROUP = 8  # Tokens
_SCORED_CHUNKS = 256  # Of each language


class _Encoded:
    """The ids of many texts, end to end."""

    def __init__(self, data: Data, texts: Sequence[str]) -> None:
        ids, lengths = [np.zeros(1, np.int32)], list[int]()
        self._pad = data.vocabulary.specials.pad
        for start in range(0, len(texts), _BLOCK):
            rows = encode_texts(data, texts[start : start + _BLOCK])
            ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
            lengths += map(len, rows)
        self._ids, self._lengths = np.concatenate(ids), np.array(lengths, np.int64)
        self._starts = 1 + self._lengths.cumsum() - self._lengths

    def grouped(self, chosen: Ids) -> tuple[list[Ids], Ids]:
        """Return some texts in padded groups of like length, and where each text now is."""
        lengths = self._lengths[chosen]
        kinds, groups = np.ceil(np.log2(lengths.clip(_SHORTEST_GROUP))), []
        for own in (chosen[kinds == kind, None] for kind in np.unique(kinds)):
            places = np.arange(self._lengths[own].max())
            ids = self._ids.take(self._starts[own] + places, mode="clip")
            groups.append(np.where(places < self._lengths[own], ids, self._pad))
        return groups, np.argsort(np.argsort(kinds, kind="stable"))


class TextObjective:
    """Trains a model's text vectors on whatever it is given.

    A text with a target is drawn towards it. The sides of a translation pick each other out, and
    so do neighbouring crops. Crops alone teach a model that has neither targets nor translations.
    With `keeps`, the targets are the model's own vectors, and crops would only move them.
    """

    def __init__(
        self, network: Any, data: Data, recipe: Recipe, given: TextTargets, keeps: bool = False
    ) -> None:
        self.network, self.data, self.recipe, self.given = network, data, recipe, given
        self.targets, has_head = given.targets, hasattr(network, HEAD)
        count = recipe.texts_per_chunk * data.chunks_per_step
        self.per_step = count if has_head else max(2, count // _LAYERS_COST)
        # A softer loss would push apart texts that are already where they should be.
        self._of_targets = replace(recipe, temperature=_KEEPING_TEMPERATURE) if keeps else recipe
        self._crop_weight = recipe.crop_weight if given.texts or given.pairs else 1.0
        crops = self._crop_weight and not keeps and (has_head or not given.texts)
        self._crops = Crops(data) if crops else None
        # Each side of a pair comes as it is, and as someone else might type it.
        rng, sides = np.random.default_rng(0), list(chain(*zip(*given.pairs, strict=True)))
        retyped = [retype(text, rng) for text in (*given.texts[: given.trained], *sides)]
        self._encoded = _Encoded(data, retyped + sides)
        words = [min(_SENTENCE_WORDS, *(len(one.split()) for one in pair)) for pair in given.pairs]
        self._draws = np.arange(len(words)).repeat(words)
        has_axes = not has_head or has_text_vectors(network)
        if self.targets is not None and has_axes and not keeps:
            # Only the angles between targets mean anything, so a trained model need not unlearn
            # its own axes. This is the orthogonal Procrustes rotation.
            count = min(given.trained, 8 * self.targets.shape[1])
            own = embed_texts(network, data, given.texts[:count])
            left, _, right = torch.linalg.svd(self.targets[:count].T @ (own - own.mean(0)))
            self.targets = self.targets @ (left @ right)

    def batch(self, step: int, seed: int) -> Batch:
        """Return a step's texts: those with targets, both sides of some pairs, and crops."""
        given, rng, half = self.given, np.random.default_rng([seed, 2, step]), self.per_step // 2
        texts = rng.choice(given.trained, min(self.per_step, given.trained), replace=False)
        drawn = rng.choice(len(self._draws), min(half, len(self._draws)), replace=False)
        pairs, count = np.unique(self._draws[drawn]), len(given.pairs)
        forms = 2 * rng.integers(2, size=(2, len(pairs))) + [[0], [1]]
        sides = given.trained + forms * count + pairs
        groups, order = self._encoded.grouped(np.append(texts, sides))
        crops = [self._crops.draw(step, half, rng)] if self._crops else []
        batch = {
            "texts": torch.from_numpy(np.concatenate([*groups, *crops], None, dtype=np.int64)),
            "shapes": [group.shape for group in (*groups, *crops)],
            "order": torch.from_numpy(order),
            "pairs": len(pairs),
        }
        if self.targets is not None:
            batch["targets"] = self.targets[np.append(texts, np.tile(len(given.texts) + pairs, 2))]
        return batch

    def vectors(self, batch: Batch) -> Tensor:
        """Return the unit vectors of a batch, in the order of its groups."""
        shapes, pad = batch["shapes"], self.data.vocabulary.specials.pad
        parts = batch["texts"].split([rows * length for rows, length in shapes])
        groups = [ids.view(shape) for ids, shape in zip(parts, shapes, strict=True)]
        return torch.cat([text_vectors(self.network, ids, ids != pad) for ids in groups])

    def loss(self, vectors: Tensor, batch: Batch, text_loss: TextLoss) -> Tensor:
        """Return the loss of a batch's `vectors`."""
        recipe, parts = self.recipe, []
        texts, crops = vectors[batch["order"]], vectors[len(batch["order"]) :]
        if "targets" in batch:
            parts.append(text_loss(texts, batch["targets"], self._of_targets))
        if sides := 2 * batch["pairs"]:
            picking = pair_loss(texts[-sides:], text_loss, recipe, recipe.temperature)
            parts.append(recipe.pair_weight * picking)
        if len(crops):
            picking = pair_loss(crops, text_loss, recipe, recipe.crop_temperature)
            parts.append(self._crop_weight * picking)
        return torch.stack(parts).sum()

    def similarity(self) -> dict[str, float]:
        """Return each language's mean cosine between held-out texts' vectors and their targets.

        With no targets, the texts are the halves of held-out chunks, each the other's target.
        """
        cosines = self._cosines_of_halves() if self.targets is None else self._cosines(self.targets)
        return {language: round(own.mean().item(), 6) for language, own in cosines}

    def _cosines(self, targets: Tensor) -> Iterator[tuple[str, Tensor]]:
        stop = self.given.trained
        for language, count in self.given.held_out.items():
            start, stop = stop, stop + count
            if count:
                own = embed_texts(self.network, self.data, self.given.texts[start:stop])
                yield language, (own * targets[start:stop]).sum(1)

    def _cosines_of_halves(self) -> Iterator[tuple[str, Tensor]]:
        stream = self.data.stream
        for language, chunks in self.data.clean_held_out.items():
            if len(chunks) > 1:
                tokens = stream.read(chunks[:_SCORED_CHUNKS])[:, : stream.length // 2 * 2]
                ids = torch.from_numpy(np.vstack(np.hsplit(tokens, 2))).to(self.network.device)
                own = text_vectors(self.network, ids, torch.ones_like(ids))
                first, second = normalize(own - own.mean(0)).chunk(2)  # Or all alike would be best
                yield language, (first * second).sum(1)
