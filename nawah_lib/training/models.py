"""Load a saved model and its tokenizer, for training, scoring and serving alike."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import resolve
from nawah_lib.runs.manifest import Manifest, damaged_outputs, stage_in, stale_reasons
from nawah_lib.runs.publish import finish_publishing
from nawah_lib.tokenizer.folder import tokenizer_fingerprint

# In the config.json of a model that we trained
FINGERPRINT_KEY = "nawah_tokenizer_fingerprint"
MASKED_HEAD_KEY = "nawah_masked_head"  # Whether the last run trained it
VECTORS_KEY = "nawah_text_vectors"  # Likewise
LINEAGE_KEY = "nawah_lineage"  # A sentence for each run that made it, the earliest first
PAIRS = "pairs"  # Beside a model in its run: the bins of the translations that it saw

_SAVED_FOLDER = "a folder that save_pretrained wrote, such as a run's 04_pretrain/model"
_USE_A_LOADER = "If its class is your own, give evaluate_encoder a `loader` that builds it."
_warn_once = cache(warn)  # Each fine-tune loads its model again.


@contextmanager
def quietly(seed: int = 0) -> Iterator[None]:
    """Build, load or save models with seeded new weights, and without transformers' logging."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def loading(name: str, seed: int = 0, kind: str = _SAVED_FOLDER) -> Iterator[None]:
    """Load the model `name` `quietly`, and explain any failure. `kind` says what to name."""
    path = Path(name)
    try:
        finish_publishing(path)
        with quietly(seed):
            yield
    except InputError:
        raise
    except Exception as error:  # The Hub, safetensors and tokenizers each raise their own.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if not path.exists():
            cause = f"no such folder, and the Hub did not give it: {cause}"
        elif not (path / "config.json").is_file():
            cause = "it holds no config.json"
        raise InputError(
            f"{name}: cannot be loaded ({cause}). Name {kind}, or a model on the Hugging Face Hub."
        ) from error


def pretraining_manifest(model: Path) -> Manifest | None:
    """Return the manifest of the pretraining run that wrote these very weights here."""
    model = model.resolve()
    manifest, weights = stage_in(model.parent), f"{model.name}/model.safetensors"
    if manifest and manifest.stage == "04_pretrain" and weights in manifest.outputs:
        return None if weights in {why.name for why in damaged_outputs(manifest)} else manifest
    return None


def load_auto_tokenizer(name: str, **options: Any) -> Any:
    """Load the tokenizer that a model was trained with, and refuse any other."""
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one.
        raise InputError(f"{name}: has no tokenizer. Save the model's tokenizer beside it.")
    if (trained_with := _trained_with(Path(name))) and trained_with != tokenizer_fingerprint(name):
        raise InputError(
            f"{name}: its tokenizer is not the one that the model was trained with, so the ids "
            "would mean other tokens. Copy back the files of that run's 01_tokenizer/tokenizer."
        )
    return tokenizer


def _trained_with(model: Path) -> str:
    """Return the fingerprint of a model's tokenizer, or "" if nothing casts doubt on its own."""
    try:
        if recorded := json.loads((model / "config.json").read_bytes()).get(FINGERPRINT_KEY):
            return recorded
    except (OSError, ValueError, AttributeError):
        return ""  # It is on the Hub, or loading it will say what is wrong.
    # The first release recorded the tokenizer only as a file in the run's manifest.
    manifest, own = pretraining_manifest(model), f"{model.resolve().name}/tokenizer.json"
    if not manifest or own not in {why.name for why in damaged_outputs(manifest)}:
        return ""
    # The file differs, but may only have been saved again. The run's own copy can tell.
    if "tokenizer" not in {why.name for why in stale_reasons(manifest)}:
        default = manifest.folder.parent / "01_tokenizer" / "tokenizer"
        with suppress(InputError):
            return tokenizer_fingerprint(resolve(manifest.settings.get("tokenizer_dir") or default))
    return "unknown"


def load_pretrained(name: str, auto: Any = AutoModel, seed: int = 0) -> tuple[Any, bool]:
    """Return a model in float32, and whether its files held the head that the class `auto` adds.

    A model that would not load as itself is refused. An n-gram memory is left to the caller.
    """
    with loading(name, seed):
        if (run := pretraining_manifest(Path(name))) and not run.metrics.get("stock", True):
            raise InputError(
                f"{name}: it was trained with code of its own, such as hooks, which the folder "
                f"does not hold. Score it in 04_pretrain. {_USE_A_LOADER}"
            )
        model, report = auto.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    prefix = f"{model.base_model_prefix}."
    encoder = (prefix, *(f"{part}." for part, _ in model.base_model.named_children()))
    missing = [
        key for key in report["missing_keys"] if auto is not AutoModel or "pooler" not in key
    ]
    if absent := [key for key in missing if key.startswith(encoder)]:
        raise InputError(
            f"{name}: {len(absent)} of the encoder's weights are missing, such as {min(absent)}. "
            f"Check that config.json belongs to these weights. {_USE_A_LOADER}"
        )
    unknown = [kind for kind in model.config.architectures or () if not is_stock_class(kind)]
    unknown += sorted(
        key
        for key in report["unexpected_keys"]
        if key.startswith(encoder) and "ngram_memory." not in key and "pooler" not in key
    )
    if unknown:
        remark = f"{name}: transformers' {type(model).__name__} knows no {unknown[0]}"
        # Published checkpoints often carry such leftovers, and ours never do.
        if hasattr(model.config, FINGERPRINT_KEY):
            raise InputError(f"{remark}, so another model would be loaded. {_USE_A_LOADER}")
        _warn_once(f"{remark}, and is loaded without it. {_USE_A_LOADER}")
    return model, not missing


def is_stock_class(name: str) -> bool:
    """Tell whether transformers has a model class of this name."""
    return name in transformers.__all__  # type: ignore[attr-defined]


def longest_input(model: Any, tokenizer: Any, wanted: int) -> int:
    """Return how many of `wanted` tokens a model can read."""
    positions = getattr(model.config, "max_position_embeddings", wanted)
    # RoBERTa and its kin number their positions from after the padding id.
    embeddings: Any = getattr(getattr(model, "base_model", model), "embeddings", None)
    if hasattr(embeddings, "position_embeddings") and hasattr(embeddings, "padding_idx"):
        positions -= embeddings.padding_idx + 1
    return min(wanted, positions, tokenizer.model_max_length)


def pad_rows(rows: Sequence[Sequence[int]], pad_id: int) -> tuple[Tensor, Tensor]:
    """Return (rows, longest) ids padded on the right, and the boolean mask of the real ones."""
    lengths = torch.tensor([len(row) for row in rows])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.full(mask.shape, pad_id)
    ids[mask] = torch.tensor([token for row in rows for token in row])
    return ids, mask


def mean_pool(states: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of each text's (texts, length, hidden) states, leaving out padding."""
    weights = mask[..., None].to(states.dtype)
    return (states * weights).sum(dim=1) / weights.sum(dim=1)
