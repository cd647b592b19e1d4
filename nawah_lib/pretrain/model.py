"""The stock BERT, and the fast recipe's initialisation for any model that can take it."""

import math
from itertools import product
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import BertConfig, BertForMaskedLM

from nawah_lib.pretrain.attention import HEAD_WIDTH
from nawah_lib.pretrain.data import Data, Vocabulary
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.runs.files import is_users_file

_POSITIONS = 2048
_OFFSETS = (-1, 1, -2, 2)  # Where the first heads look; later ones start on the whole text.
_FASTEST, _SLOWEST = 2.6, 0.1  # Radians a position; high frequencies tell neighbours apart.
_GAIN = 1.2  # Of the query and key weights that read the sinusoids

Patch = tuple[type, str, FunctionType]
"""A class of an installed package, and a method of the user's that was set on it, with its name."""


def build_model(
    vocabulary: Vocabulary,
    hidden: int,
    layers: int,
    length: int,
    dropout: float,
    heads: int | None = None,
) -> BertForMaskedLM:
    """Return a new model, drawn from torch's generator, that can read `length` tokens."""
    config = BertConfig(
        vocab_size=vocabulary.size,
        hidden_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads or max(1, hidden // HEAD_WIDTH),
        intermediate_size=4 * hidden,
        max_position_embeddings=max(_POSITIONS, length),
        pad_token_id=vocabulary.specials.pad,
        bos_token_id=vocabulary.specials.bos,
        eos_token_id=vocabulary.specials.eos,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return BertForMaskedLM(config)


def patches_of(model: nn.Module) -> list[Patch]:
    """Return the methods that the user has replaced in the classes of a model's modules."""
    kinds = dict.fromkeys(kind for module in model.modules() for kind in type(module).__mro__)
    return [
        (kind, name, member)
        for kind in kinds
        if kind.__module__.startswith(("torch.", "transformers."))
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType) and is_users_file(member.__code__.co_filename)
    ]


def layers_of(model: Any) -> Any:
    """Return a transformer's stack of layers."""
    modules = model.base_model.named_modules()
    lists = [one for name, one in modules if isinstance(one, nn.ModuleList) and "embed" not in name]
    depth = getattr(model.config, "num_hidden_layers", None)
    return min(lists, key=lambda one: len(one) != depth, default=nn.ModuleList())


def position_table(model: Any) -> Tensor | None:
    """Return the learnt embeddings of absolute positions, if the model has any."""
    embeddings = getattr(model.base_model, "embeddings", None)
    table = getattr(getattr(embeddings, "position_embeddings", None), "weight", None)
    return table if table is not None and table.requires_grad else None


def initialise(model: Any, recipe: Recipe, data: Data) -> None:
    """Give a new model the output bias and the first heads that the recipe asks for."""
    if recipe.unigram_bias:
        start_at_unigrams(model, data.frequencies)
    if recipe.neighbour_heads:
        look_at_neighbours(model, recipe.sinusoids, recipe.sinusoid_amplitude)


@torch.no_grad()
def start_at_unigrams(model: Any, frequencies: NDArray[np.float64]) -> None:
    """Set the output bias so that the untrained model already predicts the tokens' frequencies."""
    logs = np.log(frequencies)
    # A model may have spare outputs beyond the vocabulary, which are as rare as the rarest id.
    bias = model.get_output_embeddings().bias.fill_(logs.min() - logs.mean())
    bias[: len(logs)] = torch.from_numpy(logs - logs.mean())


def sinusoid_width(model: Any, sinusoids: int = 16) -> int:
    """Return the dimensions of the position embeddings that the sinusoids take, two each."""
    return 2 * min(sinusoids, model.config.hidden_size // 8)


def _square_weight(projection: nn.Module, size: int) -> Tensor | None:
    """Return the matrix of a linear layer, also where another module wraps it."""
    inside = (one.weight for one in projection.modules() if isinstance(one, nn.Linear))
    return next((weight for weight in inside if weight.shape == (size, size)), None)


def _queries_and_keys(model: Any) -> list[tuple[Any, Any]]:
    size = model.config.hidden_size
    attentions = [layer.attention.self for layer in layers_of(model)]
    return [(_square_weight(one.query, size), _square_weight(one.key, size)) for one in attentions]


def takes_neighbour_heads(model: Any) -> bool:
    """Tell whether a model has BERT's position table, and its query and key matrices."""
    try:
        table, pairs = position_table(model), _queries_and_keys(model)
        size, embeddings = model.config.hidden_size, model.base_model.embeddings
        others = embeddings.word_embeddings.weight, embeddings.token_type_embeddings.weight
        fits = sinusoid_width(model) <= size // model.config.num_attention_heads
    except AttributeError:
        return False
    whole = bool(pairs) and all(weight is not None for pair in pairs for weight in pair)
    return table is not None and {t.shape[1] for t in (table, *others)} == {size} and fits and whole


@torch.no_grad()
def look_at_neighbours(model: Any, sinusoids: int = 16, amplitude: float = 0.16) -> None:
    """Start the first heads attending to near neighbours, which BERT otherwise takes long to find.

    Position embeddings get sinusoids in their first dimensions. Keys read these as they are, and
    queries read them rotated by the head's offset, so the score peaks at that offset.
    """
    embeddings, width = model.base_model.embeddings, sinusoid_width(model, sinusoids)
    table, count = embeddings.position_embeddings.weight, model.config.num_attention_heads
    frequencies = torch.logspace(
        math.log10(_FASTEST), math.log10(_SLOWEST), width // 2, dtype=torch.float64
    )
    angles = torch.arange(len(table)).outer(frequencies)
    table.zero_()
    table[:, :width] = amplitude * torch.stack([angles.cos(), angles.sin()], 2).flatten(1)
    embeddings.token_type_embeddings.weight.zero_()
    embeddings.word_embeddings.weight[:, :width] = 0
    heads = product(_queries_and_keys(model), range(count))
    for offset, ((query, key), head) in zip(_OFFSETS, heads, strict=False):
        angle = frequencies * offset
        blocks = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1)
        first = head * (len(query) // count)
        part = slice(first, first + width), slice(width)
        query[part] += _GAIN * torch.block_diag(*blocks.view(-1, 2, 2))
        key[part] += _GAIN * torch.eye(width)


def freeze_sinusoids(model: Any, sinusoids: int = 16) -> None:
    """Clear the gradients that would move the sinusoids, or put words in their dimensions.

    Word embeddings grow far faster than the model learns to use its neighbours. Left free, they
    can drown the sinusoids, and then the model stays a bag of words for thousands of steps.
    """
    embeddings = model.base_model.embeddings
    for table in (embeddings.word_embeddings, embeddings.position_embeddings):
        if table.weight.grad is not None:
            table.weight.grad[:, : sinusoid_width(model, sinusoids)] = 0


def first_position(model: Any) -> int:
    """Return the position id that a model gives a first token: 0, but not in RoBERTa's family."""
    embeddings = getattr(model.base_model, "embeddings", None)
    if hasattr(embeddings, "create_position_ids_from_input_ids"):
        return model.config.pad_token_id + 1
    return 0
