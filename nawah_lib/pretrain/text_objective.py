"""The loss on whole texts, which trains the mean of a short text's states towards its target."""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.lesson import TextTargets, augmented, embed_texts
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.pretrain.table import start_from_table
from nawah_lib.runs.errors import InputError
from nawah_lib.training.job import Batch
from nawah_lib.training.models import pad_rows


@lru_cache(2)
def _order(seed: int, epoch: int, count: int) -> Ids:
    return np.random.default_rng([seed, 4, epoch]).permutation(count)


class TextObjective:
    """A job's short texts and their targets, in the last dimensions of its model's states.

    The model starts as a copy of the word table if the recipe says so. For trained weights,
    `align` rotates the targets to suit the model instead.
    """

    def __init__(
        self, network: Any, data: Data, recipe: Recipe, given: TextTargets, align: bool = True
    ) -> None:
        self.network, self.data, self.given = network, data, given
        self.per_step = min(given.trained, recipe.texts_per_chunk * data.chunks_per_step)
        size = network.config.hidden_size
        self.targets = pad(given.targets, (size - given.targets.shape[1], 0))
        if recipe.word_table:
            assert given.table is not None
            start_from_table(network, given.table.to(network.device), recipe.sinusoids)
        elif network.name_or_path and align:
            # Only the angles between targets mean anything, so trained weights need not unlearn
            # their own axes. This is the orthogonal Procrustes rotation.
            count = min(given.trained, 8 * size)
            own = embed_texts(network, data, given.texts[:count])
            left, _, right = torch.linalg.svd(self.targets[:count].T @ (own - own.mean(0)))
            self.targets = self.targets @ (left @ right)

    def batches(self, step: int, seed: int, groups: int) -> list[Batch]:
        """Return a step's texts as `groups` micro-batches of like length, which pad little."""
        given, count, rng = self.given, self.per_step, np.random.default_rng([seed, 2, step])
        if count < groups:
            raise InputError(f"The bins give only {given.trained} short texts. Give more text.")
        epoch, place = divmod(step, given.trained // count)
        chosen = _order(seed, epoch, given.trained)[place * count :][:count]
        rows = augmented(self.data, given.texts, chosen, rng)
        order = np.argsort([len(row) for row in rows], kind="stable")
        targets, batches = self.targets[chosen[order]], []
        # The few long texts get a group of their own.
        ends = np.ceil((count - groups) * np.linspace(0, 1, groups + 1) ** 0.6)
        for start, stop in pairwise((ends + np.arange(groups + 1)).astype(int).tolist()):
            own = [rows[i] for i in order[start:stop]]
            ids, mask = pad_rows(own, self.data.vocabulary.specials.pad)
            # All of the step's targets go with each part, so the parts add up to the same loss.
            shared = {"targets": targets.roll(-start, 0), "weight": (stop - start) / count}
            batches.append({"input_ids": ids, "attention_mask": mask, **shared})
        return batches

    def similarity(self) -> dict[str, float]:
        """Return each language's mean cosine between held-out texts' vectors and their targets."""
        start, similarity = self.given.trained, {}
        for language, count in self.given.held_out.items():
            if count:
                own = embed_texts(self.network, self.data, self.given.texts[start : start + count])
                cosines = (own * self.targets[start : start + count]).sum(1)
                similarity[language] = round(cosines.mean().item(), 6)
            start += count
        return similarity
