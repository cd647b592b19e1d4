"""A cheaper softmax: over a step's own labels and a weighted sample of the other ids."""

import numpy as np
from numpy.typing import NDArray

from nawah_lib.pretrain.masking import Ids
from nawah_lib.training.blocked import IGNORE


class VocabularySampler:
    """Draws about `size` ids, the frequent ones more often."""

    def __init__(self, frequencies: NDArray[np.float64], size: int) -> None:
        weights = frequencies**0.75
        self.chances = np.minimum(1.0, size * weights / weights.sum())

    def draw(self, labels: Ids, rng: np.random.Generator) -> tuple[Ids, NDArray[np.float32], Ids]:
        """Return the candidate ids, what to add to their logits, and the labels among them.

        A drawn id stands for 1 / chance ids like it, so the sum of exponentials stays unbiased.
        """
        chances = self.chances.copy()
        chances[labels[labels != IGNORE]] = 1.0
        candidates = np.flatnonzero(rng.random(len(chances)) < chances)
        # Few distinct sizes let the matrix library reuse the kernels that it builds for each.
        spare = -len(candidates) % 256
        shifts = np.pad(-np.log(chances[candidates]), (0, spare), constant_values=-1e4)
        places = np.where(labels == IGNORE, IGNORE, np.searchsorted(candidates, labels))
        return np.pad(candidates, (0, spare)), shifts.astype(np.float32), places
