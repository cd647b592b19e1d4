"""Load any Hugging Face encoder, and run it over texts in batches of like length."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.utils import logging

from nawah_lib.runs.errors import InputError, warn

Tokens = Sequence[Sequence[int]]
Loader = Callable[[str], nn.Module]
MEAN_WEIGHT = 512.0  # Of the mean against the first token; see `sentence_vectors`.
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}


@contextmanager
def quietly(seed: int = 0) -> Iterator[None]:
    """Build, load or save models with seeded new weights, and without transformers' chatter."""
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


class Backbone:
    """A model's tokenizer, and fresh copies of its encoder, pretrained or untrained."""

    def __init__(
        self, name: str, max_length: int, device: torch.device, loader: Loader | None = None
    ) -> None:
        self.name, self.device, self._loader = name, device, loader
        with self._loading():
            self.config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            # In a task's text, "[MASK]" and "<mask>" are text.
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                name, split_special_tokens=True, trust_remote_code=False
            )
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise InputError(f"{name}: has no tokenizer. Save the model's tokenizer beside it.")
        if self.config.is_encoder_decoder or self.tokenizer.pad_token_id is None:
            raise InputError(
                f"{name}: a {self.config.model_type} model with a decoder or no padding token "
                "cannot be scored. Name an encoder, such as a BERT or a RoBERTa."
            )
        self.has_memory = hasattr(self.config, "ngram_orders")
        encoder = self.build(trained=True, seed=0)
        if len(self.tokenizer) > self.config.vocab_size:
            raise InputError(
                f"{name}: the tokenizer has {len(self.tokenizer):,} tokens but the model "
                f"{self.config.vocab_size:,}. Save the model's own tokenizer beside it."
            )
        positions = getattr(self.config, "max_position_embeddings", max_length)
        # RoBERTa and its kin number their positions from after the padding id.
        if (
            start := getattr(getattr(encoder, "embeddings", None), "padding_idx", None)
        ) is not None:
            positions -= start + 1
        self.max_length = min(max_length, positions, self.tokenizer.model_max_length)

    @contextmanager
    def _loading(self, seed: int = 0) -> Iterator[None]:
        try:
            with quietly(seed):
                yield
        except InputError:
            raise
        except Exception as error:  # The Hub, safetensors and tokenizers each raise their own.
            path = Path(self.name)
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            if path.exists() and not (path / "config.json").is_file():
                cause = "it holds no config.json"
            elif not path.exists():
                cause = f"no such folder, and the Hub did not give it: {cause}"
            raise InputError(
                f"{self.name}: cannot be loaded ({cause}). Name a folder that save_pretrained "
                "wrote, such as a run's 04_pretrain/model, or a model on the Hugging Face Hub."
            ) from error

    def build(self, trained: bool, seed: int) -> Any:
        """Return a new encoder in float32. An untrained one has transformers' initial weights."""
        model: Any
        with self._loading(seed):
            if not trained:
                model = AutoModel.from_config(copy.deepcopy(self.config), dtype=torch.float32)
            elif self._loader:
                model = self._loader(self.name)
            else:
                model, report = AutoModel.from_pretrained(
                    self.name,
                    dtype=torch.float32,
                    output_loading_info=True,
                    trust_remote_code=False,
                )
                if missing := sorted(k for k in report["missing_keys"] if "pooler" not in k):
                    raise InputError(
                        f"{self.name}: {len(missing)} of the encoder's weights are missing, such "
                        f"as {missing[0]}. Check that config.json belongs to these weights."
                    )
                if self.has_memory:  # Stock loading would silently leave it out.
                    from nawah_lib.ngram.model import attach_saved_memory

                    attach_saved_memory(model, self.name, in_memory=True)
        return getattr(model, "base_model", model).to(self.device).eval()

    def tokenize(self, texts: Sequence[str], title: str) -> list[list[int]]:
        """Return each text's ids, cut to `max_length` as a user of the tokenizer would cut them."""
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.max_length)["input_ids"]
        unknown = sum(row.count(self.tokenizer.unk_token_id) for row in rows)
        if unknown > 0.1 * (total := sum(map(len, rows))):
            warn(f"{title}: {unknown / total:.0%} of the tokens are unknown to {self.name}.")
        return [row or [self.tokenizer.pad_token_id] for row in rows]

    def pad(self, rows: Tokens) -> dict[str, Tensor]:
        """Return one batch, on the CPU."""
        lengths = torch.tensor([len(row) for row in rows])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        ids = torch.full(mask.shape, self.tokenizer.pad_token_id)
        ids[mask] = torch.tensor([token for row in rows for token in row])
        return {"input_ids": ids, "attention_mask": mask.long()}

    @torch.no_grad()
    def apply(self, function: Callable[..., Tensor], rows: Tokens) -> NDArray[np.float32]:
        """Return `function(input_ids, attention_mask)` for each row, in the rows' order."""
        order = np.argsort([-len(row) for row in rows], kind="stable")
        results, start = [], 0
        while start < len(rows):
            size = max(1, _BATCH_TOKENS[self.device.type] // len(rows[order[start]]))
            batch = self.pad([rows[i] for i in order[start : start + size]])
            results.append(function(**{k: v.to(self.device) for k, v in batch.items()}))
            start += size
        return torch.cat(results).cpu().numpy()[np.argsort(order)]


def sentence_vectors(encoder: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """Return the mean of each text's last hidden states, normalised: (texts, hidden).

    The trace of the first token is what a residual connection adds when a stock layer takes the
    mean (see `export`). Having it here too makes the saved classifier the very one scored.
    """
    hidden = encoder(input_ids=input_ids, attention_mask=attention_mask)[0].float()
    mask = attention_mask[..., None]
    mean = (hidden * mask).sum(dim=1) / mask.sum(dim=1)
    return nn.functional.layer_norm(MEAN_WEIGHT * mean + hidden[:, 0], mean.shape[-1:])
