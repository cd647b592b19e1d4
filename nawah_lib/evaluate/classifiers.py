"""Classifiers: logistic regression, a fine-tuned encoder, and its export to stock transformers.

Stock heads read the first token, and ours reads the mean of all. So the saved model has one more
layer, with attention that is uniform and no feed-forward part, which puts the mean there.
"""

import copy
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import hstack
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from nawah_lib.evaluate.encoder import (
    MEAN_WEIGHT,
    Backbone,
    Encoder,
    Tokens,
    quietly,
    word_embeddings,
)
from nawah_lib.evaluate.tasks import Examples, Indices
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import write_json
from nawah_lib.tokenizer.folder import save_auto_tokenizer
from nawah_lib.training.devices import has_bf16
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.loop import train
from nawah_lib.training.schedules import warmup_hold_decay

# Values of scikit-learn's C, the inverse of the penalty on the weights.
PROBE_GRID = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
TFIDF_GRID = (1.0, 10.0, 100.0, 1000.0)
_NEVER = -30.0  # The logit of a label that training did not have
_POOL = 8  # Batches whose texts are sorted by length together
_EMBEDDING_BOOST = 10.0  # Of the word embeddings' learning rate
_LONG = 4e9  # Tokens times width squared that take a CPU core about a minute
# Model type -> the paths of its layers, of its head's hidden layer, and of its head's output.
_ROBERTA = ("roberta.encoder.layer", "classifier.dense", "classifier.out_proj")
MEAN_LAYOUTS = {
    "bert": ("bert.encoder.layer", "bert.pooler.dense", "classifier"),
    "distilbert": ("distilbert.transformer.layer", "pre_classifier", "classifier"),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _ROBERTA),
}


@dataclass(frozen=True)
class Linear:
    """Logits for all of a task's labels."""

    weight: NDArray[np.float64]  # (labels, features)
    bias: NDArray[np.float64]

    def __call__(self, features: Any) -> NDArray[np.float64]:
        return features @ self.weight.T + self.bias


Fit = Callable[[Any, Indices, int, float], Linear]


def _fitted(model: LogisticRegression, features: Any, labels: Indices) -> LogisticRegression:
    # At the weakest penalties separable data never converges, and dev judges the result anyway.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(features, labels)


def fit_probe(features: Any, labels: Indices, classes: int, c: float) -> Linear:
    """Fit multinomial regression to standardised features; the result takes the raw ones."""
    scaler = StandardScaler()
    scaled = scaler.fit_transform(features.astype(np.float64))
    model = _fitted(LogisticRegression(C=c, max_iter=300), scaled, labels)
    weight, bias = np.zeros((classes, features.shape[1])), np.full(classes, _NEVER)
    # With two labels scikit-learn gives one row, the second label's lead over the first.
    sign = np.array([-0.5, 0.5]) if len(model.classes_) == 2 else np.ones(1)
    weight[model.classes_] = sign[:, None] * model.coef_ / scaler.scale_
    bias[model.classes_] = sign * model.intercept_ - weight[model.classes_] @ scaler.mean_
    return Linear(weight, bias)


def fit_sparse(features: Any, labels: Indices, classes: int, c: float) -> Linear:
    """Fit each label against the rest, in the dual: there are far more features than texts."""
    weight, bias = np.zeros((classes, features.shape[1])), np.full(classes, _NEVER)
    for label in np.unique(labels):
        model = LogisticRegression(C=c, solver="liblinear", dual=True, random_state=0)
        _fitted(model, features, (labels == label).astype(np.int64))
        weight[label], bias[label] = model.coef_[0], model.intercept_[0]
    return Linear(weight, bias)


