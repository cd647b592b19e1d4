"""Save a fine-tuned classifier as a model of stock transformers.

Stock heads read the first token, and ours reads the mean of all. So the saved model has one more
layer, with attention that is uniform and no feed-forward part, which puts the mean there.
"""

import copy
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from nawah_lib.evaluate import encoder
from nawah_lib.evaluate.calibration import CALIBRATION_KEY, FORMAT_VERSION, Calibration
from nawah_lib.evaluate.encoder import MEAN_WEIGHT, Backbone, each_token
from nawah_lib.evaluate.finetune import Classifier, LinearClassifier
from nawah_lib.evaluate.windows import WINDOWS_KEY, Windowing, upgrade_tokenizer
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import write_json
from nawah_lib.runs.privacy import public
from nawah_lib.tokenizer.folder import save_auto_tokenizer, tokenizer_fingerprint
from nawah_lib.training.models import (
    FINGERPRINT_KEY,
    LINEAGE_KEY,
    loading,
    longest_input,
    quietly,
)
from nawah_lib.training.vectors import TextVectors

# Model type -> the paths of its layers, of its head's hidden layer, and of its head's output.
_ROBERTA = ("roberta.encoder.layer", "classifier.dense", "classifier.out_proj")
MEAN_LAYOUTS = {
    "bert": ("bert.encoder.layer", "bert.pooler.dense", "classifier"),
    "distilbert": ("distilbert.transformer.layer", "pre_classifier", "classifier"),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _ROBERTA),
}
_FOR_TEXTS = transformers.AutoModelForSequenceClassification
_FOR_TOKENS = transformers.AutoModelForTokenClassification
_CLASSIFIERS = {"SequenceClassification": _FOR_TEXTS, "TokenClassification": _FOR_TOKENS}


def stock_classifier(
    body: Any, labels: Sequence[str], seed: int = 0, tags: bool = False, extra_layers: int = 0
) -> Any:
    """Return the architecture's own classifier, with the encoder of `body` and a new head."""
    config = copy.deepcopy(body.config)
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: number for number, label in enumerate(labels)}
    config.problem_type = "single_label_classification"
    if extra_layers:
        config.num_hidden_layers += extra_layers
    with quietly(seed):
        model = (_FOR_TOKENS if tags else _FOR_TEXTS).from_config(config, dtype=torch.float32)
    model.base_model.load_state_dict(body.base_model.state_dict(), strict=False)
    return model.eval()


def check_stock(backbone: Backbone, tags: bool = False) -> None:
    """Refuse a model that is another inside transformers' classifier, as hooks would make it."""
    refusal = InputError(
        f"{backbone.name}: this model cannot become a stock classifier, as it has a memory, hooks "
        "or modules of its own, or transformers has no such head. Score it with the head `mean`, "
        "and without saving."
    )
    ours, sample = backbone.build(pool=each_token), [backbone.sample]
    try:
        stock = stock_classifier(ours.model, ["0", "1"], tags=tags).to(backbone.device)
        expected = backbone.apply(ours, sample)
        found = backbone.apply(encoder.Encoder(stock, each_token), sample)
        if tags:  # Its head must be one linear layer.
            weight, bias = (p.numpy(force=True) for p in stock.classifier.parameters())
            expected, found = expected @ weight.T + bias, backbone.apply(Classifier(stock), sample)
    except (ValueError, AttributeError) as error:
        raise refusal from error
    our_names, stock_names = (
        {name for name, _ in model.base_model.named_parameters() if "pooler" not in name}
        for model in (ours.model, stock)
    )
    if our_names != stock_names or not np.allclose(expected, found, atol=1e-4):
        raise refusal


@torch.no_grad()
def _with_mean_layer(classifier: LinearClassifier, labels: Sequence[str]) -> Any:
    model = stock_classifier(classifier.body, labels, extra_layers=1)
    layers, dense, output = map(model.get_submodule, MEAN_LAYOUTS[model.config.model_type])
    identity = torch.eye(dense.in_features)
    for parameter in layers[-1].parameters():
        parameter.zero_()
    for norm in (m for m in layers[-1].modules() if isinstance(m, nn.LayerNorm)):
        norm.weight.fill_(1.0)
    _query, _key, value, mix, *_ = (m for m in layers[-1].modules() if isinstance(m, nn.Linear))
    value.weight.copy_(identity)
    mix.weight.copy_(MEAN_WEIGHT * identity)
    # The head's activation is used where it is a straight line: tanh near 0, and ReLU above it.
    relu = model.config.model_type == "distilbert"
    scale, shift = (1.0, dense.in_features**0.5) if relu else (2.0**-10, 0.0)
    dense.weight.copy_(scale * identity)
    dense.bias.fill_(shift)
    output.weight.copy_(classifier.weight / scale)
    output.bias.copy_(classifier.bias - shift * classifier.weight.sum(dim=1) / scale)
    return model


