"""Any Hugging Face encoder, pretrained or untrained, run over texts in batches of like length."""

import copy
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoModel

from nawah_lib.evaluate.windows import Splitter, Window, Windowing, as_batch, as_texts
from nawah_lib.pretrain.model import layers_of
from nawah_lib.runs.code import fingerprint_function, refuse_redefined
from nawah_lib.runs.display import Progress
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import model_location, model_name
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.privacy import public
from nawah_lib.tokenizer.normal_form import add_normalization
from nawah_lib.training import models
from nawah_lib.training.vectors import (
    TextVectors,
    as_modules_read,
    fingerprint_modules,
    last_states,
    read_modules,
)

Pooling = Callable[[Tensor, Tensor], Tensor]  # Hidden states and their mask -> features
MEAN_WEIGHT = 512.0  # Of the mean against the first token; see `text_vectors`.
_UNIFORM_LAYERS = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra")
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}


def load_encoder(name: str, auto: Any = AutoModel, seed: int = 0) -> tuple[Any, bool]:
    """Return what `load_pretrained` does, with the n-gram memory that the model may have."""
    model, has_head = models.load_pretrained(name, auto, seed)
    if hasattr(model.config, "ngram_orders"):
        from nawah_lib.ngram.model import attach_saved_memory

        with models.loading(name, seed):
            attach_saved_memory(model, name, in_memory=True)
    return model, has_head


def open_tokenizer(name: str, model: Any) -> Any:
    """Load the tokenizer of an encoder for users' texts, in which "[MASK]" is text."""
    tokenizer = models.load_auto_tokenizer(name, split_special_tokens=True, padding_side="right")
    too_large = len(tokenizer) > len(word_embeddings(model))
    if model.config.is_encoder_decoder or tokenizer.pad_token_id is None or too_large:
        raise InputError(
            f"{name}: it has a decoder, no padding token, or more tokens than embeddings. Name an "
            "encoder, such as a BERT or a RoBERTa, with its own tokenizer beside it."
        )
    if not tokenizer.is_fast:
        raise InputError(f"{name}: its tokenizer is written in Python. Give it a tokenizer.json.")
    as_modules_read(name, tokenizer)
    return tokenizer


def public_name(model: str) -> str:
    """Name a model for others to read. Even of a relative path, only the end is shown."""
    return public(model_name(str(Path(model).resolve()) if Path(model).exists() else model))


def word_embeddings(model: Any) -> Tensor:
    """Return the matrix of a model's input embeddings, also where a module wraps it."""
    return max(model.get_input_embeddings().parameters(), key=Tensor.numel)


def each_token(states: Tensor, mask: Tensor) -> Tensor:
    """Return what a tagger's head reads: the states as they are."""
    return states


def text_vectors(states: Tensor, mask: Tensor) -> Tensor:
    """Return what a classifier's head reads: each text's normalised mean state.

    The trace of the first token is what a residual connection adds when a stock layer takes
    the mean. Having it here too makes the saved classifier the very one scored.
    """
    pooled = MEAN_WEIGHT * models.mean_pool(states, mask) + states[:, 0]
    return nn.functional.layer_norm(pooled, (int(pooled.shape[-1]),))


@torch.no_grad()
def embed(model: Any, tokenizer: Any, texts: str | Sequence[str]) -> Tensor:
    """Return a unit vector for each text: the mean of its windows' `TextVectors`.

    The modules are those of the folder that the tokenizer was loaded from.
    """
    tokenizer, name = copy.deepcopy(tokenizer), tokenizer.name_or_path
    if name:
        as_modules_read(name, tokenizer)
    encoder = TextVectors(model, name).to(model.device)
    splitter = Splitter(tokenizer.backend_tokenizer, tokenizer.pad_token_id)
    room = models.longest_input(model, tokenizer, 2**20) - splitter.marks

    def run(batch: dict[str, Any]) -> Any:
        inputs = (torch.from_numpy(batch[name]) for name in ("input_ids", "attention_mask"))
        return encoder(*(one.to(model.device) for one in inputs)).cpu().numpy()

    vectors, _ = splitter.read(as_texts(texts, pairs=False), Windowing.fitting(room), run)
    return nn.functional.normalize(torch.from_numpy(vectors))


class Encoder(nn.Module):
    """Any model's pooled last states, by its own `forward`, less its language-model head."""

    def __init__(self, model: Any, pool: Pooling) -> None:
        super().__init__()
        self.model: Any = model
        self.pool = pool

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.pool(last_states(self.model, **inputs), inputs["attention_mask"])


