"""Fine-tune an encoder, with a head on top, on labelled texts."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nawah_lib.evaluate.encoder import (
    Backbone,
    Encoder,
    Tokens,
    word_embeddings,
)
from nawah_lib.evaluate.linear import Linear
from nawah_lib.evaluate.tasks import Indices
from nawah_lib.training.devices import has_bf16
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.loop import train
from nawah_lib.training.schedules import warmup_hold_decay

Loss = Callable[[Tensor, Tensor], Tensor]
_POOL = 8  # Batches whose texts are sorted by length together
_EMBEDDING_BOOST = 10.0  # Of the word embeddings' learning rate
_LONG = 4e9  # Tokens times width squared that take a CPU core about a minute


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
        vectors = self.encoder.vectors(**inputs)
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
        self,
        model: Classifier,
        batches: list[Indices],
        make: Any,
        loss: Loss,
        learning_rate: float,
        seed: int,
    ) -> None:
        words = word_embeddings(model.body)
        others = [p for p in model.parameters() if p.requires_grad and p is not words]
        boosted: dict[str, Any] = {"params": [words], "lr": learning_rate * _EMBEDDING_BOOST}
        optimizer = torch.optim.Adam([{"params": others}, boosted], learning_rate, fused=True)
        super().__init__(model, [optimizer], len(batches), seed=seed)
        self.batches, self.make, self.criterion = batches, make, loss
        # On a CPU, bfloat16 is slower at these small and ever-changing shapes.
        self.bf16 = self.device.type == "cuda" and has_bf16(self.device)

    def prepare(self, step: int) -> list[Batch]:
        return [self.make(self.batches[step])]

    def loss(self, batch: Batch) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            logits = self.model(**{key: batch[key] for key in batch if key != "labels"})
        return self.criterion(logits.float(), batch["labels"])

    def rate(self, step: int) -> float:
        return warmup_hold_decay(step, self.steps, self.steps // 10, 0.9)

    def out_of_memory_advice(self) -> str:
        return "Fine-tune with a smaller batch_size or max_length."


def fine_tune(
    model: Classifier,
    backbone: Backbone,
    rows: Tokens,
    labels: Any,
    *,
    texts: Sequence[str] | None = None,
    loss: Loss | None = None,
    learning_rate: float,
    batch_size: int | None,
    epochs: int | None,
    max_minutes: float | None = None,
    seed: int,
) -> None:
    """Train all of `model` in place.

    A row's label is a class, or whatever `loss(logits, labels)` takes: a number, or an array,
    which a batch pads with -100. With `texts`, one for each row, training sees them with noise.
    """
    epochs = epochs or 5

    def make(chosen: Indices) -> Batch:
        own = [torch.as_tensor(labels[i]) for i in chosen]
        stacked = pad_sequence(own, True, -100) if own[0].ndim else torch.stack(own)
        return {**backbone.pad([rows[i] for i in chosen]), "labels": stacked}

    batches = plan_batches([len(row) for row in rows], batch_size or 16, epochs, seed)
    work = epochs * sum(map(len, rows)) * backbone.width**2
    loss = loss or nn.functional.cross_entropy
    job = _FineTune(model.to(backbone.device), batches, make, loss, learning_rate, seed)
    train(job, label="Fine-tuning" if work > _LONG else None)
