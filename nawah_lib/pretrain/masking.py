"""Hide tokens for the model to guess, and lay the result out as a batch."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from nawah_lib.pretrain.data import Vocabulary
from nawah_lib.training.blocked import IGNORE
from nawah_lib.training.job import Batch

Ids = NDArray[np.int64]


def mask_tokens(
    tokens: Ids, rate: float, vocabulary: Vocabulary, rng: np.random.Generator
) -> tuple[Ids, Ids]:
    """Return the corrupted tokens, and labels that are `IGNORE` where no token was picked.

    Of the picked tokens 80% become the mask, 10% any ordinary token, and 10% stay.
    """
    specials = vocabulary.specials
    picked = rng.random(tokens.shape, dtype=np.float32) < rate
    picked &= (tokens != specials.bos) & (tokens != specials.eos) & (tokens != specials.pad)
    hidden = tokens[picked]
    reserved = sorted(set(specials))
    others = rng.integers(vocabulary.size - len(reserved), size=len(hidden))
    for special in reserved:
        others += others >= special
    fate = rng.random(len(hidden))
    corrupted = tokens.copy()
    corrupted[picked] = np.select([fate < 0.8, fate < 0.9], [specials.mask, others], hidden)
    return corrupted, np.where(picked, tokens, IGNORE)


def _capacity(needed: int, trials: int, rate: float | None) -> int:
    """Return a size that `needed` almost never exceeds, so that a GPU sees the same shapes."""
    if rate is None:
        return needed
    likely = trials * rate + 6 * math.sqrt(trials * rate * (1 - rate))
    return min(trials, 16 * math.ceil(max(needed, likely) / 16))


def as_batch(corrupted: Ids, labels: Ids, static_rate: float | None = None) -> Batch:
    """Lay out `ids`, and where their labels are.

    `positions` [batch, most] lists each sequence's picked positions first. `rows` indexes its
    flat form, and `labels` goes with `rows`. Given the masking rate, both are padded to sizes
    that depend on it alone, with labels that are ignored.
    """
    picked = labels != IGNORE
    most = _capacity(max(1, int(picked.sum(1).max())), labels.shape[1], static_rate)
    positions = np.argsort(~picked, axis=1, kind="stable")[:, :most]
    gathered = np.take_along_axis(labels, positions, 1).ravel()
    count = _capacity(max(1, int(picked.sum())), labels.size, static_rate)
    rows = np.argsort(gathered == IGNORE, kind="stable")[:count]
    arrays = {"ids": corrupted, "positions": positions, "rows": rows, "labels": gathered[rows]}
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()}
