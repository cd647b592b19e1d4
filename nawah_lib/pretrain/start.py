"""Start from a trained model: its weights, its tokenizer, and the bins as that would write them."""

import shutil
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM

from nawah_lib.bins.index import bin_path, token_type
from nawah_lib.bins.records import Provenance, write_provenance
from nawah_lib.bins.tokens import Tokens
from nawah_lib.runs.display import Progress
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import atomic_folder
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.publish import is_intact, record
from nawah_lib.tokenizer.folder import (
    load_tokenizer,
    save_auto_tokenizer,
    special_ids,
    tokenizer_files,
    tokenizer_fingerprint,
    vocabulary_size,
    warn_of_unknown,
)
from nawah_lib.tokenizer.normal_form import has_first_space
from nawah_lib.training.models import load_auto_tokenizer, load_pretrained, loading
from nawah_lib.training.vectors import MODULES, read_modules

_BLOCK = 2**21  # Tokens that are written again at a time
_PADDING = 128  # Vocabularies are often rounded up to a multiple of this.
_SENTENCE_FILES = (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")
_warn_once = lru_cache(1)(warn)  # A run builds its model several times.


def start_model(name: str) -> Any:
    """Load a masked model to train further, refusing one that would not load as itself."""
    model, has_head = load_pretrained(name, AutoModelForMaskedLM, torch.initial_seed())
    if hasattr(model.config, "ngram_orders"):
        raise InputError(f"{name}: its n-gram memory would be lost. Start from a model with none.")
    if not has_head:
        _warn_once(f"{name} has no masked-token head, so that part starts untrained.")
    return model.train()


def start_tokenizer(name: str) -> Any:
    """Load the tokenizer that a model was trained with. A Trainer's checkpoint may have none."""
    if Path(name, "trainer_state.json").is_file() and not tokenizer_files(name):
        return None
    return load_auto_tokenizer(name)


def copy_sentence_modules(name: str, folder: Path) -> None:
    """Give a saved model the pooling and projections that followed its start's layers."""
    if not (parts := [one["path"] for one in read_modules(name)]):
        return
    # A part's path is a folder's name, or empty for the layers; any other would leave `folder`.
    if parts[0] or any(Path(part).name != part or part in ("", "..") for part in parts[1:]):
        warn(f"{name}: its {MODULES} has an unusual layout, so its pooling is not carried over.")
        return
    patterns, source = [*_SENTENCE_FILES, *(f"{part}/*" for part in parts[1:])], Path(name)
    if not source.is_dir():
        with loading(name):
            source = Path(snapshot_download(name, allow_patterns=patterns))
    for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
        (copy := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def beside_the_layers(name: str) -> tuple[dict[str, Tensor], list[str]]:
    """Return what a masked model leaves of a start: its pooler, and its other parts' names."""
    with loading(name):
        options: dict[str, Any] = {"output_loading_info": True, "trust_remote_code": False}
        unused = AutoModelForMaskedLM.from_pretrained(name, **options)[1]["unexpected_keys"]
        pooler = {}
        if any("pooler." in key for key in unused):
            weights = AutoModel.from_pretrained(name, **options)[0].state_dict()
            pooler = {key: one.float() for key, one in weights.items() if key.startswith("pooler.")}
    others = (
        key for key in unused if key.endswith(".weight") and not (pooler and "pooler." in key)
    )
    return pooler, sorted(key.removesuffix(".weight") for key in others)


def as_start_reads(
    name: str, sources: dict[str, Tokens], maker: Path, cache: Path
) -> tuple[dict[str, Tokens], Path]:
    """Return the bins in the ids of the model `name`, and the folder of the tokenizer they use.

    `maker` made the bins. If the model has another tokenizer, their text is encoded again, once.
    """
    if (tokenizer := start_tokenizer(name)) is None:
        with loading(name):
            rows = AutoConfig.from_pretrained(name).vocab_size
        if not 0 <= rows - (size := vocabulary_size(load_tokenizer(maker))) < _PADDING:
            raise InputError(
                f"{name}: has no tokenizer, and {rows:,} ids where {maker} has {size:,}. Save the "
                "tokenizer that it was trained with into it."
            )
        warn(f"{name} has no tokenizer, so it is taken to have been trained with {maker}.")
        return sources, maker
    folder = cache / f"tokenizer-{fingerprint_value(tokenizer.backend_tokenizer.to_str())}"
    if not folder.is_dir():
        with atomic_folder(folder) as partial:
            save_auto_tokenizer(tokenizer, partial)
    if (wanted := tokenizer_fingerprint(folder)) == (given := tokenizer_fingerprint(maker)):
        return sources, maker
    made_with = load_tokenizer(maker)
    if not (has_first_space(made_with) or isinstance(made_with.decoder, decoders.ByteLevel)):
        raise InputError(
            f"{maker}: this tokenizer made the bins and cannot give their text back, and {name} "
            f"has another. Give 01_tokenizer that one as `tokenizer`: {folder}."
        )
    again = {}
    for language, tokens in sources.items():
        files = [fingerprint_file(bin_path(prefix)) for prefix in tokens.prefixes]
        home = cache / f"bins-{fingerprint_value([files, given, wanted])}"
        if not is_intact(home, "bins"):
            with atomic_folder(home) as partial:
                _encode_again(tokens, maker, folder, partial / "tokens", language)
                record(partial, "bins", {x.name: fingerprint_file(x) for x in partial.iterdir()})
        again[language] = Tokens([home / "tokens"])
    return again, folder


def _documents(tokens: Tokens, tokenizer: Tokenizer, end: int) -> Iterator[tuple[list[str], int]]:
    """Yield the texts of some documents, and how many tokens they had."""
    start = 0
    while start < len(tokens):
        block = tokens.read(start, min(_BLOCK, len(tokens) - start)).astype(np.int64)
        *whole, rest = np.split(block, np.flatnonzero(block == end) + 1)
        parts = whole or [rest]
        size = sum(map(len, parts))
        yield tokenizer.decode_batch([part.tolist() for part in parts]), size
        start += size


def _encode_again(tokens: Tokens, old: Path, new: Path, prefix: Path, language: str) -> None:
    tokenizer, specials = load_tokenizer(new), special_ids(new)
    kind, count, unknown = token_type(vocabulary_size(tokenizer)), 0, 0
    label = f"Encoding {language} with the model's tokenizer"
    with bin_path(prefix).open("wb") as file, Progress(label, len(tokens), "tokens") as progress:
        for texts, size in _documents(tokens, load_tokenizer(old), special_ids(old).eos):
            rows = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            ids = np.concatenate([[specials.bos, *row.ids, specials.eos] for row in rows])
            file.write(ids.astype(kind).tobytes())
            count, unknown = count + len(ids), unknown + int((ids == specials.unk).sum())
            progress.advance(size)
    warn_of_unknown(f"The model's tokenizer on {language}", unknown / count)
    write_provenance(prefix, Provenance(count, tokenizer_fingerprint(new), kind.name))
