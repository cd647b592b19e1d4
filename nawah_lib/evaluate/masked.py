"""Measure any masked language model's loss on held-out text."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM

from nawah_lib.bins.overlap import TOKEN_LIMIT, TokenSource
from nawah_lib.evaluate.encoder import load_encoder, open_tokenizer
from nawah_lib.evaluate.lineage import leaks_in_bins
from nawah_lib.evaluate.windows import Splitter, Windowing
from nawah_lib.pretrain.bits import word_score
from nawah_lib.pretrain.data import Ids, Vocabulary
from nawah_lib.pretrain.heldout import masked_score
from nawah_lib.runs.display import Progress
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import model_location
from nawah_lib.tokenizer.folder import SpecialIds, warn_of_unknown
from nawah_lib.training.blocked import IGNORE
from nawah_lib.training.devices import choose_device
from nawah_lib.training.models import MASKED_HEAD_KEY, longest_input
from nawah_lib.verdicts import interval, mean_loss


def held_out_loss(
    model_dir: str | os.PathLike[str],
    texts: Mapping[str, Sequence[str]],
    *,
    max_length: int = 128,
    device: str = "auto",
    bins: Sequence[TokenSource] = (),
) -> pd.DataFrame:
    """Return a row for each label of `texts`: the loss at 15% of its tokens, always the same ones.

    A document is read in windows of `max_length` tokens, each between the model's own marks. The
    interval counts documents. `bits_per_byte` is at whole words that the text alone picks, so it
    compares across tokenizers. `bins` are searched for the documents.
    """
    model, has_head = load_encoder(name := model_location(model_dir), AutoModelForMaskedLM)
    tokenizer = open_tokenizer(name, model)
    trained = has_head and getattr(model.config, MASKED_HEAD_KEY, True)
    if not trained or tokenizer.mask_token_id is None:
        raise InputError(
            f"{name}: it has no trained masked-token head, or no mask token. Score it on tasks."
        )
    pad, frame = tokenizer.pad_token_id, tokenizer("")["input_ids"] or [tokenizer.pad_token_id]
    unk = pad if tokenizer.unk_token_id is None else tokenizer.unk_token_id
    specials = SpecialIds(unk, frame[0], frame[-1], pad, tokenizer.mask_token_id)
    vocabulary = Vocabulary(len(tokenizer), specials)
    length, rows = longest_input(model, tokenizer, max_length), []
    model.to(choose_device(device)).eval()
    for label, documents in texts.items():
        splitter = Splitter(tokenizer.backend_tokenizer, pad)
        how = Windowing(room := length - splitter.marks, room, 0)
        windows = [[*splitter.split(sides, how)] for sides in splitter.sides(documents)]
        ids = np.array([w.ids + [pad] * (length - len(w.ids)) for own in windows for w in own])
        with Progress(f"Held-out loss on {label}", len(ids), "windows") as progress:
            score = masked_score(partial(_logits, model, pad, progress), ids, vocabulary)
        if not score["masked_tokens"]:
            raise InputError(f"{label}: so short a text gets no mask. Give more.")
        by_document = partial(np.bincount, [n for n, own in enumerate(windows) for _ in own])
        counts = by_document(score["chunk_tokens"])
        sums = by_document(np.multiply(score["chunk_tokens"], score["chunk_losses"]))
        losses = mean_loss(sums[counts > 0] / counts[counts > 0], counts[counts > 0])
        with Progress(f"Bits per byte on {label}", len(ids), "windows") as progress:
            predict, backend = partial(_logits, model, pad, progress), tokenizer.backend_tokenizer
            words = word_score(predict, backend, specials, documents, length, framed=True)
        bits, sizes = np.array(words["text_bits"]), np.array(words["text_bytes"])
        per_byte = {f"bits_per_byte{end}": np.nan for end in ("", "_low", "_high")}
        if (hidden := sizes > 0).any():
            mean = mean_loss(bits[hidden] / sizes[hidden], sizes[hidden])
            per_byte = interval(mean).columns("bits_per_byte")
        unknown = float(np.mean(ids[~np.isin(ids, [pad, *frame])] == tokenizer.unk_token_id))
        warn_of_unknown(f"{name} on {label}", unknown)
        leaked = leaks_in_bins(documents, tokenizer, bins, TOKEN_LIMIT).share if bins else np.nan
        rows.append(
            {"text": label, **interval(losses).columns("loss"), **per_byte}
            | {key: score[key] for key in ("accuracy", "masked_tokens")}
            | {"documents": len(documents), "max_length": length}
            | {"unknown_share": unknown, "leaked_share": leaked}
        )
    return pd.DataFrame(rows)


def _logits(model: Any, pad: int, progress: Progress, corrupted: Ids, labels: Ids) -> Tensor:
    longest = 1 + np.flatnonzero(((corrupted != pad) | (labels != IGNORE)).any(axis=0))[-1]
    ids, picked = (
        torch.from_numpy(one[:, :longest]).to(model.device) for one in (corrupted, labels != IGNORE)
    )
    # With 250,000 ids the output layer is most of the work, so it gets the masked places alone.
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, given: (given[0][picked],)):
        logits = model(input_ids=ids, attention_mask=(ids != pad).long()).logits
    progress.advance(len(ids))
    return logits[picked] if logits.ndim == 3 else logits  # Some models never call that layer.
