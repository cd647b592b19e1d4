"""Go on from a trained model: its weights, its tokenizer, and the bins as that would write them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders
from transformers import AutoModelForMaskedLM, AutoTokenizer

from nawah_lib.bins.index import bin_path, token_type
from nawah_lib.bins.tokens import Provenance, Tokens, write_provenance
from nawah_lib.evaluate.encoder import quietly
from nawah_lib.evaluate.lineage import check_needs_no_loader, check_own_tokenizer
from nawah_lib.runs.display import Progress
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import atomic_folder
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.tokenizer.folder import (
    load_tokenizer,
    save_auto_tokenizer,
    special_ids,
    tokenizer_fingerprint,
    vocabulary_size,
)

_BLOCK = 2**21  # Tokens that are written again at a time


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with quietly(torch.initial_seed()):
            yield
    except Exception as error:  # The Hub, safetensors and tokenizers each raise their own.
        raise InputError(
            f"Parameter init_from: {name} cannot be loaded ({str(error).strip().splitlines()[0]}). "
            "Name a masked model on the Hugging Face Hub, or a folder such as 04_pretrain/model."
        ) from error


def start_model(name: str) -> Any:
    """Load a masked model in float32, refusing one that would not load as itself."""
    check_needs_no_loader(Path(name))
    with _loading(name):
        model, report = AutoModelForMaskedLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    if hasattr(model.config, "ngram_orders"):
        raise InputError(f"{name}: its n-gram memory would be lost. Start from a model with none.")
    missing = sorted(report["missing_keys"])
    if lost := [key for key in missing if key.startswith(f"{model.base_model_prefix}.")]:
        raise InputError(
            f"{name}: {len(lost)} of the encoder's weights are missing, such as {lost[0]}. "
            "Check that config.json belongs to these weights."
        )
    if missing:
        warn(f"{name} has no masked-token head, so that part starts untrained.")
    return model.train()


def start_tokenizer(name: str) -> Any:
    """Load the tokenizer that a model was trained with."""
    check_own_tokenizer(Path(name))
    with _loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name}: has no tokenizer. Save the model's tokenizer beside it.")
    return tokenizer


def as_start_reads(
    name: str, sources: dict[str, Tokens], maker: Path, cache: Path
) -> tuple[dict[str, Tokens], Path]:
    """Return the bins in the ids of the model `name`, and the folder of the tokenizer they use.

    `maker` made the bins. If the model has another tokenizer, their text is encoded again, once.
    """
    tokenizer = start_tokenizer(name)
    folder = cache / f"tokenizer-{fingerprint_value(tokenizer.backend_tokenizer.to_str())}"
    if not folder.is_dir():
        with atomic_folder(folder) as partial:
            save_auto_tokenizer(tokenizer, partial)
    if (wanted := tokenizer_fingerprint(folder)) == (given := tokenizer_fingerprint(maker)):
        return sources, maker
    if not isinstance(load_tokenizer(maker).decoder, decoders.ByteLevel):
        raise InputError(
            f"{maker}: this tokenizer made the bins and cannot give their text back, and {name} "
            f"has another. Give 01_tokenizer that one as `tokenizer`: {folder}."
        )
    again = {}
    for language, tokens in sources.items():
        files = [fingerprint_file(bin_path(prefix)) for prefix in tokens.prefixes]
        home = cache / f"bins-{fingerprint_value([files, given, wanted])}"
        if not home.is_dir():
            with atomic_folder(home) as partial:
                _encode_again(tokens, maker, folder, partial / "tokens", language)
        again[language] = Tokens([home / "tokens"])
    return again, folder


def _documents(tokens: Tokens, tokenizer: Tokenizer, end: int) -> Iterator[tuple[list[str], int]]:
    """Yield the texts of some documents, and how many tokens they had."""
    start = 0
    while start < len(tokens):
        block = tokens.read(start, min(_BLOCK, len(tokens) - start)).astype(np.int64)
        *whole, rest = np.split(block, np.flatnonzero(block == end) + 1)
        parts = whole or [rest]
        yield (
            tokenizer.decode_batch([part.tolist() for part in parts]),
            (size := sum(map(len, parts))),
        )
        start += size


def _encode_again(tokens: Tokens, old: Path, new: Path, prefix: Path, language: str) -> None:
    tokenizer, specials = load_tokenizer(new), special_ids(new)
    kind, count, unknown = token_type(vocabulary_size(tokenizer)), 0, 0
    with (
        bin_path(prefix).open("wb") as file,
        Progress(
            f"Encoding {language} with the model's tokenizer", len(tokens), "tokens"
        ) as progress,
    ):
        for texts, size in _documents(tokens, load_tokenizer(old), special_ids(old).eos):
            rows = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            ids = np.concatenate([[specials.bos, *row.ids, specials.eos] for row in rows])
            file.write(ids.astype(kind).tobytes())
            count, unknown = count + len(ids), unknown + int((ids == specials.unk).sum())
            progress.advance(size)
    if unknown > count / 10:
        warn(
            f"{unknown / count:.0%} of the {language} tokens are unknown to the model's tokenizer."
        )
    write_provenance(prefix, Provenance(count, tokenizer_fingerprint(new), kind.name))
