"""Masked loss on text that was not trained on, with the same masks every time."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from nawah_lib.pretrain.bits import Predictor, word_score
from nawah_lib.pretrain.data import Data, Ids, Vocabulary
from nawah_lib.pretrain.method import mask_tokens
from nawah_lib.training import world
from nawah_lib.training.blocked import IGNORE

MASK_RATE = 0.15
_MASK_SEED = 1234  # Not the run's seed: the masks stay the same when that changes.
_BATCH_TOKENS = 1536  # So that a batch's logits stay in a CPU's cache
_GPU_LOGITS = 2**29  # If every token of a batch had them, as with a model's own forward pass
_FEWEST_SPELT, _MOST_SPELT = 2**10, 2**15  # Tokens of a language, for its bits per byte


@torch.no_grad()
def masked_score(
    predict: Predictor,
    tokens: Ids,
    vocabulary: Vocabulary,
    scored: NDArray[np.bool_] | None = None,
    device: torch.device | None = None,
    together: bool = False,
) -> dict[str, Any]:
    """Return the loss and accuracy over all masked tokens of [chunks, length], and their number.

    `chunk_losses` and `chunk_tokens` have each chunk's mean loss and its number of masked tokens.
    A chunk that `scored` leaves out has none, and the others keep their masks. With `together`,
    every process must call this, and they share the batches.
    """
    rng = np.random.default_rng(_MASK_SEED)
    corrupted, labels = mask_tokens(tokens, MASK_RATE, vocabulary, rng)
    if scored is not None:
        labels[~scored] = IGNORE
    on_gpu = device is not None and device.type == "cuda"
    most = min(2**15, _GPU_LOGITS // vocabulary.size) if on_gpu else _BATCH_TOKENS
    picked, size = labels != IGNORE, max(1, most // tokens.shape[1])
    losses, right = np.zeros(tokens.shape), 0
    for batch in (world.share if together else range)(-(-len(tokens) // size)):
        part = slice(batch * size, (batch + 1) * size)
        if not picked[part].any():
            continue
        logits = predict(corrupted[part], labels[part])
        truth = torch.from_numpy(labels[part][picked[part]]).to(logits.device)
        losses[part][picked[part]] = cross_entropy(logits, truth, reduction="none").cpu().numpy()
        right += int((logits.max(1).indices == truth).sum())
    counts, count, sums = picked.sum(1), int(picked.sum()), losses.sum(1)
    if together:
        sums, right = (sum(parts) for parts in zip(*world.gather((sums, right)), strict=True))
    return {
        "loss": float(sums.sum()) / max(1, count),
        "accuracy": right / max(1, count),
        "masked_tokens": count,
        "chunk_losses": (sums / counts.clip(1)).round(6).tolist(),
        "chunk_tokens": counts.tolist(),
    }


def _bits_per_byte(predict: Predictor, data: Data, tokens: Ids) -> float | None:
    """Score the text of a quarter of some chunks, since that takes a forward pass of its own."""
    if data.tokenizer_dir is None:
        return None
    length = tokens.shape[1]
    count = -(-min(_MOST_SPELT, max(_FEWEST_SPELT, tokens.size // 4)) // length)
    # A chunk's ends may split a character.
    texts = [text.strip("\ufffd") for text in data.tokenizer.decode_batch(tokens[:count].tolist())]
    score = word_score(predict, data.tokenizer, data.vocabulary.specials, texts, length)
    return score["bits_per_byte"] if any(score["text_bytes"]) else None


def held_out_scores(
    predict: Predictor, data: Data, device: torch.device | None = None, together: bool = False
) -> list[dict[str, Any]]:
    """Score each language's held-out chunks but the leaked; a language with none gets no row."""
    stream, rows = data.stream, []
    for number, language in enumerate(stream.languages):
        own = stream.language_of(stream.held_out) == number
        if len(chunks := stream.held_out[own]):
            tokens, clean = data.checked(stream.read(chunks)), ~np.isin(chunks, list(data.leaked))
            score = masked_score(predict, tokens, data.vocabulary, clean, device, together)
            if score["masked_tokens"]:
                score["bits_per_byte"] = _bits_per_byte(predict, data, tokens[clean])
                rows.append({"language": language} | score | _pooled(score, stream.documents[own]))
    return rows


def _pooled(score: dict[str, Any], documents: Ids) -> dict[str, list[Any]]:
    """Join the chunks of each document: they are alike, so an interval must count them as one."""
    names, firsts, owners = np.unique(documents, return_index=True, return_inverse=True)
    counts = np.bincount(owners, score["chunk_tokens"]).astype(int)
    sums = np.bincount(owners, np.multiply(score["chunk_losses"], score["chunk_tokens"]))
    order = np.argsort(firsts)
    return {
        "chunks": names[order].tolist(),
        "chunk_losses": (sums / counts.clip(1))[order].round(6).tolist(),
        "chunk_tokens": counts[order].tolist(),
    }
