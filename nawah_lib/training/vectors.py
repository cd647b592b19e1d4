"""A model's text vectors, as the sentence-transformers modules in its folder define them.

The modules are read from their files, so sentence-transformers need not be installed.
"""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from tokenizers import normalizers
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.training.models import loading

MODULES = "modules.json"
_TRANSFORMER, _WHOLE = "sentence_bert_config.json", "config_sentence_transformers.json"
# Their first hidden states are the embedding layer's output, so no other layer need run for them.
_EMBEDDED_FIRST = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert")
_POOLINGS = {  # Each mode's flag in older files, in the order in which their vectors are joined
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_POOLED = "sentence_embedding"


def _file(name: str, *parts: str) -> str | None:
    path = "/".join(filter(None, parts))
    return cached_file(name, path, _raise_exceptions_for_missing_entries=False)


def _json(name: str, *parts: str) -> Any:
    with loading(name):
        return json.loads(Path(path).read_bytes()) if (path := _file(name, *parts)) else {}


def read_modules(name: str) -> list[dict[str, str]]:
    """Return the parts that a model's modules.json lists; a model without that file has none."""
    return list(_json(name, MODULES))


def fingerprint_modules(name: str) -> str:
    """Return a digest of the modules' files, less the model's own."""
    paths = [one["path"] for one in read_modules(name)[1:]]
    own = [(path, file) for path in paths for file in ("config.json", *_WEIGHTS)]
    with loading(name):
        files = [_file(name, *parts) for parts in ([MODULES], [_TRANSFORMER], [_WHOLE], *own)]
    return fingerprint_value([file and fingerprint_file(Path(file)) for file in files])


def as_modules_read(name: str, tokenizer: Any) -> None:
    """Give a model's tokenizer the length and the lower case that its modules may ask for."""
    options = _json(name, _TRANSFORMER) if read_modules(name) else {}
    tokenizer.model_max_length = options.get("max_seq_length") or tokenizer.model_max_length
    if options.get("do_lower_case") and tokenizer.is_fast:
        own = tokenizer.backend_tokenizer.normalizer
        steps = [normalizers.Lowercase(), *([] if own is None else [own])]
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)


class _Reached(Exception):
    """Carries hidden states out of a forward pass, whose remainder is not needed."""


