"""What a model of ours was made from: its tokenizer, and its bins, which may hold test texts."""

import json
import string
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nawah_lib.bins.overlap import (
    RUN,
    Leaks,
    Part,
    TokenSource,
    leaks_in_texts,
    leaks_in_tokens,
    short_documents,
)
from nawah_lib.bins.tokens import Tokens, open_tokens
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import resolve
from nawah_lib.runs.manifest import Manifest, damaged_outputs, read_manifest, stale_reasons
from nawah_lib.tokenizer.folder import tokenizer_fingerprint

FINGERPRINT_KEY = "nawah_tokenizer_fingerprint"  # In a model's config.json
MASKED_HEAD_KEY = "nawah_masked_head"  # There too: whether the last run trained it
VECTORS_KEY = "nawah_text_vectors"  # Likewise
_PHRASE = 5  # So few words inside a longer document are a common phrase, and no leak.
_ENDINGS = string.punctuation + "،؛؟»”… "


def _manifest_of(model: Path) -> Manifest | None:
    """Return the manifest of the pretraining run that wrote these very weights here."""
    model = model.resolve()
    with suppress(InputError):  # Someone else's manifest.json
        manifest, weights = read_manifest(model.parent), f"{model.name}/model.safetensors"
        if manifest and manifest.stage == "04_pretrain" and weights in manifest.outputs:
            return None if weights in {why.name for why in damaged_outputs(manifest)} else manifest
    return None


def check_own_tokenizer(model: Path) -> None:
    """Refuse a model of ours that holds another tokenizer than it was trained with."""
    try:
        recorded = json.loads((model / "config.json").read_bytes()).get(FINGERPRINT_KEY)
    except (OSError, ValueError, AttributeError):
        return  # It is on the Hub, or loading it will say what is wrong.
    if not recorded:
        manifest = _manifest_of(model)
        own = f"{model.resolve().name}/tokenizer.json"
        if not manifest or own not in {why.name for why in damaged_outputs(manifest)}:
            return
        # The file differs, but may only have been saved again. The run's own copy can tell.
        if "tokenizer" not in {why.name for why in stale_reasons(manifest)}:
            default = manifest.folder.parent / "01_tokenizer" / "tokenizer"
            with suppress(InputError):
                recorded = tokenizer_fingerprint(
                    resolve(manifest.settings.get("tokenizer_dir") or default)
                )
    if recorded != tokenizer_fingerprint(model):
        raise InputError(
            f"{model}: its tokenizer is not the one that the model was trained with, so the ids "
            "would mean other tokens. Copy back the files of that run's 01_tokenizer/tokenizer."
        )


def check_needs_no_loader(model: Path) -> None:
    """Refuse a model whose run found that its folder alone gives another model."""
    if (manifest := _manifest_of(model)) and not manifest.metrics.get("stock", True):
        raise InputError(
            f"{model}: it was trained with code of its own, such as hooks, which the folder does "
            "not hold. Score it in 04_pretrain, or give evaluate_encoder a `loader` that builds it."
        )


def find_bins(model: Path) -> list[Tokens]:
    """Open the bins that a model in a run's folder was trained on, if they are as they were."""
    if not (manifest := _manifest_of(model)) or manifest.metrics.get("encoded_again"):
        return []
    named = manifest.settings.get("bins") or {
        language: [manifest.folder.parent / "02_bins" / language]
        for language in manifest.metrics.get("chunks", ())
    }
    changed = {why.name for why in stale_reasons(manifest) if why.kind == "input"}
    with suppress(InputError):
        if not changed & {f"{language} bins" for language in named}:
            return [open_tokens([resolve(name) for name in names]) for names in named.values()]
    return []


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
        inner = encode(space + text.rstrip(_ENDINGS) for text in texts)
        for count, ids in zip(words, inner, strict=True):
            sought.append(ids if count > _PHRASE or len(ids) >= 2 * RUN else [])
    # In a small vocabulary a run of tokens is a mere phrase, so a short text must be there whole.
    least = np.tile(np.where(np.less(words, RUN), 0.9, 0.5), 2)
    found = leaks_in_tokens(sought, bins, limit, least=least)
    marks = [mark for mark in (tokenizer.bos_token_id, tokenizer.eos_token_id) if mark is not None]
    short = (text for rows in short_documents(bins, marks, limit) for text in decode(rows))
    copies = leaks_in_texts(decode(encode(texts)), short)  # Both as the tokenizer normalises them
    return Leaks(found.leaked.reshape(2, -1).any(axis=0) | copies.leaked, found.looked_at)
