"""Check what a method's functions return, and find the parts of a recipe that cannot apply."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nawah_lib.pretrain.data import Data, Ids, Vocabulary
from nawah_lib.pretrain.forward import hooks_of
from nawah_lib.pretrain.method import Method, step_for
from nawah_lib.pretrain.model import first_position, takes_neighbour_heads
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.runs.errors import InputError
from nawah_lib.training.blocked import IGNORE
from nawah_lib.training.checkpoints import History
from nawah_lib.training.job import Batch

_OF_TRAINING = set(History.COLUMNS) - {"loss"}
WHY_LEFT_OUT = {
    "neighbour_heads": "needs BERT's position table, untrained, in Method's model itself",
    "frozen_sinusoids_fraction": "needs BERT's position table, untrained, in Method's model itself",
    "unigram_bias": "needs an untrained output bias",
    "sampled_softmax_fraction": "needs a plain output layer, and a loss that reads the model's own",
    "muon_learning_rate": "reaches the layers of Method's model, and not those of its encoder",
    "dropout": "is set by the model's own config",
}


def left_out(
    recipe: Recipe, model: Any, encoder: Any, own: Collection[str], has_memory: bool
) -> dict[str, Any]:
    """Return the recipe's fields that cannot apply to a model, with the values that do.

    `own` names the user's functions.
    """
    layers = set(map(id, model.base_model.parameters()))
    others = {id(p) for p in model.parameters() if p.requires_grad} - layers
    apart = any(id(p) in others for p in encoder.base_model.parameters())  # As ELECTRA's is
    if (apart and recipe.text_weight) or (has_memory and encoder is not model):
        raise InputError(
            "Text vectors and ngram_memory are trained in Method's model, so its encoder would "
            "be saved without them. Leave out one or the other."
        )
    used: dict[str, Any] = {}
    # No initialiser may overwrite trained weights. Copied ones show in their norms' uneven gains.
    gains = (m.weight for m in model.base_model.modules() if isinstance(m, nn.LayerNorm))
    trained = model.name_or_path or any(one is not None and one.diff().any() for one in gains)
    if apart and "optimizers" not in own:
        used["muon_learning_rate"] = None
    if trained or apart or not takes_neighbour_heads(model):
        used |= {"neighbour_heads": False, "frozen_sinusoids_fraction": 0.0}
    if trained or getattr(model.get_output_embeddings(), "bias", None) is None:
        used["unigram_bias"] = False
    # The function that builds a model sets its dropout.
    rates = (m.p for m in encoder.base_model.modules() if isinstance(m, nn.Dropout))
    used["dropout"] = max(rates, default=0.0)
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


@dataclass(frozen=True)
class Checked:
    """Calls a method's functions as a run does, and refuses what they should not return."""

    method: Method

    def model(self, settings: Any, data: Data) -> Any:
        """Return a new model that fits the data."""
        check_model(model := self.method.model(settings, data.vocabulary), data)
        return model

    def mask(
        self,
        tokens: Ids,
        rate: float,
        vocabulary: Vocabulary,
        rng: np.random.Generator,
        step: int = 0,
        whole: bool = True,
    ) -> tuple[Ids, Ids]:
        """Return corrupted tokens and labels, of which a `whole` step must have some."""
        mask, shape = self.method.mask, tokens.shape
        given = mask(tokens.copy(), rate, vocabulary, rng, **step_for(mask, step))
        arrays: list[Any] = [*map(np.asarray, given)] if isinstance(given, tuple | list) else []
        if len(arrays) != 2 or not all(_is_ids(one, shape) for one in arrays):
            wanted = f"(corrupted, labels), two arrays of ids of shape {shape}"
            raise _wrong_result("mask", wanted, *(arrays or [given]))
        corrupted, labels = (one.astype(np.int64, copy=False) for one in arrays)
        for name, ids in (("corrupted tokens", corrupted), ("labels", labels[labels != IGNORE])):
            if len(wrong := ids[(ids < 0) | (ids >= vocabulary.size)]):
                raise InputError(
                    f"Method's mask put {wrong[0]} among the {name}, but ids run from 0 to "
                    f"{vocabulary.size - 1}. A token not to be guessed has the label IGNORE."
                )
        if whole:
            require_labels(int((labels != IGNORE).sum()))
        return corrupted, labels

    def loss(self, model: Any, batch: Batch, step: int = 0) -> dict[str, Tensor]:
        """Return the mean that is trained as "loss", and any others that are logged."""
        given = self.method.loss(model, batch, **step_for(self.method.loss, step))
        means = dict(given) if isinstance(given, Mapping) else {"loss": given}
        mean = means.get("loss")
        if not (isinstance(mean, Tensor) and mean.ndim == 0 and mean.requires_grad):
            wanted = "one number, as a tensor with a gradient, or a dict with such a 'loss'"
            raise _wrong_result("loss", wanted, given if mean is None else mean)
        return _numbers("loss", means, _OF_TRAINING) | {"loss": mean}

    def optimizers(self, model: Any, recipe: Recipe) -> list[torch.optim.Optimizer]:
        """Return optimisers that hold just the model's parameters."""
        given = self.method.optimizers(model, recipe)
        listed = isinstance(given, list | tuple) and len(given) > 0
        if not (listed and all(isinstance(one, torch.optim.Optimizer) for one in given)):
            raise _wrong_result("optimizers", "a list of torch optimisers", given)
        groups = [group for one in given for group in one.param_groups]
        if any("initial_lr" in group for group in groups):
            raise InputError(
                "Method's optimizers have a scheduler of torch's, whose rates each step would "
                "overwrite. Give Method(schedule=...) a function of (step, steps) instead."
            )
        held = {id(p) for group in groups for p in group["params"]}
        missed = [n for n, p in model.named_parameters() if p.requires_grad and id(p) not in held]
        if missed:
            raise InputError(
                f"Method's optimizers leave out {len(missed)} parameters, such as {missed[0]}. "
                "Add them, or freeze them with requires_grad_(False)."
            )
        if held - set(map(id, model.parameters())):
            raise InputError(
                "Method's optimizers hold parameters that are not the model's, which would be "
                "neither saved nor shared between processes. Add them in Method's model."
            )
        return given

    def schedule(self, step: int, steps: int) -> float:
        """Return the multiplier of the peak learning rates, by the method's own schedule."""
        rate: Any = self.method.schedule and self.method.schedule(step, steps)
        if not _is_number(rate):
            raise _wrong_result("schedule", "one number", rate)
        if not 0 <= rate < math.inf:
            raise InputError(
                f"Method's schedule gave {rate} at step {step} of {steps}. It multiplies the peak "
                "learning rates, so keep it finite and at least 0 for any number of steps."
            )
        return float(rate)

    def step(self, job: Any, step: int) -> dict[str, Any]:
        """Train one step, and return its numbers."""
        numbers = _numbers("step", self.method.step(job, step), _OF_TRAINING)
        if not isinstance(job.step_loss, Tensor):
            raise InputError(
                "Method's step never called job.backward(loss), which shares the gradients "
                "between processes. Call it in place of loss.backward()."
            )
        for name, parameter in job.model.named_parameters():
            if parameter.requires_grad and name not in job.trainable:
                raise InputError(
                    f"Method's step made {name} trainable, but the optimisers and checkpoints hold "
                    "only what Method's model left trainable. Freeze it in the step, and not there."
                )
        return numbers

    def evaluate(self, model: Any, step: int, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the rows of `eval.csv`, with the method's own numbers added to each."""
        if not rows:
            raise InputError("Method's evaluate has no row to add to. Raise holdout_chunks.")
        given = self.method.evaluate(model, step) if self.method.evaluate else {}
        numbers = _numbers("evaluate", given, ("step", *rows[0]))
        finite = {name: float(x) if math.isfinite(x) else None for name, x in numbers.items()}
        return [row | finite for row in rows]

    def encoder(self, model: Any) -> Any:
        """Return the module that is saved and scored."""
        if not isinstance(encoder := self.method.encoder(model), PreTrainedModel):
            raise _wrong_result("encoder", "a transformers model", encoder)
        return encoder


def _is_ids(array: Ids, shape: tuple[int, ...]) -> bool:
    return array.shape == shape and array.dtype.kind in "iu"


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.ndim == 0)


