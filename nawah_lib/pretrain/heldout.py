"""Masked loss on text that was not trained on, with the same masks every time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nawah_lib.pretrain.data import Data, Vocabulary
from nawah_lib.pretrain.masking import Ids, mask_tokens
from nawah_lib.training.blocked import IGNORE

MASK_RATE = 0.15
_MASK_SEED = 1234  # Not the run's seed: the masks stay the same when that changes.
_BATCH_TOKENS = 1536  # So that a batch's logits stay in a CPU's cache

Predictor = Callable[[Ids, Ids], Tensor]
"""Given corrupted ids and labels, returns the logits at the labelled positions."""


@torch.no_grad()
def masked_score(predict: Predictor, tokens: Ids, vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the loss and accuracy over all masked tokens of [chunks, length], and their number."""
    rng = np.random.default_rng(_MASK_SEED)
    corrupted, labels = mask_tokens(tokens, MASK_RATE, vocabulary, rng)
    size = max(1, _BATCH_TOKENS // tokens.shape[1])
    loss, right, count = 0.0, 0, 0
    for start in range(0, len(tokens), size):
        part = labels[start : start + size]
        if (part == IGNORE).all():
            continue
        logits = predict(corrupted[start : start + size], part)
        truth = torch.from_numpy(part[part != IGNORE]).to(logits.device)
        loss += torch.nn.functional.cross_entropy(logits, truth, reduction="sum").item()
        right += int((logits.max(1).indices == truth).sum())
        count += len(truth)
    return {"loss": loss / max(1, count), "accuracy": right / max(1, count), "masked_tokens": count}


def held_out_scores(predict: Predictor, data: Data) -> list[dict[str, Any]]:
    """Score each language's held-out chunks; a language that has none gets no row."""
    stream, rows = data.stream, []
    for number, language in enumerate(stream.languages):
        chunks = stream.held_out[stream.language_of(stream.held_out) == number]
        if len(chunks):
            score = masked_score(predict, data.checked(stream.read(chunks)), data.vocabulary)
            rows += [{"language": language, **score}] if score["masked_tokens"] else []
    return rows
