"""Any Hugging Face encoder, pretrained or untrained, run over texts in batches of like length."""

import copy
import json
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoModel

from nawah_lib.pretrain.model import layers_of
from nawah_lib.runs.code import fingerprint_function, refuse_redefined
from nawah_lib.runs.display import Progress
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.privacy import public
from nawah_lib.training.models import (
    load_auto_tokenizer,
    load_pretrained,
    loading,
    longest_input,
    mean_pool,
    pad_rows,
    quietly,
)

Tokens = Sequence[Sequence[int]]
MEAN_WEIGHT = 512.0  # Of the mean against the first token; see `text_vectors`.
_UNIFORM_LAYERS = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra")
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}


def load_encoder(name: str, auto: Any = AutoModel, seed: int = 0) -> tuple[Any, bool]:
    """Return what `load_pretrained` does, with the n-gram memory that the model may have."""
    model, has_head = load_pretrained(name, auto, seed)
    if hasattr(model.config, "ngram_orders"):
        from nawah_lib.ngram.model import attach_saved_memory

        with loading(name, seed):
            attach_saved_memory(model, name, in_memory=True)
    return model, has_head


def open_tokenizer(name: str) -> Any:
    """Load a model's tokenizer for users' texts, in which "[MASK]" and "<mask>" are text."""
    return load_auto_tokenizer(name, split_special_tokens=True, padding_side="right")


def check_encoder(name: str, model: Any, tokenizer: Any) -> None:
    """Refuse a model that cannot read its tokenizer's padded batches."""
    if model.config.is_encoder_decoder or tokenizer.pad_token_id is None:
        raise InputError(
            f"{name}: a {model.config.model_type} model with a decoder or no padding token "
            "cannot be scored. Name an encoder, such as a BERT or a RoBERTa."
        )
    if len(tokenizer) > (rows := len(word_embeddings(model))):
        raise InputError(
            f"{name}: the tokenizer has {len(tokenizer):,} tokens but the model {rows:,}. Save "
            "the model's own tokenizer beside it."
        )


def word_embeddings(model: Any) -> Tensor:
    """Return the matrix of a model's input embeddings, also where a module wraps it."""
    return max(model.get_input_embeddings().parameters(), key=Tensor.numel)


