"""The fused forward pass of a stock `BertForMaskedLM`, and the check that it equals the model's.

It reads the modules' weights without calling most of them, and runs the last layer and the head
at the labelled positions alone. So it serves only where `agrees_with_forward`.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout, embedding, linear

from nawah_lib.pretrain.attention import attend
from nawah_lib.pretrain.data import Ids
from nawah_lib.training.blocked import IGNORE, blocked_cross_entropy
from nawah_lib.training.devices import seeded
from nawah_lib.training.job import Batch

Inject = Callable[[int, Tensor], Tensor]
"""Called with a layer's number and its input [batch, length, hidden]; returns the input to use."""


def encode(
    model: Any, ids: Tensor, positions: Tensor, pieces: int = 1, inject: Inject | None = None
) -> Tensor:
    """Return the last hidden states at `positions` [batch, n] of `ids` [batch, length].

    Each `pieces` consecutive rows are parts of one longer sequence: they keep their positions
    in it, but do not attend to each other.
    """
    embeddings, layers = model.bert.embeddings, model.bert.encoder.layer
    words = embeddings.word_embeddings(ids.view(-1, pieces * ids.shape[1]))
    places = embeddings.position_embeddings.weight[: words.shape[1]]
    hidden = embeddings.LayerNorm(words + (places + embeddings.token_type_embeddings.weight[0]))
    hidden = embeddings.dropout(hidden).view(*ids.shape, -1)
    if hidden.is_cpu and torch.is_autocast_enabled("cpu") and not inject:
        hidden = hidden.bfloat16()  # Autocast alone would cast it for each product, and back.
    for number, layer in enumerate(layers):
        if inject:
            hidden = inject(number, hidden)
        hidden = _layer(layer, hidden, positions if number == len(layers) - 1 else None)
    return hidden


def _layer(layer: Any, hidden: Tensor, positions: Tensor | None) -> Tensor:
    attention = layer.attention.self
    heads = attention.num_attention_heads
    if positions is None:
        query, key, value = _project(hidden, heads, attention.query, attention.key, attention.value)
    else:
        # Nothing reads the last layer's other positions, so they serve as keys and values only.
        key, value = _project(hidden, heads, attention.key, attention.value)
        hidden = hidden.gather(1, positions.unsqueeze(2).expand(-1, -1, hidden.shape[2]))
        (query,) = _project(hidden, heads, attention.query)
    mixed = attend(query, key, value, attention.dropout.p if layer.training else 0.0)
    hidden = _add_and_norm(layer.attention.output, mixed.flatten(2), hidden)
    return _add_and_norm(layer.output, layer.intermediate(hidden), hidden)


def _project(hidden: Tensor, heads: int, *projections: Any) -> tuple[Tensor, ...]:
    """Apply several projections as one product; each gives [batch, length, heads, width]."""
    weight = torch.cat([projection.weight for projection in projections])
    bias = torch.cat([projection.bias for projection in projections])
    return linear(hidden, weight, bias).unflatten(2, (len(projections), heads, -1)).unbind(2)


def _add_and_norm(output: Any, branch: Tensor, residual: Tensor) -> Tensor:
    branch = dropout(output.dense(branch), output.dropout.p, output.training)
    return output.LayerNorm(branch + residual)


def _capacity(needed: int, trials: int, rate: float | None) -> int:
    """Return a size that `needed` almost never exceeds, so that a GPU sees the same shapes."""
    if rate is None:
        return needed
    likely = trials * rate + 6 * math.sqrt(trials * rate * (1 - rate))
    return min(trials, 16 * math.ceil(max(needed, likely) / 16))


def gather_labels(corrupted: Ids, labels: Ids, static_rate: float | None = None) -> Batch:
    """Lay out `ids`, and where their labels are.

    `positions` [batch, most] lists each sequence's picked positions first. `rows` indexes its
    flat form, and `labels` goes with `rows`. Given the masking rate, both are padded to sizes
    that depend on it alone, with labels that are ignored.
    """
    picked = labels != IGNORE
    most = _capacity(max(1, int(picked.sum(1).max())), labels.shape[1], static_rate)
    positions = np.argsort(~picked, axis=1, kind="stable")[:, :most]
    gathered = np.take_along_axis(labels, positions, 1).ravel()
    count = _capacity(max(1, int(picked.sum())), labels.size, static_rate)
    rows = np.argsort(gathered == IGNORE, kind="stable")[:count]
    arrays = {"ids": corrupted, "positions": positions, "rows": rows, "labels": gathered[rows]}
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()}


