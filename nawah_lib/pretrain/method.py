"""A method of pretraining is a few functions. These are the default ones; replace any of them."""

import dis
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from inspect import signature
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from nawah_lib.pretrain.data import Ids, Vocabulary
from nawah_lib.pretrain.forward import LazyOutput
from nawah_lib.pretrain.model import build_model, layers_of, position_table
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.pretrain.start import start_model
from nawah_lib.runs.code import note_names
from nawah_lib.runs.errors import InputError
from nawah_lib.training.blocked import IGNORE, blocked_cross_entropy
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.optimizers import Muon, adamw

TextLoss = Callable[[Tensor, Tensor, Recipe], Tensor]


def bert(settings: Any, vocabulary: Vocabulary) -> Any:
    """Return a new `BertForMaskedLM` of the settings' shape, or the `init_from` model."""
    if settings.init_from:
        return start_model(settings.init_from)
    shape = settings.hidden_size, settings.num_layers, settings.seq_len
    return build_model(vocabulary, *shape, settings.chosen_recipe.dropout, settings.num_heads)


def mask_tokens(
    tokens: Ids, rate: float, vocabulary: Vocabulary, rng: np.random.Generator
) -> tuple[Ids, Ids]:
    """Return the corrupted tokens, and labels that are `IGNORE` where no token was picked.

    Of the picked tokens 80% become the mask, 10% any ordinary token, and 10% stay.
    """
    specials = vocabulary.specials
    picked = rng.random(tokens.shape, dtype=np.float32) < rate
    picked &= (tokens != specials.bos) & (tokens != specials.eos) & (tokens != specials.pad)
    hidden = tokens[picked]
    reserved = sorted(set(specials))
    others = rng.integers(vocabulary.size - len(reserved), size=len(hidden))
    for special in reserved:
        others += others >= special
    fate = rng.random(len(hidden))
    corrupted = tokens.copy()
    corrupted[picked] = np.select([fate < 0.8, fate < 0.9], [specials.mask, others], hidden)
    return corrupted, np.where(picked, tokens, IGNORE)


def as_batch(corrupted: Ids, labels: Ids, positions: Ids | None = None) -> Batch:
    """Return tensors [sequences, length] under transformers' keys, for `model(**batch)`."""
    if positions is None:
        positions = np.broadcast_to(np.arange(corrupted.shape[1]), corrupted.shape)
    arrays = {"input_ids": corrupted, "position_ids": positions, "labels": labels}
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _output(model: Any, batch: Batch) -> Any:
    if "position_ids" not in signature(model.base_model.forward).parameters:  # As in RoFormer
        batch = {name: value for name, value in batch.items() if name != "position_ids"}
    return model(**batch)


def masked_loss(model: Any, batch: Batch) -> Tensor:
    """Return the model's own mean cross-entropy at the batch's labels."""
    return _output(model, batch).loss


def masked_logits(model: Any, batch: Batch) -> Tensor:
    """Return float32 logits [labels, ids] in reading order. A run computes no others for them."""
    if isinstance(output := _output(model, batch), LazyOutput):
        return output.labelled_logits().float()
    return output.logits[batch["labels"] != IGNORE].float()


def contrastive_loss(vectors: Tensor, targets: Tensor, recipe: Recipe) -> Tensor:
    """Draw each unit vector towards the target in its row, and away from all the others."""
    rows, scale = torch.arange(len(vectors), device=vectors.device), recipe.temperature
    # Scaled by the temperature, InfoNCE's gradient is as large as the cosine's.
    picking = scale * blocked_cross_entropy(vectors / scale, targets, None, rows) / len(rows)
    return picking + recipe.cosine_weight * (1 - (vectors * targets[: len(rows)]).sum(1)).mean()


def recipe_optimizers(model: Any, recipe: Recipe) -> list[Optimizer]:
    """Return AdamW and, if the recipe gives it a rate, Muon for the layers' matrices."""
    rate, decay = recipe.learning_rate, recipe.weight_decay
    in_layers = [p for p in layers_of(model).parameters() if p.ndim == 2 and p.requires_grad]
    matrices = in_layers if recipe.muon_learning_rate else []
    words, positions = model.get_input_embeddings().weight, position_table(model)
    taken = set(map(id, [words, positions, *matrices]))
    rest = [p for p in model.parameters() if p.requires_grad and id(p) not in taken]
    optimizer = adamw(rest, rate, decay)
    optimizer.add_param_group(
        {"params": [words], "lr": recipe.embedding_rate_scale * rate, "weight_decay": decay}
    )
    if positions is not None:
        fading = 0.0 if recipe.neighbour_heads else decay  # Decay would erase the sinusoids.
        optimizer.add_param_group({"params": [positions], "lr": rate, "weight_decay": fading})
    if not (recipe.muon_learning_rate and matrices):
        return [optimizer]
    return [optimizer, Muon(matrices, recipe.muon_learning_rate, decay)]