def choose_c(
    fit: Fit, grid: Sequence[float], features: Any, examples: Examples, classes: int, seed: int
) -> float:
    """Return the C with the best dev accuracy; the dev loss decides between equals."""
    kept, held = examples.selection(seed)
    if not len(held) or len(np.unique(examples.labels[kept])) < 2:
        return grid[len(grid) // 2]

    def merit(c: float) -> tuple[float, float]:
        model = fit(features[kept], examples.labels[kept], classes, c)
        return dev_merit(model(features[held]), examples.labels[held])

    return max(grid, key=merit)


def dev_merit(logits: NDArray[Any], truth: Indices) -> tuple[float, float]:
    """Return accuracy and mean log-likelihood, to be compared in that order."""
    likelihood = log_softmax(logits, axis=1)[np.arange(len(truth)), truth]
    return float(np.mean(logits.argmax(axis=1) == truth)), float(likelihood.mean())


def fit_tfidf(texts: Sequence[str]) -> Callable[[Sequence[str]], Any]:
    """Learn TF-IDF of words and of their 2 to 5 letter pieces, and return what applies it.

    The pieces let the baseline see through Arabic's clitics. Vowel marks are dropped, because
    they would cut a word apart.
    """
    common = {"sublinear_tf": True, "strip_accents": "unicode", "max_features": 500_000}
    parts = [
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", **common).fit(texts),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **common).fit(texts),
    ]
    return lambda new: hstack([part.transform(new) for part in parts], format="csr")


def default_learning_rate(hidden_size: int) -> float:
    """Return a peak learning rate for a width: 5e-4 at 128, 1e-4 at 384 and 3e-5 at 768."""
    return float(f"{5e-4 * (128 / max(128, hidden_size)) ** 1.5:.0e}")


class Classifier(nn.Module):
    """Token ids to logits, through a stock model for sequence classification. No dropout."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body = body

    def train(self, mode: bool = True) -> Self:
        # On a CPU, dropout costs a third of a step and rules out the fused attention kernel.
        return super().train(False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.body(input_ids=input_ids, attention_mask=attention_mask).logits


class MeanClassifier(Classifier):
    """An encoder, and a linear head on its mean that starts as the probe."""

    def __init__(self, encoder: Encoder, probe: Linear) -> None:
        super().__init__(encoder.model)
        self.encoder = encoder
        self.weight = nn.Parameter(torch.tensor(probe.weight, dtype=torch.float32))
        self.bias = nn.Parameter(torch.tensor(probe.bias, dtype=torch.float32))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        vectors = self.encoder.vectors(input_ids, attention_mask)
        with torch.autocast(vectors.device.type, enabled=False):
            return nn.functional.linear(vectors, self.weight, self.bias)


def plan_batches(lengths: Sequence[int], size: int, epochs: int, seed: int) -> list[Indices]:
    """Return each step's examples. An epoch has each once, and a batch needs little padding."""
    random, known = np.random.default_rng(seed), np.asarray(lengths)
    steps = []
    for _ in range(epochs):
        order, batches = random.permutation(len(known)), []
        for pool in np.array_split(order, -(-len(order) // (size * _POOL))):
            by_length = pool[np.argsort(known[pool], kind="stable")]
            batches += np.array_split(by_length, -(-len(pool) // size))
        steps += [batches[i] for i in random.permutation(len(batches))]
    return steps


class _FineTune(Job):
    def __init__(
        self, model: Classifier, batches: list[Indices], make: Any, learning_rate: float, seed: int
    ) -> None:
        words = word_embeddings(model.body)
        others = [p for p in model.parameters() if p.requires_grad and p is not words]
        boosted: dict[str, Any] = {"params": [words], "lr": learning_rate * _EMBEDDING_BOOST}
        optimizer = torch.optim.Adam([{"params": others}, boosted], learning_rate, fused=True)
        super().__init__(model, [optimizer], len(batches), seed=seed)
        self.batches, self.make = batches, make
        # On a CPU, bfloat16 is slower at these small and ever-changing shapes.
        self.bf16 = self.device.type == "cuda" and has_bf16(self.device)

    def prepare(self, step: int) -> list[Batch]:
        return [self.make(self.batches[step])]

    def loss(self, batch: Batch) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            logits = self.model(batch["input_ids"], batch["attention_mask"])
        return nn.functional.cross_entropy(logits.float(), batch["labels"])

    def rate(self, step: int) -> float:
        return warmup_hold_decay(step, self.steps, self.steps // 10, 0.9)

    def out_of_memory_advice(self) -> str:
        return "Fine-tune with a smaller batch_size or max_length."


def fine_tune(
    model: Classifier,
    backbone: Backbone,
    rows: Tokens,
    labels: Indices,
    *,
    learning_rate: float,
    batch_size: int,
    epochs: int,
    seed: int,
) -> None:
    """Train all of `model` in place. The last step's weights are the result."""

    def make(chosen: Indices) -> Batch:
        return {**backbone.pad([rows[i] for i in chosen]), "labels": torch.tensor(labels[chosen])}

    batches = plan_batches([len(row) for row in rows], batch_size, epochs, seed)
    work = epochs * sum(map(len, rows)) * backbone.width**2
    job = _FineTune(model.to(backbone.device), batches, make, learning_rate, seed)
    train(job, label="Fine-tuning" if work > _LONG else None)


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
    classifier: Classifier, backbone: Backbone, labels: Sequence[str], folder: Path
) -> None:
    """Write the model and a tokenizer that reads texts, and truncates them, as the scoring did."""
    model = classifier.body
    if isinstance(classifier, MeanClassifier):
        model = _with_mean_layer(classifier, labels)
    tokenizer = copy.deepcopy(backbone.tokenizer)
    tokenizer.model_max_length, tokenizer.padding_side = backbone.max_length, "right"
    with quietly():
        model.save_pretrained(folder)
        save_auto_tokenizer(tokenizer, folder)
    path = folder / "tokenizer_config.json"
    write_json(path, {**json.loads(path.read_bytes()), "split_special_tokens": True})