def _numbers(function: str, given: Any, taken: Collection[str]) -> dict[str, Any]:
    """Return a function's dict of numbers, with copies of its tensors, which may yet change."""
    wanted = "a dict of names and single numbers"
    if not isinstance(given, Mapping):
        raise _wrong_result(function, wanted, given)
    for name, value in given.items():
        if not (isinstance(name, str) and _is_number(value)):
            raise _wrong_result(function, wanted, name, value)
        if name in taken:
            raise InputError(f"Method's {function} returned {name!r}, a column of ours. Rename it.")
    return {name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in given.items()}


def refuse_hooks(model: nn.Module) -> None:
    """Refuse a user's hook on the default model. transformers and the memory add their own."""
    homes = (getattr(hook, "func", hook).__module__ for hook in hooks_of(*model.modules()))
    if not all(str(home).startswith(("transformers.", "nawah_lib.")) for home in homes):
        raise InputError(
            "Method's step added a hook to the model, which the fused forward pass would pass "
            "over. Add it in Method's model."
        )


def require_labels(count: int) -> None:
    """Refuse a step in which Method's `mask` picked nothing."""
    if not count:
        raise InputError(
            "Method's mask picked no token in a whole step, which could then teach nothing. Give "
            f"a picked token its true id as the label, and only the others IGNORE ({IGNORE})."
        )


def step_tokens(tokens: Any, data: Data) -> Ids:
    """Return the tokens that Method's `step` chose, if they are ids in the shape of a step."""
    ids, shape = np.asarray(tokens), (data.chunks_per_step, data.stream.length)
    if not _is_ids(ids, shape):
        raise InputError(
            f"Method's step must give job.batches ids of shape {shape}, but it gave {ids.dtype} of "
            f"shape {ids.shape}. Take them from job.data, which is smaller in the dry step."
        )
    return data.checked(ids.astype(np.int64))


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
