"""The stock BERT, the fast recipe's head start, and a quicker forward pass over its modules."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import dropout, linear
from transformers import BertConfig, BertForMaskedLM

from nawah_lib.pretrain.attention import HEAD_WIDTH, attend
from nawah_lib.pretrain.data import Vocabulary

REFERENCE_VOCABULARY = 32_000
REFERENCE_PARAMETERS = 5_993_600
_POSITIONS = 2048
_WAVES = 16  # Each takes two dimensions of the position embeddings.
_OFFSETS = (-1, 1, -2, 2)  # Where the first heads look; later ones start on the whole text.
_FASTEST, _SLOWEST = 2.6, 0.1  # Radians a position; quick waves tell near neighbours apart.
_AMPLITUDE, _GAIN = 0.16, 1.2  # Of the waves, and of the query and key weights that read them


def build_model(
    vocabulary: Vocabulary, hidden: int, layers: int, length: int, dropout: float
) -> BertForMaskedLM:
    """Return a new model, drawn from torch's generator, that can read `length` tokens."""
    config = BertConfig(
        vocab_size=vocabulary.size,
        hidden_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=max(1, hidden // HEAD_WIDTH),
        intermediate_size=4 * hidden,
        max_position_embeddings=max(_POSITIONS, length),
        pad_token_id=vocabulary.specials.pad,
        bos_token_id=vocabulary.specials.bos,
        eos_token_id=vocabulary.specials.eos,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    model = BertForMaskedLM(config)
    shape = (vocabulary.size, hidden, layers, config.max_position_embeddings)
    if shape == (REFERENCE_VOCABULARY, 128, 8, _POSITIONS):
        assert model.num_parameters() == REFERENCE_PARAMETERS, "transformers built another BERT"
    return model


@torch.no_grad()
def start_at_unigrams(model: Any, frequencies: NDArray[np.float64]) -> None:
    """Set the output bias so that the untrained model already predicts the tokens' frequencies."""
    logs = np.log(frequencies)
    model.cls.predictions.bias.copy_(torch.from_numpy(logs - logs.mean()))


def _wave_width(model: Any) -> int:
    return 2 * min(_WAVES, model.config.hidden_size // 8)


@torch.no_grad()
def look_at_neighbours(model: Any) -> None:
    """Start the first heads attending to near neighbours, which BERT otherwise takes long to find.

    Position embeddings get sinusoids in their first dimensions. Keys read these as they are, and
    queries read them turned on by the head's offset, so the score peaks at that offset.
    """
    embeddings, width = model.bert.embeddings, _wave_width(model)
    table = embeddings.position_embeddings.weight
    speeds = torch.logspace(
        math.log10(_FASTEST), math.log10(_SLOWEST), width // 2, dtype=torch.float64
    )
    angles = torch.arange(len(table)).outer(speeds)
    table.zero_()
    table[:, :width] = _AMPLITUDE * torch.stack([angles.cos(), angles.sin()], 2).flatten(1)
    embeddings.token_type_embeddings.weight.zero_()
    embeddings.word_embeddings.weight[:, :width] = 0
    heads = product(model.bert.encoder.layer, range(model.config.num_attention_heads))
    for offset, (layer, head) in zip(_OFFSETS, heads, strict=False):
        attention, turn = layer.attention.self, speeds * offset
        blocks = torch.stack([turn.cos(), -turn.sin(), turn.sin(), turn.cos()], 1)
        first = head * attention.attention_head_size
        part = slice(first, first + width), slice(width)
        attention.query.weight[part] += _GAIN * torch.block_diag(*blocks.view(-1, 2, 2))
        attention.key.weight[part] += _GAIN * torch.eye(width)


def hold_waves(model: Any) -> None:
    """Clear the gradients that would move the sinusoids, or put words in their dimensions.

    Word embeddings grow far faster than the model learns to use its neighbours. Left free, they
    can drown the sinusoids, and then the model stays a bag of words for thousands of steps.
    """
    embeddings = model.bert.embeddings
    for table in (embeddings.word_embeddings, embeddings.position_embeddings):
        table.weight.grad[:, : _wave_width(model)] = 0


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