def head_inputs(model: Any, hidden: Tensor, rows: Tensor) -> Tensor:
    """Return the states that the output layer reads, from `encode`'s and a batch's `rows`."""
    return model.cls.predictions.transform(hidden.flatten(0, 1).index_select(0, rows))


def output_loss(layer: Any, states: Tensor, batch: Batch) -> Tensor:
    """Return an output layer's summed loss at a batch's `labels`, among any `candidates` in it."""
    weight, bias = layer.weight, layer.bias
    if "candidates" in batch:
        ids, shifts = batch["candidates"], batch["shifts"]
        weight = embedding(ids, weight)
        bias = shifts if bias is None else bias.index_select(0, ids) + shifts
    return blocked_cross_entropy(states, weight, bias, batch["labels"])


def summed_loss(
    model: Any, ids: Tensor, positions: Tensor, rows: Tensor, labels: Tensor, pieces: int = 1
) -> Tensor:
    """Return a micro-batch's summed loss by plain operations, which compile into one graph."""
    states = head_inputs(model, encode(model, ids, positions, pieces), rows)
    output = model.cls.predictions.decoder
    logits = linear(states, output.weight, output.bias)
    return cross_entropy(logits.float(), labels, ignore_index=IGNORE, reduction="sum")


def agrees_with_forward(model: Any) -> bool:
    """Tell whether the fused pass gives the loss and gradients of the model's own `forward`.

    It tries a copy in float64 with disturbed weights, in which even a part that starts as the
    identity shows. The copy is in training mode, but without dropout, which is random.
    """
    with seeded(0), torch.enable_grad():
        twin = copy.deepcopy(model).double().train()
        for module in twin.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        parameters = [p for p in twin.parameters() if p.requires_grad]
        for parameter in parameters:  # Whole rows share their noise, which is quick to draw.
            parameter.data += 0.02 * torch.randn(parameter.shape[-1:])
        ids = torch.randint(model.config.vocab_size, (2, 8))
        labels = torch.where(torch.arange(8) % 3 == 0, ids.roll(1), IGNORE)
        batch = gather_labels(ids.numpy(), labels.numpy())
        try:
            states = head_inputs(twin, encode(twin, ids, batch["positions"]), batch["rows"])
            output = twin.cls.predictions.decoder
            ours = cross_entropy(linear(states, output.weight, output.bias), batch["labels"])
            own = twin(input_ids=ids, labels=labels).loss
            both = [
                (loss, *torch.autograd.grad(loss, parameters, materialize_grads=True))
                for loss in (ours, own)
            ]
        except (AttributeError, RuntimeError, TypeError):  # Another structure, or float32 only
            return False
    return all(torch.allclose(a, b, rtol=1e-6, atol=1e-9) for a, b in zip(*both, strict=True))


class VocabularySampler:
    """Draws about `size` ids, the frequent ones more often."""

    def __init__(self, frequencies: NDArray[np.float64], size: int) -> None:
        weights = frequencies**0.75
        self.probabilities = np.minimum(1.0, size * weights / weights.sum())

    def draw(self, labels: Ids, rng: np.random.Generator) -> tuple[Ids, NDArray[np.float32], Ids]:
        """Return the candidate ids, what to add to their logits, and the labels among them.

        A drawn id stands for 1 / probability ids, so the sum of exponentials stays unbiased.
        """
        probabilities = self.probabilities.copy()
        probabilities[labels[labels != IGNORE]] = 1.0
        candidates = np.flatnonzero(rng.random(len(probabilities)) < probabilities)
        # Few distinct sizes let the matrix library reuse the kernels that it builds for each.
        spare = -len(candidates) % 256
        shifts = np.pad(-np.log(probabilities[candidates]), (0, spare), constant_values=-1e4)
        places = np.where(labels == IGNORE, IGNORE, np.searchsorted(candidates, labels))
        return np.pad(candidates, (0, spare)), shifts.astype(np.float32), places