def train_step(job: Job, step: int) -> dict[str, Any]:
    """Take one optimiser step. Resuming, processes, precision and logging are the job's."""
    job.set_learning_rates(job.rate(step))
    loss = sum(job.backward(job.loss(batch)) for batch in job.batches(step))
    norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), 1.0)
    for optimizer in job.optimizers:
        optimizer.step()
    return {"loss": loss, "grad_norm": norm}


def whole_model(model: Any) -> Any:
    """Return the model itself, as the module that is saved and scored."""
    return model


def is_default_step(code: CodeType) -> bool:
    """Tell whether a function's code is that of `train_step`, its name and comments aside."""

    def instructions(code: CodeType) -> list[Any]:
        steps = [(one.opname, one.argval) for one in dis.get_instructions(code)]
        return [(op, instructions(x) if isinstance(x, CodeType) else repr(x)) for op, x in steps]

    return instructions(code) == instructions(train_step.__code__)


_ARGUMENTS = {
    "model": "settings, vocabulary",
    "mask": "tokens, rate, vocabulary, rng",
    "loss": "model, batch",
    "optimizers": "model, recipe",
    "text_loss": "vectors, targets, recipe",
    "schedule": "step, steps",
    "step": "job, step",
    "evaluate": "model, step",
    "encoder": "model",
}


@dataclass(frozen=True)
class Method:
    """How a model is pretrained. Give the functions that you want to change.

    `model(settings, vocabulary)` builds any transformers masked language model.
    `mask(tokens, rate, vocabulary, rng)` returns `(corrupted, labels)`, and draws only from `rng`.
    `loss(model, batch)` returns the mean over the labels of one micro-batch from `as_batch`, or a
    dict of such means, of which "loss" is trained and all are logged.
    `mask` and `loss` are also given `step` if they have a parameter of that name.
    `optimizers(model, recipe)` returns a list; the schedule scales their rates.
    `text_loss(vectors, targets, recipe)` serves `embed` and a teacher. It returns a mean over the
    unit vectors of some texts, whose own targets come first among those of the whole step.
    `schedule(step, steps)` returns the multiplier of the peak rates; None is the recipe's.
    `step(job, step)` trains one step, and returns a dict of numbers for `train.csv`.
    `evaluate(model, step)` returns a dict of numbers for `eval.csv`.
    `encoder(model)` returns the transformers model that is saved and scored.
    """

    model: Callable[[Any, Vocabulary], Any] = bert
    mask: Callable[..., tuple[Ids, Ids]] = mask_tokens
    loss: Callable[..., Tensor | Mapping[str, Tensor]] = masked_loss
    optimizers: Callable[[Any, Recipe], list[Optimizer]] = recipe_optimizers
    text_loss: TextLoss = contrastive_loss
    schedule: Callable[[int, int], float] | None = None
    step: Callable[[Any, int], Mapping[str, Any]] = train_step
    evaluate: Callable[[Any, int], Mapping[str, Any]] | None = None
    encoder: Callable[[Any], Any] = whole_model

    def __post_init__(self) -> None:
        note_names(self.own.values())
        for name, function in self.own.items():
            try:
                step = step_for(function, 0) if name in ("mask", "loss") else {}
                signature(function).bind(*_ARGUMENTS[name].split(), **step)
            except TypeError:
                raise InputError(
                    f"Method's {name} must be a function of ({_ARGUMENTS[name]}). Pass the "
                    "function itself, with functools.partial for any further arguments."
                ) from None

    @property
    def own(self) -> dict[str, Callable[..., Any]]:
        """The functions that are not the default ones, by their field.

        An unedited copy of `train_step`, such as 04's cell, is the default one.
        """
        given = ((one, getattr(self, one.name)) for one in fields(self))
        own = {one.name: function for one, function in given if function is not one.default}
        if isinstance(step := own.get("step"), FunctionType) and is_default_step(step.__code__):
            names = step.__globals__
            if names.get("torch") is torch and names.get("sum", sum) is sum:
                del own["step"]
        return own


def step_for(function: Callable[..., Any], step: int) -> dict[str, int]:
    """Return the step as a keyword argument, if a function has a parameter of that name."""
    return {"step": step} if "step" in signature(function).parameters else {}
