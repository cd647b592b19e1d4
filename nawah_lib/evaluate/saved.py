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
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from nawah_lib.evaluate.calibration import CALIBRATION_KEY, FORMAT_VERSION, Calibration
from nawah_lib.evaluate.encoder import MEAN_WEIGHT, Backbone, Encoder, quietly
from nawah_lib.evaluate.finetune import Classifier, MeanClassifier
from nawah_lib.evaluate.lineage import check_needs_no_loader, check_own_tokenizer
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import write_json
from nawah_lib.tokenizer.folder import save_auto_tokenizer

# Model type -> the paths of its layers, of its head's hidden layer, and of its head's output.
_ROBERTA = ("roberta.encoder.layer", "classifier.dense", "classifier.out_proj")
MEAN_LAYOUTS = {
    "bert": ("bert.encoder.layer", "bert.pooler.dense", "classifier"),
    "distilbert": ("distilbert.transformer.layer", "pre_classifier", "classifier"),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _ROBERTA),
}


def stock_classifier(
    encoder: Encoder, labels: Sequence[str], seed: int, extra_layers: int = 0
) -> Any:
    """Return the architecture's own model for sequence classification around `encoder`."""
    config = copy.deepcopy(encoder.model.config)
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: number for number, label in enumerate(labels)}
    config.problem_type = "single_label_classification"
    if extra_layers:
        config.num_hidden_layers += extra_layers
    try:
        with quietly(seed):
            model = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    except ValueError:
        raise InputError(
            f"transformers has no sequence classifier for {config.model_type} models. "
            "Use the head `mean`, and do not save the classifier."
        ) from None
    model.base_model.load_state_dict(encoder.base.state_dict(), strict=False)
    return model.eval()


def check_stock(backbone: Backbone) -> None:
    """Refuse a model that is another inside transformers' classifier, as hooks would make it."""
    ours = backbone.build(trained=True, seed=0)
    stock = Encoder(stock_classifier(ours, ["0", "1"], seed=0)).to(backbone.device)
    names = [
        {name for name, _ in one.base.named_parameters() if "pooler" not in name}
        for one in (ours, stock)
    ]
    our_states, stock_states = (backbone.apply(one, [backbone.sample]) for one in (ours, stock))
    if names[0] != names[1] or not np.allclose(our_states, stock_states, atol=1e-4):
        raise InputError(
            f"{backbone.name}: this model has a memory, hooks or modules that transformers' "
            f"{type(stock.model).__name__} lacks, so it cannot become a stock classifier. "
            "Score it with the head `mean`, and without saving."
        )


@torch.no_grad()
def _with_mean_layer(classifier: MeanClassifier, labels: Sequence[str]) -> Any:
    model = stock_classifier(classifier.encoder, labels, seed=0, extra_layers=1)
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
    calibration: Calibration | None = None,
) -> None:
    """Write the model and a tokenizer that reads texts, and truncates them, as the scoring did.

    The temperature goes into the head's weights, so that any program gets calibrated scores.
    """
    if isinstance(classifier, MeanClassifier):
        model = _with_mean_layer(classifier, labels)
    else:
        model = copy.deepcopy(classifier.body)
    vars(model.config).pop(CALIBRATION_KEY, None)  # The backbone may have been a classifier.
    if calibration and calibration.multi_label:
        model.config.problem_type = "multi_label_classification"
    if calibration and calibration.examples:
        *_, head = (m for m in model.modules() if getattr(m, "out_features", 0) == len(labels))
        for parameter in head.parameters():
            parameter.data /= calibration.temperature
        record = {"format_version": FORMAT_VERSION, **asdict(calibration)}
        setattr(model.config, CALIBRATION_KEY, record)
    with quietly():
        model.save_pretrained(folder)
    save_tokenizer(backbone.tokenizer, backbone.max_length, folder)


def save_tokenizer(tokenizer: Any, max_length: int, folder: Path) -> None:
    """Write a tokenizer that cuts texts to `max_length`, and reads special tokens as text."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.model_max_length, tokenizer.padding_side = max_length, "right"
    with quietly():
        save_auto_tokenizer(tokenizer, folder)
    path = folder / "tokenizer_config.json"
    write_json(path, {**json.loads(path.read_bytes()), "split_special_tokens": True})


class SavedModel(nn.Module):
    """A stock model and its tokenizer: a classifier's logits, or an encoder's mean states."""

    def __init__(self, name: str) -> None:
        super().__init__()
        check_needs_no_loader(Path(name))
        check_own_tokenizer(Path(name))
        backbone = Backbone(name, 2**20, torch.device("cpu"))
        self.tokenizer, self.max_length = backbone.tokenizer, backbone.max_length
        kind = (backbone.config.architectures or [""])[0]
        self.tags = kind.endswith("ForTokenClassification")
        self.output = "logits" if kind.endswith("Classification") else "vectors"
        self.head: nn.Module | None = None
        if self.output == "vectors":
            self.model: Any = backbone.build(trained=True, seed=0).model
        else:
            auto = (
                AutoModelForTokenClassification if self.tags else AutoModelForSequenceClassification
            )
            with quietly():
                self.model, report = auto.from_pretrained(
                    name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
                )
            if missing := sorted(report["missing_keys"]):
                raise InputError(f"{name}: its weights lack {missing[0]}. Save the model again.")
        self.config = self.model.config
        self.eval()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        model = self.model.base_model if self.head else self.model
        states = model(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        if self.output == "logits" and not self.head:
            return states
        mask = attention_mask[..., None].float()
        mean = (states * mask).sum(dim=1) / mask.sum(dim=1)
        return self.head(MEAN_WEIGHT * mean + states[:, 0]) if self.head else mean

    def encode(self, texts: Sequence[Any]) -> dict[str, Tensor]:
        """Return one padded batch of texts, or of pairs, in the order of `forward`'s arguments."""
        cutting = {"truncation": True, "max_length": self.max_length, "padding_side": "right"}
        batch = self.tokenizer(list(texts), padding=True, return_tensors="pt", **cutting)
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {name: batch[name] for name in names if name in batch}

    @torch.no_grad()
    def run(self, texts: Sequence[Any]) -> Any:
        """Return the outputs for one batch. A tagger's have a row for each token, less padding."""
        outputs = self(**(batch := self.encode(texts)))
        return (outputs[batch["attention_mask"].bool()] if self.tags else outputs).numpy()

    @torch.no_grad()
    def drop_mean_layer(self) -> None:
        """Take the mean directly, if the last layer is one that `save_classifier` made for that."""
        if self.output == "vectors" or self.tags or self.config.model_type not in MEAN_LAYOUTS:
            return
        layers, dense, output = map(self.model.get_submodule, MEAN_LAYOUTS[self.config.model_type])
        mix = [m for m in layers[-1].modules() if isinstance(m, nn.Linear)][3]
        if torch.equal(mix.weight, MEAN_WEIGHT * torch.eye(mix.in_features)):
            del layers[-1]
            self.head = nn.Sequential(nn.LayerNorm(mix.in_features), dense, output)
