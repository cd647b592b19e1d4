"""Load any Hugging Face encoder, and run it over texts in batches of like length."""

import copy
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

from nawah_lib.evaluate.lineage import FINGERPRINT_KEY
from nawah_lib.pretrain.model import layers_of
from nawah_lib.runs.display import Progress
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.fingerprint import fingerprint_value

Tokens = Sequence[Sequence[int]]
MEAN_WEIGHT = 512.0  # Of the mean against the first token; see `Encoder.vectors`.
_LIKE_LAYERS = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra")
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


@contextmanager
def loading(name: str, seed: int = 0) -> Iterator[None]:
    """Load `quietly`, and explain any failure."""
    try:
        with quietly(seed):
            yield
    except InputError:
        raise
    except Exception as error:  # The Hub, safetensors and tokenizers each raise their own.
        path = Path(name)
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if path.exists() and not (path / "config.json").is_file():
            cause = "it holds no config.json"
        elif not path.exists():
            cause = f"no such folder, and the Hub did not give it: {cause}"
        raise InputError(
            f"{name}: cannot be loaded ({cause}). Name a folder that save_pretrained "
            "wrote, such as a run's 04_pretrain/model, or a model on the Hugging Face Hub."
        ) from error


def auto_tokenizer(name: str, **options: Any) -> Any:
    """Load a model's tokenizer. transformers would make an empty one where it has none."""
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name}: has no tokenizer. Save the model's tokenizer beside it.")
    return tokenizer


def require_weights(name: str, missing: Sequence[str], advice: str = "") -> None:
    """Refuse a model that lacks weights of its encoder, which transformers would draw anew."""
    if missing:
        raise InputError(
            f"{name}: {len(missing)} of the encoder's weights are missing, such as "
            f"{min(missing)}. Check that config.json belongs to these weights. {advice}".strip()
        )


def longest_input(model: Any, tokenizer: Any, wanted: int) -> int:
    """Return how many of `wanted` tokens a model can read."""
    positions = getattr(model.config, "max_position_embeddings", wanted)
    # RoBERTa and its kin number their positions from after the padding id.
    embeddings: Any = getattr(getattr(model, "base_model", model), "embeddings", None)
    if hasattr(embeddings, "position_embeddings") and hasattr(embeddings, "padding_idx"):
        positions -= embeddings.padding_idx + 1
    return min(wanted, positions, tokenizer.model_max_length)


class _Reached(Exception):
    """Carries hidden states out of a forward pass, whose remainder is not needed."""


class Encoder(nn.Module):
    """Any model's last hidden states, by its own `forward`, less its language-model head."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    @property
    def base(self) -> Any:
        """The part of the model that comes before its head."""
        return getattr(self.model, "base_model", self.model)

    def forward(self, **inputs: Tensor) -> Tensor:
        def stop(_: nn.Module, given: Any, outputs: Any = None) -> None:
            raise _Reached(given if outputs is None else outputs)

        with ExitStack() as hooks:
            if self.base is not self.model:
                hooks.enter_context(self.base.register_forward_hook(stop))
            elif head := self.model.get_output_embeddings():
                hooks.enter_context(head.register_forward_pre_hook(stop))
            try:
                outputs = self.model(**inputs)
            except _Reached as reached:
                (outputs,) = reached.args
        return (outputs if isinstance(outputs, Tensor) else outputs[0]).float()

    def mean(self, **inputs: Tensor) -> Tensor:
        """Return the mean of each text's last hidden states."""
        return _mean(self(**inputs), inputs["attention_mask"])

    def vectors(self, **inputs: Tensor) -> Tensor:
        """Return the mean of each text's last hidden states, normalised: (texts, hidden).

        The trace of the first token is what a residual connection adds when a stock layer takes
        the mean. Having it here too makes the saved classifier the very one scored.
        """
        hidden = self(**inputs)
        mean = _mean(hidden, inputs["attention_mask"])
        return nn.functional.layer_norm(MEAN_WEIGHT * mean + hidden[:, 0], mean.shape[-1:])