class Backbone:
    """A model's tokenizer with the normal form, and fresh copies of its encoder, trained or not.

    `loader` and `untrained` are those of `evaluate_encoder`.
    """

    def __init__(
        self, name: str, max_length: int, device: Any, loader: Any = None, untrained: Any = None
    ) -> None:
        name = model_location(name)
        self.name, self.device, self._loader, self._untrained = name, device, loader, untrained
        self.public_name = public_name(name)
        self._functions = {k: f for k, f in [("loader", loader), ("untrained", untrained)] if f}
        refuse_redefined(self._functions)
        encoder = self.build()
        # A pooler is drawn anew if the files have none, and is never used.
        self.parameters = sum(p.numel() for n, p in encoder.named_parameters() if "pooler" not in n)
        self.has_modules = bool(read_modules(name))  # Which then define its text vectors
        self.config, self.tokenizer = encoder.model.config, open_tokenizer(name, encoder.model)
        add_normalization(self.tokenizer.backend_tokenizer)
        self.max_length = models.longest_input(encoder.model, self.tokenizer, max_length)
        self._typed = "token_type_ids" in self.tokenizer.model_input_names
        last = len(self.tokenizer) - 1
        ids = np.linspace(last // 2, last, min(8, self.max_length), dtype=int)
        self.sample = Window(ids.tolist())  # To try a model on
        self.width = self.apply(encoder, [self.sample]).shape[1]
        is_stock = not (self._functions or hasattr(self.config, "ngram_orders"))
        self.can_drop_layers = is_stock and self.config.model_type in _UNIFORM_LAYERS
        if self._functions:
            self._check_functions(word_embeddings(encoder.model))

    def _check_functions(self, words: Tensor) -> None:
        gives_logits = self.width == len(words) != words.shape[1]
        if gives_logits or words is word_embeddings(self.build().model):
            raise InputError(
                f"{self.name}: the loader must return a new model at each call, whose hidden "
                "states a `base_model_prefix` or `get_output_embeddings` shows."
            )
        first, second = (word_embeddings(self.build(False, seed).model) for seed in (0, 1))
        if torch.equal(first, second):
            self._untrained = None  # It loads weights, or sets a seed of its own.

    def build(
        self,
        trained: bool = True,
        seed: int = 0,
        layers: int | None = None,
        pool: Pooling = text_vectors,
    ) -> Encoder:
        """Return a new encoder in float32; the seed draws an untrained one's weights.

        With `layers`, it has only its first ones and its last, whose norm shapes the output.
        """
        with models.quietly(seed):
            if trained and self._loader:
                model = self._loader(self.name)
            elif trained:
                model, _ = load_encoder(self.name, seed=seed)
            elif self._untrained:
                model = self._untrained()
            # A memory's tables cannot be drawn again, so its control is the model without it.
            elif self._loader and not hasattr(self.config, "ngram_orders"):
                self._initialise(model := self._loader(self.name))
            else:
                model = AutoModel.from_config(copy.deepcopy(self.config), dtype=torch.float32)
        if layers:
            del layers_of(model)[layers - 1 : -1]
            model.config.num_hidden_layers = layers
        return Encoder(model, pool).to(self.device, torch.float32).eval()

    def vectors(
        self, trained: bool = True, seed: int = 0, layers: int | None = None
    ) -> TextVectors:
        """Return a new model of the text vectors, with the encoder that `build` would give."""
        model = self.build(trained, seed, layers).model
        with models.quietly(seed):
            return TextVectors(model, self.name, trained).to(self.device)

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

    def identity(self, trained: bool) -> dict[str, Any]:
        """Return all that decides what the pretrained encoder, or an untrained one, computes."""
        encoder = self.build(trained).cpu()
        weights = joblib.hash([tensor.numpy() for tensor in encoder.state_dict().values()])
        if self.has_modules:
            weights += fingerprint_modules(self.name)
        config = json.loads(self.config.to_json_string(use_diff=False)) | {"_name_or_path": ""}
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        # A hook or a patch would change the loss and its gradient on a fixed batch.
        vectors = encoder(**self.pad([self.sample, Window(self.sample.ids[:2])]))
        loss = nn.functional.cross_entropy(vectors, torch.tensor([0, self.width - 1]))
        if loss.requires_grad:
            loss.backward()
        norm = nn.utils.clip_grad_norm_(encoder.parameters(), math.inf)
        return {
            "input model": fingerprint_value([config, weights, vocabulary, self._typed]),
            "dry step": {"loss": loss.item(), "update_norm": norm.item()},
            **{f"function {k}": fingerprint_function(f) for k, f in self._functions.items()},
        }

    def splitter(self, pair: bool = False) -> Splitter:
        """Return what splits texts, or pairs, into windows."""
        return Splitter(self.tokenizer.backend_tokenizer, self.tokenizer.pad_token_id, pair)

    def windows(
        self, texts: Sequence[Any], by_word: bool = False, how: Windowing | None = None
    ) -> list[list[Window]]:
        """Return the windows of each text or pair; `by_word`, with the places of its words."""
        splitter = self.splitter(not isinstance(texts[0], str))
        if by_word:
            return [splitter.by_word(text, self.max_length) for text in texts]
        how = how or Windowing.fitting(self.max_length - splitter.marks)
        return [list(splitter.split(sides, how)) for sides in splitter.sides(texts)]

    def pad(self, windows: Sequence[Window]) -> dict[str, Tensor]:
        """Return one batch, on the CPU. Only pairs need token types."""
        batch = as_batch(windows, self.tokenizer.pad_token_id)
        if not (self._typed and batch["token_type_ids"].any()):
            del batch["token_type_ids"]
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    @torch.no_grad()
    def apply(self, model: Callable[..., Tensor], windows: Sequence[Window]) -> NDArray[Any]:
        """Return a model's output for each window in order, or for each of their words."""
        order = np.argsort([-len(window.ids) for window in windows], kind="stable")
        results: dict[int, NDArray[Any]] = {}
        with Progress("Encoding", len(windows), "windows") as progress:
            while (start := len(results)) < len(windows):
                size = max(1, _BATCH_TOKENS[self.device.type] // len(windows[order[start]].ids))
                chosen = order[start : start + size]
                batch = self.pad([windows[i] for i in chosen])
                found = model(**{k: v.to(self.device) for k, v in batch.items()}).cpu().numpy()
                for i, own in zip(chosen, found, strict=True):
                    results[i] = windows[i].read(own)
                progress.advance(len(chosen))
        return np.concatenate([results[i] for i in range(len(windows))])
