"""Bits per byte at hidden whole words: a masked loss that compares across tokenizers.

The text alone decides which words are hidden, and all of a word's tokens are hidden at once. So
every tokenizer is asked for the same bytes, and none sees a part of the answer.
"""

import math
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import cross_entropy

from nawah_lib.pretrain.data import Ids
from nawah_lib.tokenizer.folder import SpecialIds
from nawah_lib.training.blocked import IGNORE

WORD_RATE = 0.15
_WORD = re.compile(r"\s*(\S+)")
_BATCH_TOKENS = 1536  # So that a batch's logits stay in a CPU's cache

Predictor = Callable[[Ids, Ids], Tensor]
"""Given corrupted ids and labels, returns the logits at the labelled positions."""


def predictor(model: Any) -> Predictor:
    """Return the `Predictor` of a transformers masked language model."""

    def predict(corrupted: Ids, labels: Ids) -> Tensor:
        logits = model(input_ids=torch.from_numpy(corrupted).to(model.device)).logits
        return logits[torch.from_numpy(labels != IGNORE).to(model.device)].float()

    return predict


@torch.no_grad()
def word_score(
    predict: Predictor,
    tokenizer: Tokenizer,
    specials: SpecialIds,
    texts: Sequence[str],
    length: int,
    *,
    framed: bool = False,
) -> dict[str, Any]:
    """Return `bits_per_byte` over the hidden words, and each text's `text_bits` and `text_bytes`.

    The texts are packed into chunks of `length` tokens, as in training, and nothing is padded.
    `framed` puts each chunk between the marks, for a model that has only read whole texts.
    """
    if tokenizer.truncation or tokenizer.padding:
        tokenizer = Tokenizer.from_str(tokenizer.to_str())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
    bits, sizes = np.zeros(len(texts)), np.zeros(len(texts), np.int64)
    ids, hidden, owners = [], [], []
    for number, one in enumerate(tokenizer.encode_batch(list(texts), add_special_tokens=False)):
        text, tokens = texts[number], np.array(one.ids, np.int64)
        spans = np.array(one.offsets, np.int64).reshape(-1, 2)
        picked, sizes[number] = _hide_words(text, spans)
        # An unknown token says nothing of its text, which would have to be spelt out.
        unknown = spans[picked & (tokens == specials.unk)]
        bits[number] = 8 * sum(len(text[start:stop].encode()) for start, stop in unknown)
        ids += [specials.bos, *one.ids, specials.eos]
        hidden += [False, *picked, False]
        owners += [number] * (len(tokens) + 2)
    if any(hidden):
        nats = _losses(predict, np.array(ids), np.array(hidden), specials, length, framed)
        bits += np.bincount(owners, nats) / math.log(2)
    return {
        "bits_per_byte": float(bits.sum() / sizes.sum()) if sizes.any() else math.nan,
        "text_bits": bits.tolist(),
        "text_bytes": sizes.tolist(),
    }


def _hide_words(text: str, spans: Ids) -> tuple[NDArray[np.bool_], int]:
    """Return which tokens are hidden, and the bytes of the hidden words with the space before."""
    words = list(_WORD.finditer(text))
    draws = np.random.default_rng(zlib.crc32(text.encode())).random(len(words))
    letters, spaces, size = np.zeros(len(text) + 1, bool), np.zeros(len(text) + 1, bool), 0
    for word in (word for word, draw in zip(words, draws, strict=True) if draw < WORD_RATE):
        letters[word.start(1) : word.end()] = spaces[word.start() : word.start(1)] = True
        size += len(word[0].encode())
    before = np.concatenate([[0], letters.cumsum()])
    starts, stops = spans.T
    # A token of whitespace alone goes with the word after it; its span may be trimmed to nothing.
    blank = np.array([not text[start:stop].strip() for start, stop in spans], bool)
    return np.where(blank, (letters | spaces)[starts], before[stops] > before[starts]), size


def _losses(
    predict: Predictor,
    ids: Ids,
    hidden: NDArray[np.bool_],
    specials: SpecialIds,
    length: int,
    framed: bool,
) -> NDArray[np.float64]:
    """Return the loss of each token of a stream in nats, which is 0 where it is not hidden."""
    width = min(length - 2 * framed, len(ids))
    starts = np.arange(0, len(ids), width)[:, None]
    # The last chunk reaches back to be as long as the others, and scores only what is new.
    places = np.minimum(starts, len(ids) - width) + np.arange(width)  # (chunks, width)
    scored = hidden[places] & (places >= starts)
    corrupted = np.where(hidden, specials.mask, ids)[places]
    labels = np.where(scored, ids[places], IGNORE)
    if framed:
        marks = ((0, 0), (specials.bos, specials.eos))
        corrupted = np.pad(corrupted, ((0, 0), (1, 1)), constant_values=marks)
        labels = np.pad(labels, ((0, 0), (1, 1)), constant_values=IGNORE)
    losses, size = np.zeros(len(ids)), max(1, _BATCH_TOKENS // length)
    for first in range(0, len(places), size):
        part = slice(first, first + size)
        if len(wanted := places[part][scored[part]]):
            logits = predict(corrupted[part], labels[part])
            truth = torch.from_numpy(ids[wanted]).to(logits.device)
            losses[wanted] = cross_entropy(logits, truth, reduction="none").cpu().numpy()
    return losses
