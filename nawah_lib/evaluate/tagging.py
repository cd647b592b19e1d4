"""Tagging: a word is read at its first token, and a long sentence in several windows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from nawah_lib.evaluate.encoder import Encoder
from nawah_lib.evaluate.finetune import Classifier, Tagger
from nawah_lib.evaluate.kinds import Array
from nawah_lib.evaluate.linear import Linear
from nawah_lib.evaluate.methods import Methods
from nawah_lib.evaluate.saved import stock_tagger
from nawah_lib.evaluate.tasks import Indices
from nawah_lib.runs.errors import InputError


class TaggingMethods(Methods):
    """The methods, where each word is a unit."""

    def choose_head(self) -> str:
        if self.saving:  # So that a refusal comes before the training
            head = Linear(np.eye(self.classes, self.backbone.width), np.zeros(self.classes))
            tagger = Tagger(self.backbone.build(True, 0), head).to(self.backbone.device)
            stock_tagger(tagger, self.backbone, self.task.labels)
        return "linear"

    @cached_property
    def tokens(self) -> list[list[tuple[list[int], Indices]]]:
        """Each sentence's windows: their ids, and the places of their words' first tokens."""
        if not self.backbone.tokenizer.is_fast:
            raise InputError(f"{self.backbone.name}: tagging needs a tokenizer.json. Save one.")
        # A sentence is encoded as running text, so that each word has its leading space.
        encoded = self.backbone.tokenizer(self.texts, verbose=False).encodings
        return [self._windows(text, one) for text, one in zip(self.texts, encoded, strict=True)]

    def _windows(self, text: str, encoded: Any) -> list[tuple[list[int], Indices]]:
        own = [i for i, number in enumerate(encoded.sequence_ids) if number is not None]
        ids = encoded.ids or [self.backbone.tokenizer.pad_token_id]
        first, stop = (own[0], own[-1] + 1) if own else (0, 1)
        before, inner, after = ids[:first], ids[first:stop], ids[stop:]
        starts = np.cumsum([0, *(len(word) + 1 for word in self.kind.units(text))])[:-1]
        ends = [end for _, end in encoded.offsets[first:stop]]
        # A word that the normaliser drops whole is read at its neighbour.
        heads = np.searchsorted(ends, starts, side="right").clip(max=len(inner) - 1)
        room, windows, start = self.backbone.max_length - len(before) - len(after), [], 0
        while start <= heads[-1]:
            # A window ends before the word that would not fit. A longer word is truncated.
            bounds = np.append(heads[heads > start], len(inner))
            end = bounds[max(0, int(np.searchsorted(bounds, start + room, side="right")) - 1)]
            if len(inside := heads[(heads >= start) & (heads < end)]):
                windows.append((before + inner[start:end][:room] + after, inside - start + first))
            start = end
        return windows

    def _at_words(
        self, function: Callable[..., Tensor], chosen: Any, label: str = "Tagging"
    ) -> Array:
        rows, places = zip(*(window for i in chosen for window in self.tokens[i]), strict=True)
        return self.backbone.apply(function, rows, label, places)

    def vectors(self, encoder: Encoder) -> Array:
        return self._at_words(encoder, range(len(self.texts)), f"{self.task.name}, encoding")

    def classifier(self, encoder: Encoder, probe: Callable[[], Linear], seed: int) -> Classifier:
        return Tagger(encoder, probe())

    def examples(self, chosen: Indices) -> tuple[Any, Any]:
        tags, rows, labels = iter(self.targets[self._units(chosen)]), [], []
        for ids, places in (window for i in chosen for window in self.tokens[i]):
            rows.append(ids)
            labels.append(np.full(len(ids), -100))
            labels[-1][places] = [next(tags) for _ in places]
        return rows, labels

    def logits(self, classifier: Classifier, chosen: Indices) -> Array:
        return self._at_words(classifier, chosen)
