"""Find the bins that a model was pretrained on, and the test texts that they hold."""

import string
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nawah_lib.bins.index import bin_path
from nawah_lib.bins.overlap import (
    RUN,
    Leaks,
    Part,
    TokenSource,
    leaks_in_texts,
    leaks_in_tokens,
    short_documents,
)
from nawah_lib.bins.records import check_tokenizer
from nawah_lib.bins.tokens import Tokens, open_tokens
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import resolve
from nawah_lib.runs.manifest import stale_reasons
from nawah_lib.tokenizer.folder import tokenizer_fingerprint
from nawah_lib.training.models import PAIRS, pretraining_manifest

Bins = Mapping[str, TokenSource | Part] | Sequence[TokenSource | Part]
_PHRASE = 5  # So few words inside a longer document are a common phrase, and no leak.
_ENDINGS = string.punctuation + "،؛؟»”… "


def open_bins(names: Sequence[str], model: Path) -> list[Tokens]:
    """Open bins that the model's own tokenizer made; in any others no text would be found."""
    if not model.is_dir():
        raise InputError(f"{model}: --bins needs the model in a folder. Download it first.")
    tokens, fingerprint = open_tokens(names), tokenizer_fingerprint(model)
    for prefix in tokens.prefixes:
        check_tokenizer(prefix, fingerprint, model)
    return [tokens]


def find_bins(model: Path) -> list[Tokens]:
    """Open the bins that a model in a run's folder was trained on, if they are as they were."""
    if not (manifest := pretraining_manifest(model)) or manifest.metrics.get("encoded_again"):
        return []
    named = manifest.settings.get("bins") or {
        language: [manifest.folder.parent / "02_bins" / language]
        for language in manifest.metrics.get("chunks", ())
    }
    changed = {why.name for why in stale_reasons(manifest) if why.kind == "input"}
    with suppress(InputError):
        if not changed & {f"{language} bins" for language in named}:
            bins = [open_tokens([resolve(name) for name in names]) for names in named.values()]
            return bins + pair_bins(manifest.folder)
    return []


def pair_bins(stage: Path) -> list[Tokens]:
    """Open any translations that the model in a stage's folder was trained on."""
    return [Tokens([stage / PAIRS])] if bin_path(stage / PAIRS).is_file() else []


def leaks_in_bins(
    texts: Sequence[str], tokenizer: Any, bins: Iterable[TokenSource | Part], limit: int
) -> Leaks:
    """Find the texts that are in the bins, as documents or inside them.

    `tokenizer` is the transformers tokenizer that made the bins.
    """

    def encode(forms: Iterable[str]) -> list[list[int]]:
        return tokenizer(list(forms), add_special_tokens=False, verbose=False)["input_ids"]

    def decode(rows: list[list[int]]) -> list[str]:
        return tokenizer.backend_tokenizer.decode_batch(rows)

    bins, words, sought = list(bins), [len(text.split()) for text in texts], []
    # Inside a document the first token may take a space, and the last join what follows it.
    for space in ("", " "):
        inner = encode(space + text.strip().rstrip(_ENDINGS) for text in texts)
        for count, ids in zip(words, inner, strict=True):
            sought.append(ids if count > _PHRASE or len(ids) >= 2 * RUN else [])
    # In a small vocabulary a run of tokens is a mere phrase, so a short text must be there whole.
    least = np.tile(np.where(np.less(words, RUN), 0.9, 0.5), 2)
    found = leaks_in_tokens(sought, bins, limit, least=least)
    marks = [mark for mark in (tokenizer.bos_token_id, tokenizer.eos_token_id) if mark is not None]
    short = (text for rows in short_documents(bins, marks, limit) for text in decode(rows))
    copies = leaks_in_texts(decode(encode(texts)), short)  # Both as the tokenizer normalises them
    return Leaks(found.leaked.reshape(2, -1).any(axis=0) | copies.leaked, found.looked_at)