def _mean(hidden: Tensor, mask: Tensor) -> Tensor:
    return (hidden * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


class Backbone:
    """A model's tokenizer, and fresh copies of its encoder, pretrained or untrained.

    `loader` and `untrained` are those of `evaluate_encoder`.
    """

    def __init__(
        self,
        name: str,
        max_length: int,
        device: torch.device,
        loader: Callable[[str], nn.Module] | None = None,
        untrained: Callable[[], nn.Module] | None = None,
    ) -> None:
        self.name, self.device, self._loader, self._untrained = name, device, loader, untrained
        # In a task's text, "[MASK]" and "<mask>" are text.
        self.tokenizer: Any = auto_tokenizer(name, split_special_tokens=True)
        self._remarks: set[str] = set()
        encoder = self.build(trained=True, seed=0)
        self.config = encoder.model.config
        if self.config.is_encoder_decoder or self.tokenizer.pad_token_id is None:
            raise InputError(
                f"{name}: a {self.config.model_type} model with a decoder or no padding token "
                "cannot be scored. Name an encoder, such as a BERT or a RoBERTa."
            )
        if len(self.tokenizer) > (rows := len(word_embeddings(encoder.model))):
            raise InputError(
                f"{name}: the tokenizer has {len(self.tokenizer):,} tokens but the model "
                f"{rows:,}. Save the model's own tokenizer beside it."
            )
        self.max_length = longest_input(encoder.model, self.tokenizer, max_length)
        segments = self.tokenizer("a", "b").get("token_type_ids", ())
        self._segmented = any(segments) and self.tokenizer.sep_token_id is not None
        self.width = self.apply(encoder.vectors, [self.sample]).shape[1]
        if loader or untrained:
            self._check_builders(encoder)

    @cached_property
    def architecture(self) -> str:
        """Fingerprint all that an untrained model is made from; "" if that is the user's code."""
        if self._loader or self._untrained or not self.tokenizer.is_fast:
            return ""
        # Each call of the tokenizer leaves its truncation and padding behind.
        tokenizer = json.loads(self.tokenizer.backend_tokenizer.to_str())
        tokenizer |= {"truncation": self.tokenizer.truncation_side, "padding": self._segmented}
        config = {**json.loads(self.config.to_json_string(use_diff=False)), "_name_or_path": ""}
        running = [self.max_length, self.tokenizer.pad_token_id, self.device.type]
        return fingerprint_value([config, tokenizer, running])

    @property
    def sample(self) -> list[int]:
        """A few ids to try a model on."""
        last = len(self.tokenizer) - 1
        return np.linspace(last // 2, last, min(8, self.max_length), dtype=int).tolist()

    def _check_builders(self, trained: Encoder) -> None:
        words = word_embeddings(trained.model)
        if words is word_embeddings(self.build(trained=True, seed=0).model):
            raise InputError(
                f"{self.name}: the loader gave the same model twice, and scoring changes its "
                "weights. Return a new one at each call, such as copy.deepcopy(model)."
            )
        if self.width == len(words) != words.shape[1]:
            raise InputError(
                f"{self.name}: {type(trained.model).__name__} gives logits, and scoring needs "
                "hidden states. Give it a `base_model_prefix` or a `get_output_embeddings`."
            )
        first = self.build(trained=False, seed=0).model
        if self._untrained:
            second = self.build(trained=False, seed=1).model
            if torch.equal(word_embeddings(first), word_embeddings(second)):
                self._untrained = None  # It loads weights, or sets a seed of its own.
                self.build(trained=False, seed=0)

    @property
    def can_drop_layers(self) -> bool:
        """Whether the model's layers are all alike, so that it runs and is saved with fewer."""
        own = self._loader or self._untrained or hasattr(self.config, "ngram_orders")
        return self.config.model_type in _LIKE_LAYERS and not own

    def likeness(self, layers: int, rows: Tokens) -> float:
        """Return the mean cosine between texts' centred vectors with all layers, and with fewer."""
        whole, short = (self.apply(self.build(True, 0, n).vectors, rows) for n in (None, layers))
        first, second = (torch.from_numpy(one - one.mean(axis=0)) for one in (whole, short))
        return torch.cosine_similarity(first, second).mean().item()

    def build(self, trained: bool, seed: int, layers: int | None = None) -> Encoder:
        """Return a new encoder in float32; the seed draws an untrained one's weights.

        With `layers`, it has only its first ones and its last, whose norm shapes the output.
        """
        model: Any
        if self._untrained and not trained:
            with quietly(seed):
                model = self._untrained()
        # A memory's tables are no weights to draw again, so its control is the model without it.
        elif self._loader and (trained or not hasattr(self.config, "ngram_orders")):
            with quietly(seed):
                model = self._loader(self.name)
                if not trained:
                    self._initialise(model)
        else:
            with loading(self.name, seed):
                if trained:
                    model = self._from_pretrained()
                else:
                    model = AutoModel.from_config(copy.deepcopy(self.config), dtype=torch.float32)
        if layers:
            del layers_of(model)[layers - 1 : -1]
            model.config.num_hidden_layers = layers
        return Encoder(model).to(self.device, torch.float32).eval()

    def _from_pretrained(self) -> Any:
        model, report = AutoModel.from_pretrained(
            self.name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        advice = "If its class is your own, give evaluate_encoder a `loader` that builds it."
        missing = [key for key in report["missing_keys"] if "pooler" not in key]
        require_weights(self.name, missing, advice)
        parts = tuple(f"{part}." for part, _ in model.named_children())
        prefix = f"{model.base_model_prefix}."
        lost = [name for name in model.config.architectures or () if not is_stock_class(name)]
        lost += sorted(
            key
            for key in report["unexpected_keys"]
            if key.startswith((prefix, *parts)) and "ngram_memory." not in key
        )
        if lost:
            remark = f"{self.name}: transformers' {type(model).__name__} knows no {lost[0]}"
            # Published checkpoints often carry such leftovers, and ours never do.
            if hasattr(model.config, FINGERPRINT_KEY):
                raise InputError(f"{remark}, so another model would be scored. {advice}")
            if remark not in self._remarks:
                warn(f"{remark}, and is scored without it. {advice}")
                self._remarks.add(remark)
        if hasattr(model.config, "ngram_orders"):  # Stock loading would silently leave it out.
            from nawah_lib.ngram.model import attach_saved_memory

            attach_saved_memory(model, self.name, in_memory=True)
        return model

    @torch.no_grad()
    def _initialise(self, model: Any) -> None:
        """Draw all weights again in place, which keeps the class, its wrappers and its hooks."""
        for parameter in model.parameters():
            parameter.fill_(math.nan)
            parameter._is_hf_initialized = False  # Or transformers would pass over it
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        model.apply(model._init_weights)
        if left := [name for name, values in model.named_parameters() if values.isnan().any()]:
            raise InputError(
                f"{self.name}: nothing says how {left[0]} starts, so there is no untrained "
                "model to compare with. Give `untrained`, a function that builds one."
            )

    def tokenize(self, texts: Sequence[str | tuple[str, ...]], title: str = "") -> list[list[int]]:
        """Return the ids of each text or pair, cut to `max_length` as the tokenizer cuts them."""
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.max_length)["input_ids"]
        unknown = sum(row.count(self.tokenizer.unk_token_id) for row in rows)
        if title and unknown > 0.1 * (total := sum(map(len, rows))):
            warn(f"{title}: {unknown / total:.0%} of the tokens are unknown to {self.name}.")
        return [row or [self.tokenizer.pad_token_id] for row in rows]

    def pad(self, rows: Tokens) -> dict[str, Tensor]:
        """Return one batch, on the CPU."""
        lengths = torch.tensor([len(row) for row in rows])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        ids = torch.full(mask.shape, self.tokenizer.pad_token_id)
        ids[mask] = torch.tensor([token for row in rows for token in row])
        batch = {"input_ids": ids, "attention_mask": mask.long()}
        if self._segmented:  # A pair's second text starts after the first separator.
            ends = (ids == self.tokenizer.sep_token_id).long()
            if (second := (ends.cumsum(dim=1) > ends) & mask).any():
                batch["token_type_ids"] = second.long()
        return batch

    @torch.no_grad()
    def apply(
        self,
        function: Callable[..., Tensor],
        rows: Tokens,
        label: str = "Encoding",
        places: Sequence[Any] | None = None,
    ) -> NDArray[np.float32]:
        """Return `function(**batch)` for each row in order, or for each of the rows' `places`."""
        order = np.argsort([-len(row) for row in rows], kind="stable")
        results: dict[int, NDArray[np.float32]] = {}
        with Progress(label, len(rows), "texts") as progress:
            while (start := len(results)) < len(rows):
                size = max(1, _BATCH_TOKENS[self.device.type] // len(rows[order[start]]))
                chosen = order[start : start + size]
                batch = self.pad([rows[i] for i in chosen])
                found = function(**{k: v.to(self.device) for k, v in batch.items()}).cpu().numpy()
                for i, own in zip(chosen, found, strict=True):
                    results[i] = own[None] if places is None else own[places[i]]
                progress.advance(len(chosen))
        return np.concatenate([results[i] for i in range(len(rows))])


def is_stock_class(name: str) -> bool:
    """Tell whether transformers has a model class of this name."""
    return name in transformers.__all__  # type: ignore[attr-defined]


def word_embeddings(model: Any) -> Tensor:
    """Return the matrix of a model's input embeddings, also where a module wraps it."""
    return max(model.get_input_embeddings().parameters(), key=Tensor.numel)
