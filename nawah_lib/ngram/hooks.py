"""Run a memory inside a stock transformers model's forward pass, with or without a cache."""

from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from nawah_lib.ngram.layer import NGramMemory
from nawah_lib.runs.errors import InputError


@dataclass(frozen=True)
class _Past:
    """What the memory remembers of the tokens in a cache. It travels on that cache."""

    length: int
    history: Tensor  # (batch, max_order - 1) canonical ids
    tail: Tensor | None  # (batch, kernel_size - 1, hidden) inputs of the convolution


@dataclass
class _Call:
    """One forward pass. It goes down with the keyword arguments, so that the model keeps none."""

    embeddings: Tensor
    keep: Tensor | None
    tail: Tensor | None
    after: _Past
    alone: bool  # Nothing comes before or after it, and it has no padding.
    done: bool = False


def install_hooks(model: Any, layer: nn.Module, memory: NGramMemory) -> None:
    """Make `model` add `memory` to the input of `layer`."""
    hooks = _Hooks(memory)
    model.base_model.register_forward_pre_hook(hooks.before_model, with_kwargs=True)
    layer.register_forward_pre_hook(hooks.before_layer, with_kwargs=True)
    model.base_model.register_forward_hook(hooks.after_model, with_kwargs=True)
    model._reorder_cache = _reorder  # Beam search calls this, where a model has it


class _Hooks:
    def __init__(self, memory: NGramMemory) -> None:
        self.memory = memory

    def before_model(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple:
        memory, kwargs = self.memory, dict(kwargs)
        given = dict(zip(signature(model.forward).parameters, args, strict=False)) | kwargs
        input_ids, keep = given.get("input_ids"), given.get("attention_mask")
        if input_ids is None:
            raise InputError("An n-gram memory hashes ids: pass input_ids, not inputs_embeds.")
        batch, length = input_ids.shape
        if keep is not None:
            if not isinstance(keep, Tensor) or keep.ndim != 2:
                raise InputError(
                    "An n-gram memory needs a [batch, length] attention_mask to find the padding; "
                    "use the default dynamic cache."
                )
            keep = keep[:, keep.shape[1] - length :]
        past = self._past(cache := _find_cache(list(given.values())), batch)
        reach = past.history.shape[1]
        ids = torch.cat([past.history, memory.canonical_ids(input_ids, keep)], dim=1)
        embeddings = kwargs.pop("ngram_embeddings", None)
        if embeddings is None:
            # Hashed behind its history, a piece has the rows of the whole, across a BOS too.
            embeddings = memory.fetch_rows(memory.address_canonical(ids)[:, reach:])
        after = _Past(past.length + length, ids[:, length:], None)
        alone = given.get("use_cache") is False and keep is None and cache is None
        return args, kwargs | {"ngram_call": _Call(embeddings, keep, past.tail, after, alone)}

    def before_layer(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple:
        kwargs = dict(kwargs)
        call = kwargs.pop("ngram_call", None)
        if call is None:  # A hand-written forward pass calls the layer, and the memory, itself
            return args, kwargs
        if call.alone:  # As a module, so that hooks on it and a replaced `forward` count
            hidden, tail = self.memory(args[0], call.embeddings), None
        else:
            hidden, tail = self.memory.continue_from(call.tail, args[0], call.embeddings, call.keep)
        call.after, call.done = replace(call.after, tail=tail), True
        return (hidden, *args[1:]), kwargs

    def after_model(self, model: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        call = kwargs["ngram_call"]
        if not call.done:
            raise InputError(
                f"{type(model).__name__} does not pass keyword arguments on to its layers, so the "
                "n-gram memory cannot run in it. BERT, Llama and GPT-2 do."
            )
        results = output.values() if isinstance(output, dict) else output
        if (cache := _find_cache([*results, *args, *kwargs.values()])) is not None:
            cache.ngram_past = call.after

    def _past(self, cache: Any, batch: int) -> _Past:
        layout = self.memory.layout
        if cache is None or cache.get_seq_length() == 0:
            return _Past(0, torch.full((batch, layout.max_order - 1), layout.pad_token_id), None)
        past = getattr(cache, "ngram_past", None)
        if past is None or (past.length, len(past.history)) != (cache.get_seq_length(), batch):
            raise InputError(
                "This cache was cropped, resized or filled by another model, so the n-gram "
                "memory's history no longer matches it. Start from an empty cache."
            )
        return past


def _find_cache(values: list[Any]) -> Any:
    return next((value for value in values if isinstance(value, Cache)), None)


def _reorder(cache: Any, beams: Tensor) -> Any:
    cache.reorder_cache(beams)
    past = cache.ngram_past
    cache.ngram_past = _Past(past.length, past.history[beams.cpu()], past.tail[beams])
    return cache