def text_vectors(states: Tensor, mask: Tensor) -> Tensor:
    """Return what a classifier's head reads: each text's normalised mean state.

    The trace of the first token is what a residual connection adds when a stock layer takes
    the mean. Having it here too makes the saved classifier the very one scored.
    """
    pooled = MEAN_WEIGHT * mean_pool(states, mask) + states[:, 0]
    return nn.functional.layer_norm(pooled, (int(pooled.shape[-1]),))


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
        return mean_pool(self(**inputs), inputs["attention_mask"])

    def vectors(self, **inputs: Tensor) -> Tensor:
        """Return each text's `text_vectors`: (texts, hidden)."""
        return text_vectors(self(**inputs), inputs["attention_mask"])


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
        self.tokenizer = open_tokenizer(name)
        # Of a relative path too, such as ../../private/model, only the end is shown.
        self.public_name: str = public(str(Path(name).resolve()) if Path(name).exists() else name)
        given = {"loader": loader, "untrained": untrained}
        self._functions: dict[str, Any] = {role: one for role, one in given.items() if one}
        refuse_redefined(self._functions)
        self._identities: dict[bool, dict[str, Any]] = {}
        encoder = self.build(trained=True, seed=0)
        check_encoder(name, encoder.model, self.tokenizer)
        self.config = encoder.model.config
        self.max_length = longest_input(encoder.model, self.tokenizer, max_length)
        segments = self.tokenizer("a", "b").get("token_type_ids", ())
        self._segmented = any(segments) and self.tokenizer.sep_token_id is not None
        last = len(self.tokenizer) - 1
        # A few ids to try a model on
        self.sample = np.linspace(last // 2, last, min(8, self.max_length), dtype=int).tolist()
        self.width = self.apply(encoder.vectors, [self.sample]).shape[1]
        is_stock = not (self._functions or hasattr(self.config, "ngram_orders"))
        self.can_drop_layers = is_stock and self.config.model_type in _UNIFORM_LAYERS
        if self._functions:
            self._check_functions(encoder)

    def _check_functions(self, trained: Encoder) -> None:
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

    def identity(self, trained: bool) -> dict[str, Any]:
        """Return all that decides what the pretrained encoder, or an untrained one, computes."""
        if trained not in self._identities:
            encoder, weights = self.build(trained, seed=0).cpu(), xxhash.xxh3_128()
            for tensor in encoder.state_dict().values():
                weights.update(tensor.contiguous().flatten().view(torch.uint8).numpy())
            config = json.loads(self.config.to_json_string(use_diff=False)) | {"_name_or_path": ""}
            self._identities[trained] = {
                "input model": fingerprint_value([config, weights.hexdigest()]),
                "input tokenizer": fingerprint_value([self._tokenizer_layout(), self._segmented]),
                "dry step": self._dry_step(encoder),
                **{f"function {k}": fingerprint_function(v) for k, v in self._functions.items()},
            }
        return self._identities[trained]

    def _tokenizer_layout(self) -> Any:
        if not self.tokenizer.is_fast:
            return sorted(self.tokenizer.get_vocab().items())
        # Each call of the tokenizer leaves its truncation and padding behind.
        layout = json.loads(self.tokenizer.backend_tokenizer.to_str())
        return layout | {"truncation": self.tokenizer.truncation_side, "padding": None}

    def _dry_step(self, encoder: Encoder) -> dict[str, float]:
        """Take a loss and its gradient on a fixed batch, which a hook or a patch would change."""
        vectors = encoder.vectors(**self.pad([self.sample, self.sample[:2]]))
        loss = nn.functional.cross_entropy(vectors, torch.tensor([0, self.width - 1]))
        if loss.requires_grad:
            loss.backward()
        gradients = [one.grad for one in encoder.parameters() if one.grad is not None]
        return {"loss": loss.item(), "update_norm": nn.utils.get_total_norm(gradients).item()}

    def similarity(self, layers: int, rows: Tokens) -> float:
        """Return the mean cosine between texts' centred vectors with all layers, and with fewer."""
        whole, short = (self.apply(self.build(True, 0, n).vectors, rows) for n in (None, layers))
        first, second = (torch.from_numpy(one - one.mean(axis=0)) for one in (whole, short))
        return torch.cosine_similarity(first, second).mean().item()

    def build(self, trained: bool, seed: int, layers: int | None = None) -> Encoder:
        """Return a new encoder in float32; the seed draws an untrained one's weights.

        With `layers`, it has only its first ones and its last, whose norm shapes the output.
        """
        model: Any
        with quietly(seed):
            if self._untrained and not trained:
                model = self._untrained()
            # A memory's tables cannot be drawn again, so its control is the model without it.
            elif self._loader and (trained or not hasattr(self.config, "ngram_orders")):
                model = self._loader(self.name)
                if not trained:
                    self._initialise(model)
            elif trained:
                model, _ = load_encoder(self.name, seed=seed)
            else:
                model = AutoModel.from_config(copy.deepcopy(self.config), dtype=torch.float32)
        if layers:
            del layers_of(model)[layers - 1 : -1]
            model.config.num_hidden_layers = layers
        return Encoder(model).to(self.device, torch.float32).eval()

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
                f"{self.name}: nothing says how {left[0]} is initialised, so there is no untrained "
                "model to compare with. Give `untrained`, a function that builds one."
            )

    def tokenize(self, texts: Sequence[str | tuple[str, ...]], title: str = "") -> list[list[int]]:
        """Return the ids of each text or pair, truncated to `max_length`."""
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.max_length)["input_ids"]
        unknown = sum(row.count(self.tokenizer.unk_token_id) for row in rows)
        if title and unknown > 0.1 * (total := sum(map(len, rows))):
            warn(f"{title}: {unknown / total:.0%} of the tokens are unknown to {self.name}.")
        return [row or [self.tokenizer.pad_token_id] for row in rows]

    def pad(self, rows: Tokens) -> dict[str, Tensor]:
        """Return one batch, on the CPU."""
        ids, mask = pad_rows(rows, self.tokenizer.pad_token_id)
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
