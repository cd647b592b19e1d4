"""Fine-tune an encoder, with a head on top, on labelled texts."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from random import Random
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from nawah_lib.evaluate.encoder import Backbone, Encoder, Tokens, word_embeddings
from nawah_lib.evaluate.linear import TFIDF_C, Linear, fit_sparse, fit_tfidf
from nawah_lib.evaluate.spelling import SpelledTable, augment
from nawah_lib.evaluate.tasks import Indices
from nawah_lib.runs.errors import warn
from nawah_lib.training.devices import has_bf16
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.loop import steps_within, train
from nawah_lib.training.schedules import warmup_hold_decay

Loss = Callable[[Tensor, Tensor], Tensor]
_POOL = 16  # Batches whose texts are sorted by length together
PIECE_BOOST = 20.0  # Of the learning rate of the word table's pieces
NARROW = 256  # Up to this width a model has much to learn from its task, and from TF-IDF.
FEW_LAYERS = 2  # They fine-tune a model that began as a word table nearly as well as eight do.
_DISTILLED_ROWS = 5000  # With fewer, distilling TF-IDF gains nothing.
_DISTILLED_LABELS = 500  # With more, its weights take gigabytes.
_SOFT = 0.5  # The part of a target that is TF-IDF's
_TEMPERATURE = 0.2  # An SVM's margins are about 1, and make flat probabilities as they are.
_WARMUP = 20  # Steps, at least
_MOST_EPOCHS = 60  # That `max_minutes` is filled with
_STEPPING = 0.9  # Of the time; the rest goes into preparing each pass.
_LONG = 4e9  # Tokens times width squared that take a CPU core about a minute


def default_learning_rate(hidden_size: int) -> float:
    """Return a peak learning rate for a width: 5e-4 at 128, 1e-4 at 384 and 3e-5 at 768."""
    return float(f"{5e-4 * (128 / max(128, hidden_size)) ** 1.5:.0e}")


def piece_boost(rows: int, has_vectors: bool) -> float:
    """Return the pieces' boost: less for a table with text vectors, which few rows overwrite."""
    return min(PIECE_BOOST, max(2.0, rows / 750)) if has_vectors else PIECE_BOOST