def last_states(model: Any, **inputs: Tensor) -> Tensor:
    """Return any model's last states in float32, by its own `forward` less its head."""

    def stop(_: nn.Module, given: Any, outputs: Any = None) -> None:
        raise _Reached(given if outputs is None else outputs)

    with ExitStack() as hooks:
        if (base := getattr(model, "base_model", model)) is not model:
            hooks.enter_context(base.register_forward_hook(stop))
        elif head := model.get_output_embeddings():
            hooks.enter_context(head.register_forward_pre_hook(stop))
        try:
            outputs = model(**inputs)
        except _Reached as reached:
            (outputs,) = reached.args
    return (outputs if isinstance(outputs, Tensor) else outputs[0]).float()


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class TextVectors(nn.Module):
    """Token ids, padded on the right, to a vector for each text.

    The modules are those of the folder or Hub model `name`: a Transformer, perhaps WordWeights, a
    Pooling, and any Dense and Normalize. With none, a vector is the mean of the last states.
    Unless `trained`, all words weigh the same and torch's seed draws each Dense.
    """

    word_weights: Tensor | None

    def __init__(self, model: Any, name: str = "", trained: bool = True) -> None:
        super().__init__()
        self.model, self.name, self.after = model, name, nn.Sequential()
        self.poolings = ["mean"]
        self.layer: int | None = None  # Whose states are pooled, from 0 for the embeddings
        self.register_buffer("word_weights", None)
        if name and (modules := read_modules(name)):
            with loading(name, torch.initial_seed()):
                self._read(modules, trained)

    def _refusal(self, part: str) -> InputError:
        return InputError(
            f"{self.name}: its text vectors need {part}, which Nawah cannot compute. It knows a "
            "Transformer, WordWeights, a Pooling, and then Dense and Normalize. Use "
            f"sentence-transformers, or a copy without {MODULES} for the mean of the last states."
        )

    def _read(self, modules: list[dict[str, str]], trained: bool) -> None:
        for key in ("default_prompt_name", "truncate_dim"):
            if _json(self.name, _WHOLE).get(key):
                raise self._refusal(f"the option {key}")
        allowed = ["Transformer"]
        for module in modules:
            package, _, kind = module["type"].rpartition(".")
            if kind not in allowed or package.partition(".")[0] != "sentence_transformers":
                raise self._refusal(f"the module {module['type']}")
            path, file = module["path"], _TRANSFORMER if kind == "Transformer" else "config.json"
            options = _json(self.name, path, file)
            features = {options.get(f"module_{end}_name") for end in ("input", "output")}
            if kind == "Transformer":
                self._read_transformer(options)
                allowed = ["WordWeights", "Pooling"]
            elif kind == "WordWeights":
                self.word_weights = _word_weights(**options) if trained else None
                allowed = ["Pooling"]
            elif kind == "Pooling":
                self._read_pooling(options)
                allowed = ["Dense", "Normalize"]
            elif features - {None, _POOLED}:
                raise self._refusal(f"a {kind} of other features than {_POOLED}")
            elif kind == "Dense":
                self.after.extend(self._dense(options, path, trained))
            else:
                self.after.append(_Normalize())
        if "Pooling" in allowed:
            raise self._refusal("a last module that is no Pooling")

    def _read_transformer(self, options: dict[str, Any]) -> None:
        text = options.get("modality_config", {}).get("text", {})
        match text.get("method", "forward"), text.get("method_output_name", "last_hidden_state"):
            case "forward", "last_hidden_state":
                pass
            case "forward", ["hidden_states", int(layer)]:
                self.layer = layer
            case method, output:
                raise self._refusal(f"the output {output} of the method {method}")

    def _read_pooling(self, options: dict[str, Any]) -> None:
        flagged = [mode for mode, flag in _POOLINGS.items() if options.get(f"pooling_mode_{flag}")]
        modes = options.get("pooling_mode") or flagged or "mean"
        self.poolings = [modes] if isinstance(modes, str) else modes
        if unknown := set(self.poolings) - set(_POOLINGS):
            raise self._refusal(f"the pooling {min(unknown)}")

    def _dense(self, options: dict[str, Any], path: str, trained: bool) -> list[nn.Module]:
        activation = options.get("activation_function", "torch.nn.Tanh")
        kind = activation.rpartition(".")[2]
        known = activation.startswith("torch.nn.") and kind in ("Identity", "Tanh", "ReLU", "GELU")
        if not known or options.get("use_residual"):
            raise self._refusal(f"a Dense with {'a residual' if known else activation}")
        linear = nn.Linear(
            options["in_features"], options["out_features"], options.get("bias", True)
        )
        if trained:
            files = (_file(self.name, path, one) for one in _WEIGHTS)
            if not (file := next(filter(None, files), None)):
                raise InputError(f"{self.name}: {path} holds no weights. Copy the whole folder.")
            nn.ModuleDict({"linear": linear}).load_state_dict(load_state_dict(file))
        return [linear, getattr(nn, kind)()]

    @property
    def runs_layers(self) -> bool:
        """Whether token states come from the model's layers, and not from its embeddings alone."""
        return self.layer != 0 or self.model.config.model_type not in _EMBEDDED_FIRST

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **types}
        if self.layer is None:
            states = last_states(self.model, **inputs)
        elif self.runs_layers:
            outputs = self.model.base_model(**inputs, output_hidden_states=True)
            states = outputs.hidden_states[self.layer].float()
        else:
            typed = self.model.config.model_type != "distilbert"
            states = self.model.base_model.embeddings(input_ids, **(types if typed else {})).float()
        mask, total = attention_mask[..., None].to(states.dtype), None
        if self.word_weights is not None:
            weights = self.word_weights[input_ids] * mask
            states, total = states * weights, weights.sum(dim=1)
        pooled = [_pool(mode, states, mask, total) for mode in self.poolings]
        return self.after(torch.cat(pooled, dim=1))


def _word_weights(
    vocab: list[str], word_weights: dict[str, float], unknown_word_weight: float = 1.0
) -> Tensor:
    """Return (tokens, 1) weights. A token with none of its own has that of its lower case."""
    given = word_weights.get
    weights = [given(word, given(word.lower(), unknown_word_weight)) for word in vocab]
    return torch.tensor(weights, dtype=torch.float32)[:, None]


def _pool(mode: str, states: Tensor, mask: Tensor, total: Tensor | None) -> Tensor:
    """Pool (texts, length, hidden) states. `total` is the sum of each text's word weights."""
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).amax(dim=1)
    if mode == "lasttoken":
        return (states * mask * (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))).sum(dim=1)
    if mode == "weightedmean":  # By position
        mask = mask * mask.cumsum(dim=1)
    total = (mask.sum(dim=1) if total is None else total).clamp(min=1e-9)
    return (states * mask).sum(dim=1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
