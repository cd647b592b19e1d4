"""Check what a method's functions return, and find the parts of a recipe that cannot apply."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.method import Method
from nawah_lib.pretrain.model import (
    first_position,
    output_bias,
    takes_neighbour_heads,
    takes_word_table,
)
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.runs.errors import InputError
from nawah_lib.training.blocked import IGNORE

WHY_LEFT_OUT = {
    "neighbour_heads": "needs BERT's position table, untrained",
    "frozen_sinusoids_fraction": "needs BERT's position table, untrained",
    "word_table": "needs BERT's layout, untrained",
    "unigram_bias": "needs an untrained output bias",
    "sampled_softmax_fraction": "needs the fused forward pass",
    "dropout": "is set by the model's own config",
}


def left_out(recipe: Recipe, model: Any, loses_sampling: bool) -> dict[str, Any]:
    """Return the recipe's fields that cannot apply to a model, with the values that do."""
    used: dict[str, Any] = {}
    trained = bool(model.name_or_path)  # No initialiser may overwrite loaded weights.
    if trained or not takes_neighbour_heads(model):
        used |= {"neighbour_heads": False, "frozen_sinusoids_fraction": 0.0}
    if trained or output_bias(model) is None:
        used["unigram_bias"] = False
    if trained or not takes_word_table(model):
        used["word_table"] = False
    if loses_sampling:
        used["sampled_softmax_fraction"] = 0.0
    # The function that builds a model sets its dropout.
    used["dropout"] = max((m.p for m in model.modules() if isinstance(m, nn.Dropout)), default=0.0)
    return {name: value for name, value in used.items() if value != getattr(recipe, name)}


def _wrong_result(function: str, wanted: str, *given: Any) -> InputError:
    shapes = [f" of shape {tuple(one.shape)}" if hasattr(one, "shape") else "" for one in given]
    kinds = [f"a {type(one).__name__}{shape}" for one, shape in zip(given, shapes, strict=True)]
    return InputError(
        f"Method's {function} must return {wanted}, but it returned {' and '.join(kinds)}."
    )


def check_method(method: Method, recipe: Recipe) -> None:
    """Refuse a function whose loss the recipe gives no weight."""
    weights = {"mask": "masked_weight", "loss": "masked_weight", "text_loss": "text_weight"}
    for name, weight in weights.items():
        if name in method.own and not getattr(recipe, weight):
            raise InputError(
                f"Method's {name} would have no effect, because this recipe's {weight} is 0. "
                "Raise that in recipe_options, or leave the function out."
            )


def check_model(model: Any, data: Data) -> None:
    """Refuse what Method's `model` returned, unless it is a masked model that fits the data."""
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise _wrong_result("model", "a transformers masked language model", model)
    longest = getattr(model.config, "max_position_embeddings", np.inf) - first_position(model)
    for name, has, needs in [
        ("vocab_size", model.config.vocab_size, data.vocabulary.size),
        ("max_position_embeddings", longest, data.stream.length),
    ]:
        if has < needs:
            remedy = "Lower seq_len." if model.name_or_path else f"Raise {name} in its config."
            raise InputError(
                f"{model.name_or_path or 'The model'} has room for {has:,} where the run needs "
                f"{needs:,}. {remedy}"
            )
    # The embedding of the pad id gets no gradient, which would silence an ordinary token.
    padding = getattr(model.get_input_embeddings(), "padding_idx", None)
    if padding not in (None, *data.vocabulary.specials):
        raise InputError(
            f"Method's model takes the id {padding} for padding, but that is an ordinary token. "
            "Give its config pad_token_id=vocabulary.specials.pad."
        )


def check_loss(mean: Any) -> None:
    """Refuse what Method's `loss` returned, unless it is one number with a gradient."""
    if not (isinstance(mean, Tensor) and mean.ndim == 0 and mean.requires_grad):
        raise _wrong_result("loss", "one number, as a tensor with a gradient", mean)


def check_optimizers(model: nn.Module, optimizers: Any) -> None:
    """Refuse what Method's `optimizers` returned, unless they hold just the model's parameters."""
    listed = isinstance(optimizers, list | tuple) and len(optimizers) > 0
    if not (listed and all(isinstance(one, torch.optim.Optimizer) for one in optimizers)):
        raise _wrong_result("optimizers", "a list of torch optimisers", optimizers)
    held = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
    if missed := [n for n, p in model.named_parameters() if p.requires_grad and id(p) not in held]:
        raise InputError(
            f"Method's optimizers leave out {len(missed)} parameters, such as {missed[0]}. "
            "Add them, or freeze them with requires_grad_(False)."
        )
    if held - set(map(id, model.parameters())):
        raise InputError(
            "Method's optimizers hold parameters that are not the model's, which would be neither "
            "saved nor shared between processes. Add them to the model in Method's model."
        )


def checked_mask(masked: Any, shape: tuple[int, ...], size: int) -> tuple[Ids, Ids]:
    """Return what Method's `mask` returned, if it is corrupted tokens and labels of this shape."""
    arrays = [np.asarray(one) for one in masked] if isinstance(masked, tuple | list) else []
    if len(arrays) != 2 or any(one.shape != shape or one.dtype.kind not in "iu" for one in arrays):
        wanted = f"(corrupted, labels), two arrays of ids of shape {shape}"
        raise _wrong_result("mask", wanted, *arrays or [masked])
    corrupted, labels = (one.astype(np.int64, copy=False) for one in arrays)
    for name, ids in (("corrupted tokens", corrupted), ("labels", labels[labels != IGNORE])):
        if len(wrong := ids[(ids < 0) | (ids >= size)]):
            raise InputError(
                f"Method's mask put {wrong[0]} among the {name}, but ids run from 0 to {size - 1}. "
                f"The label of a token that is not to be guessed is IGNORE ({IGNORE})."
            )
    return corrupted, labels
