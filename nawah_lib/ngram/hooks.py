"""Run a memory inside a stock transformers model's forward pass, with or without a cache."""

from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from nawah_lib.ngram.layer import NGramMemory
from nawah_lib.runs.errors import InputError


class _Past(NamedTuple):
    """What the memory remembers of the tokens in a cache. It travels on that cache."""

    length: int
    history: Tensor  # (batch, max_order - 1) canonical ids
    tail: Tensor | None  # (batch, kernel_size - 1, hidden) inputs of the convolution


@dataclass
class _Call:
    """One forward pass. It goes down with the keyword arguments, so that the model keeps none."""

    embeddings: Tensor
    keep: Tensor | None
    past: _Past  # With this pass's ids, but the tail from before them
    alone: bool  # Nothing comes before or after it, and it has no padding.
    after: _Past | None = None  # Set once the layer has run


def install_hooks(model: Any, layer: nn.Module, memory: NGramMemory) -> None:
    """Make `model` add `memory` to the input of `layer`."""
    # The innermost module that is given the ids, since a head may call it directly, as OPT's does.
    base = model.base_model
    for one in base.modules():
        if layer in [*one.modules()][1:] and "input_ids" in signature(one.forward).parameters:
            base = one
    base.register_forward_pre_hook(partial(_before_model, memory), with_kwargs=True)
    layer.register_forward_pre_hook(partial(_before_layer, memory), with_kwargs=True)
    base.register_forward_hook(_after_model, with_kwargs=True)
    model._reorder_cache = _reorder  # Beam search calls this, where a model has it


def _before_model(memory: NGramMemory, model: nn.Module, args: tuple, kwargs: dict) -> tuple:
    given = dict(zip(signature(model.forward).parameters, args, strict=False)) | kwargs
    input_ids, keep = given.get("input_ids"), given.get("attention_mask")
    if input_ids is None or not (keep is None or getattr(keep, "ndim", 0) == 2):
        raise InputError(
            "An n-gram memory needs input_ids to hash, and any attention_mask as [batch, length]. "
            "Pass no inputs_embeds, and use the default dynamic cache."
        )
    (batch, length), reach = input_ids.shape, memory.layout.max_order - 1
    keep, cache = None if keep is None else keep[:, -length:], _find_cache(*given.values())
    past = _Past(0, torch.full((batch, reach), memory.layout.pad_token_id), None)
    if cache is not None and cache.get_seq_length():
        past = getattr(cache, "ngram_past", past)
        if (past.length, len(past.history)) != (cache.get_seq_length(), batch):
            raise InputError(
                "This cache was cropped, resized or filled by another model, so the n-gram "
                "memory's history no longer matches it. Start from an empty cache."
            )
    ids = torch.cat([past.history, memory.canonical_ids(input_ids, keep)], dim=1)
    if (embeddings := kwargs.pop("ngram_embeddings", None)) is None:
        # Hashed behind its history, a piece has the rows of the whole, across a BOS too.
        embeddings = memory.fetch_rows(memory.address_canonical(ids)[:, reach:])
    past = _Past(past.length + length, ids[:, length:], past.tail)
    alone = given.get("use_cache") is False and keep is None and cache is None
    return args, kwargs | {"ngram_call": _Call(embeddings, keep, past, alone)}


def _before_layer(memory: NGramMemory, _: nn.Module, args: tuple, kwargs: dict) -> tuple:
    kwargs = dict(kwargs)  # Gradient checkpointing calls the layer again with the same ones.
    if (call := kwargs.pop("ngram_call", None)) is None:
        return args, kwargs  # A hand-written forward pass calls the layer, and the memory, itself
    if call.alone:  # As a module, so that hooks on it and a replaced `forward` count
        hidden, tail = memory(args[0], call.embeddings), None
    else:
        hidden, tail = memory.continue_from(call.past.tail, args[0], call.embeddings, call.keep)
    call.after = call.past._replace(tail=tail)
    return (hidden, *args[1:]), kwargs


def _after_model(model: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
    if (after := kwargs["ngram_call"].after) is None:
        raise InputError(
            f"{type(model).__name__} does not pass keyword arguments on to its layers, so the "
            "n-gram memory cannot run in it. BERT, Llama and GPT-2 do."
        )
    results = output.values() if isinstance(output, dict) else output
    if (cache := _find_cache(*results, *args, *kwargs.values())) is not None:
        cache.ngram_past = after


def _find_cache(*values: Any) -> Any:
    return next((value for value in values if isinstance(value, Cache)), None)


def _reorder(cache: Any, beams: Tensor) -> Any:
    cache.reorder_cache(beams)
    length, history, tail = cache.ngram_past
    cache.ngram_past = _Past(length, history[beams.cpu()], tail[beams])
    return cache
