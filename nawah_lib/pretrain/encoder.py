"""A quicker forward pass over the modules of a stock `BertForMaskedLM`, with the same result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

from nawah_lib.pretrain.attention import attend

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