def save_classifier(
    classifier: Classifier,
    backbone: Backbone,
    labels: Sequence[str],
    folder: Path,
    calibration: Calibration,
    pair: bool = False,
    how: Windowing | None = None,
) -> None:
    """Write the model, and a tokenizer and windows that read texts as the scoring did.

    The temperature goes into the head's weights, so that any program gets calibrated scores.
    """
    if not isinstance(classifier, LinearClassifier):
        model = copy.deepcopy(classifier.body)
    elif classifier.encoder.pool is each_token:
        model = stock_classifier(classifier.body, labels, tags=True)
        model.classifier.load_state_dict({"weight": classifier.weight, "bias": classifier.bias})
    else:
        model = _with_mean_layer(classifier, labels)
    lineage = [*getattr(model.config, LINEAGE_KEY, ()), f"Fine-tuned from {backbone.public_name}."]
    model.config.update({"nawah_pair": pair, LINEAGE_KEY: public(lineage)})
    vars(model.config).pop(CALIBRATION_KEY, None)  # The backbone may have been a classifier.
    if calibration.multi_label:
        model.config.problem_type = "multi_label_classification"
    if calibration.examples:
        *_, head = (m for m in model.modules() if getattr(m, "out_features", 0) == len(labels))
        for parameter in head.parameters():
            parameter.data /= calibration.temperature
        record = {"format_version": FORMAT_VERSION, **asdict(calibration)}
        if "Token" in type(model).__name__:  # A guard flags whole texts.
            del record["operating_points"]
        setattr(model.config, CALIBRATION_KEY, record)
    how = how or Windowing.fitting(backbone.max_length - backbone.splitter(pair).marks)
    setattr(model.config, WINDOWS_KEY, asdict(how))
    save_tokenizer(backbone.tokenizer, backbone.max_length, folder)
    if hasattr(model.config, FINGERPRINT_KEY):  # This copy may have gained the normal form.
        setattr(model.config, FINGERPRINT_KEY, tokenizer_fingerprint(folder))
    with quietly():
        model.save_pretrained(folder)


def save_tokenizer(tokenizer: Any, max_length: int, folder: Path) -> None:
    """Write a tokenizer that truncates texts to `max_length`, and reads special tokens as text."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.model_max_length = max_length
    with quietly():
        save_auto_tokenizer(tokenizer, folder)
    path = folder / "tokenizer_config.json"
    write_json(path, {**json.loads(path.read_bytes()), "split_special_tokens": True})


class SavedModel(nn.Module):
    """A stock model and its tokenizer: a classifier's logits, or an encoder's text vectors."""

    def __init__(self, name: str) -> None:
        super().__init__()
        with loading(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        head = (config.architectures or [""])[0].rpartition("For")[2]
        self.tags = head == "TokenClassification"
        self.output = "logits" if head in _CLASSIFIERS else "vectors"
        auto = _CLASSIFIERS.get(head, transformers.AutoModel)
        self.model, has_head = encoder.load_encoder(name, auto)
        if not has_head:
            raise InputError(f"{name}: its weights lack the head. Save the model again.")
        self.config, self.tokenizer = self.model.config, encoder.open_tokenizer(name, self.model)
        self.max_length = longest_input(self.model, self.tokenizer, 2**20)
        upgrade_tokenizer(self.tokenizer.backend_tokenizer, vars(self.config))
        self.vectors = TextVectors(self.model, name) if self.output == "vectors" else None
        self.head: nn.Module | None = None  # See `drop_mean_layer`.
        self.eval()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        if self.vectors:
            return self.vectors(input_ids, attention_mask, token_type_ids)
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        model = self.model.base_model if self.head else self.model
        states = model(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        return self.head(encoder.text_vectors(states, attention_mask)) if self.head else states

    @property
    def runs_layers(self) -> bool:
        """Whether its output needs more of the model than the embeddings."""
        return not self.vectors or self.vectors.runs_layers

    def inputs(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Return the parts of a batch that this model takes, in the order of `forward`'s."""
        typed = "token_type_ids" in self.tokenizer.model_input_names
        names = ["input_ids", "attention_mask", *["token_type_ids"] * typed]
        return {name: torch.from_numpy(batch[name]) for name in names}

    @torch.no_grad()
    def run(self, batch: dict[str, Any]) -> Any:
        """Return the outputs for one padded batch."""
        return self(**self.inputs(batch)).numpy()

    @torch.no_grad()
    def drop_mean_layer(self) -> None:
        """Take the mean directly, if the last layer is one that `save_classifier` made for that."""
        if self.output == "vectors" or self.tags or self.config.model_type not in MEAN_LAYOUTS:
            return
        layers, dense, output = map(self.model.get_submodule, MEAN_LAYOUTS[self.config.model_type])
        mix = [m for m in layers[-1].modules() if isinstance(m, nn.Linear)][3]
        if torch.equal(mix.weight, MEAN_WEIGHT * torch.eye(mix.in_features)):
            del layers[-1]
            self.head = nn.Sequential(dense, output)
