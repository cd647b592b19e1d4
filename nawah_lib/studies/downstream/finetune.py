"""Fine-tune an encoder as a classifier."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from nawah_lib.studies.downstream.encoder import Backbone, Tokens, sentence_vectors
from nawah_lib.studies.downstream.linear import Linear
from nawah_lib.studies.downstream.settings import DownstreamSettings
from nawah_lib.studies.downstream.tasks import Indices
from nawah_lib.training.devices import has_bf16
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.loop import train
from nawah_lib.training.schedules import warmup_hold_decay

_POOL = 8  # Batches whose texts are sorted by length together
EMBEDDING_BOOST = 10.0
_LONG = 4e9  # Tokens times width squared that take a CPU core about a minute


def default_rate(hidden_size: int) -> float:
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
    """A bare encoder, and a linear head on its mean that starts as the probe."""

    def __init__(self, body: Any, probe: Linear) -> None:
        super().__init__(body)
        self.weight = nn.Parameter(torch.tensor(probe.weight, dtype=torch.float32))
        self.bias = nn.Parameter(torch.tensor(probe.bias, dtype=torch.float32))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        vectors = sentence_vectors(self.body, input_ids, attention_mask)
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
        self, model: Classifier, batches: list[Indices], make: Any, rate: float, seed: int
    ) -> None:
        words = model.body.get_input_embeddings().weight
        others = [p for p in model.parameters() if p.requires_grad and p is not words]
        boosted: dict[str, Any] = {"params": [words], "lr": rate * EMBEDDING_BOOST}
        optimizer = torch.optim.Adam([{"params": others}, boosted], rate, fused=True)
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
    rate: float,
    settings: DownstreamSettings,
    seed: int,
) -> None:
    """Train all of `model` in place. The last step's weights are the result."""

    def make(chosen: Indices) -> Batch:
        return {**backbone.pad([rows[i] for i in chosen]), "labels": torch.tensor(labels[chosen])}

    batches = plan_batches([len(row) for row in rows], settings.batch_size, settings.epochs, seed)
    work = settings.epochs * sum(map(len, rows)) * backbone.config.hidden_size**2
    job = _FineTune(model.to(backbone.device), batches, make, rate, seed)
    train(job, label="Fine-tuning" if work > _LONG else None)