def default_batch_size(rows: int, hidden_size: int) -> int:
    """Return 16 for few rows or a wide model, and up to 64 for many rows at a width of 128."""
    return max(16, min(64, rows // 64, 8192 // hidden_size))


def default_epochs(rows: int, hidden_size: int, layers: int = 12) -> int:
    """Return 5 passes, or up to 12 for a narrow model, and up to 16 if it is shallow too.

    Few rows teach little more than the probe knows, and very many need few passes.
    """
    most, texts = (16, 500_000) if layers <= FEW_LAYERS else (12, 320_000)
    return max(5, min(most, rows // 150, texts // rows)) if hidden_size <= NARROW else 5


class Classifier(nn.Module):
    """Token ids to logits, through a stock model for sequence classification. No dropout."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body = body

    def train(self, mode: bool = True) -> Self:
        # On a CPU, dropout costs a third of a step and rules out the fused attention kernel.
        return super().train(False)

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.body(**inputs).logits


class MeanClassifier(Classifier):
    """An encoder, and a linear head on its mean that starts as the probe."""

    def __init__(self, encoder: Encoder, probe: Linear) -> None:
        super().__init__(encoder.model)
        self.encoder = encoder
        self.weight = nn.Parameter(torch.tensor(probe.weight, dtype=torch.float32))
        self.bias = nn.Parameter(torch.tensor(probe.bias, dtype=torch.float32))

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.head(self.encoder.vectors(**inputs))

    def head(self, features: Tensor) -> Tensor:
        """Return logits, in float32 whatever the encoder's precision."""
        with torch.autocast(features.device.type, enabled=False):
            return nn.functional.linear(features, self.weight, self.bias)


class Tagger(MeanClassifier):
    """An encoder, and a linear head on each token's state that starts as the probe."""

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.head(self.encoder(**inputs))


def plan_batches(lengths: Sequence[int], size: int, seed: int | Sequence[int]) -> list[Indices]:
    """Return each step's examples. A pass has each once, and a batch needs little padding."""
    random, known, batches = np.random.default_rng(seed), np.asarray(lengths), []
    order = random.permutation(len(known))
    for pool in np.array_split(order, -(-len(order) // (size * _POOL))):
        by_length = pool[np.argsort(known[pool], kind="stable")]
        batches += np.array_split(by_length, -(-len(pool) // size))
    return [batches[i] for i in random.permutation(len(batches))]


class _FineTune(Job):
    def __init__(
        self,
        model: Classifier,
        words: SpelledTable,
        make: Callable[[int], Batch],
        loss: Loss,
        steps: int,
        learning_rate: float,
        piece_boost: float,
        seed: int,
    ) -> None:
        others = [p for p in model.parameters() if p.requires_grad and p is not words.table]
        optimizers = [
            torch.optim.Adam(others, learning_rate, (0.9, 0.99), fused=True),
            # Its steps are large for a rare piece, and shrink for a common one.
            torch.optim.Adagrad([words.pieces], learning_rate * piece_boost),
        ]
        super().__init__(model, optimizers, steps, seed=seed)
        self.words, self.make, self.criterion = words, make, loss
        # On a CPU, bfloat16 is slower at these small and ever-changing shapes.
        self.bf16 = self.device.type == "cuda" and has_bf16(self.device)

    def prepare(self, step: int) -> list[Batch]:
        return [self.make(step)]

    def loss(self, batch: Batch) -> Tensor:
        self.words.write(batch["input_ids"].unique().cpu())
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            logits = self.model(**{key: batch[key] for key in batch if key != "labels"})
        return self.criterion(logits.float(), batch["labels"])

    def update(self, step: int) -> None:
        self.words.backward()
        with torch.sparse.check_sparse_tensor_invariants(enable=False):  # Or Adagrad warns
            super().update(step)

    def rate(self, step: int) -> float:
        # A probe can rest on slight differences, which a few full steps would wipe out.
        return warmup_hold_decay(step, self.steps, max(_WARMUP, self.steps // 16), 0.9)

    def out_of_memory_advice(self) -> str:
        return "Fine-tune with a smaller batch_size or max_length."


def distillation_targets(
    texts: Sequence[str], labels: Indices, classes: int
) -> Callable[[Sequence[str]], Tensor]:
    """Fit TF-IDF, and return what gives the targets of these texts once they are augmented.

    Its letter pieces read a misspelt word well, and it tells how much of a label is left.
    """
    transform = fit_tfidf(texts)
    teacher = fit_sparse(transform(texts), labels, classes, TFIDF_C)

    def targets(augmented: Sequence[str]) -> Tensor:
        scores = torch.from_numpy(teacher(transform(augmented))).float()
        mixed = _SOFT * (scores / _TEMPERATURE).softmax(dim=1)
        mixed[np.arange(len(labels)), labels] += 1 - _SOFT
        return mixed

    return targets


def fine_tune(
    model: Classifier,
    backbone: Backbone,
    rows: Tokens,
    labels: Any,
    *,
    texts: Sequence[str] | None = None,
    noise: float = 1.0,
    loss: Loss | None = None,
    learning_rate: float,
    piece_boost: float = PIECE_BOOST,
    batch_size: int | None,
    epochs: int | None,
    max_minutes: float | None = None,
    seed: int,
) -> None:
    """Train all of `model` in place, for `epochs` or `max_minutes`, whichever ends first.

    A row's label is a class, or whatever `loss(logits, labels)` takes: a number, or an array,
    which a batch pads with -100. With `texts`, one for each row, each pass has new `noise`.
    """
    started = time.perf_counter()
    size = batch_size or default_batch_size(len(rows), backbone.width)
    depth = getattr(model.body.config, "num_hidden_layers", 12)
    usual = _MOST_EPOCHS if max_minutes else default_epochs(len(rows), backbone.width, depth)
    epochs = epochs or usual
    steps_a_pass = len(plan_batches([len(row) for row in rows], size, seed))

    classes, distil = backbone.apply(model.to(backbone.device), rows[:1]).shape[-1], None
    suits = len(rows) >= _DISTILLED_ROWS and classes <= _DISTILLED_LABELS
    if texts and noise and suits and backbone.width <= NARROW and not loss:
        distil = distillation_targets(texts, labels, classes)

    @lru_cache(1)
    def one_pass(number: int) -> tuple[Tokens, Any, list[Indices]]:
        own, targets = rows, labels
        if texts and noise:
            augmented = augment(texts, None if loss else labels, noise, Random(f"{seed} {number}"))
            own, targets = backbone.tokenize(augmented), distil(augmented) if distil else labels
        return own, targets, plan_batches([len(row) for row in own], size, [seed, number])

    def make(step: int) -> Batch:
        own, targets, batches = one_pass(step // steps_a_pass)
        chosen = batches[step % steps_a_pass]
        wanted = [torch.as_tensor(targets[i]) for i in chosen]
        stacked = pad_sequence(wanted, True, -100) if wanted[0].ndim else torch.stack(wanted)
        return {**backbone.pad([own[i] for i in chosen]), "labels": stacked}

    def new_job(steps: int) -> _FineTune:
        seen = np.unique(np.concatenate([*rows, *one_pass(0)[0]]))
        words = SpelledTable(word_embeddings(model.body), backbone.tokenizer, seen)
        criterion = loss or cross_entropy
        return _FineTune(model, words, make, criterion, steps, learning_rate, piece_boost, seed)

    steps = epochs * steps_a_pass
    if max_minutes:
        weights, seconds = copy.deepcopy(model.state_dict()), 60 * max_minutes
        fitting = steps_within(new_job(steps_a_pass), seconds)
        model.load_state_dict(weights)
        left = _STEPPING * (1 - (time.perf_counter() - started) / seconds)
        steps = min(steps, max(1, int(left * fitting)))
        if steps < steps_a_pass:
            warn(
                f"max_minutes leaves {steps:,} of the {steps_a_pass:,} steps of one pass. Raise it."
            )
    work = steps / steps_a_pass * sum(map(len, rows)) * backbone.width**2
    train(job := new_job(steps), label="Fine-tuning" if work > _LONG else None)
    job.words.write()
