"""Turn 04_pretrain's settings into a job, and refuse those that could not count in it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nawah_lib.ngram.layout import MemoryConfig
from nawah_lib.pretrain.checks import WHY_LEFT_OUT, check_method
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.head import HEAD, TextHead, has_text_vectors, new_head, trained_head
from nawah_lib.pretrain.identity import method_dry_step
from nawah_lib.pretrain.job import PretrainJob
from nawah_lib.pretrain.memory import Memory
from nawah_lib.pretrain.method import Method
from nawah_lib.pretrain.model import build_model, patches_of
from nawah_lib.pretrain.recipes import EMBED, Recipe
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.machine import GIB
from nawah_lib.stages.pretrain.data import load_data
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training import world
from nawah_lib.training.devices import choose_device, has_bf16, seeded, why_not_compile
from nawah_lib.training.models import VECTORS_KEY
from nawah_lib.training.vectors import read_modules

_CPU_TOKENS, _GPU_TOKENS = 4096, 2**15  # In a micro-batch
_GPU_MEMORY = 16 * GIB  # A GPU takes that many tokens for each such part of its memory.
# A shorter run ends before it has won back the compile time.
_COMPILE_FROM_TOKENS, _COMPILE_FROM_MINUTES = 2 * 10**8, 10
_TRAINED_RATE = 0.04  # Over the width: 5e-5 for BERT-base, as is usual for training it further
_DRY_WIDTH, _DRY_LAYERS = 64, 2  # At most, of the default model in a dry step
_OF_OPTIMIZERS = {"learning_rate", "muon_learning_rate", "embedding_rate_scale", "weight_decay"}
_HOLDING = {
    **{name: getattr(EMBED, name) for name in ("text_weight", "texts_per_chunk")},
    **{"embedding_rate_scale": 1.0, "spelling_rate_scale": 0.0, "weight_decay": 0.0},
}
_OF_SCHEDULE = {"warmup_steps", "warmup_fraction", "decay_fraction"}
_NO_SAMPLING = "this run cannot sample the softmax, or would need over half the vocabulary"


def make_job(
    settings: PretrainSettings,
    data: Data,
    steps: int,
    recipe: Recipe | None = None,
    method: Method | None = None,
    memory: Memory | None = None,
) -> PretrainJob:
    """Return the job that the settings describe, with a new model drawn from their seed.

    `recipe` and `memory` replace those of the settings. Short texts are for the caller to add.
    """
    recipe, method = recipe or settings.chosen_recipe, method or Method()
    check_method(method, recipe)
    if settings.ngram_memory and not memory:
        memory = Memory(memory_config(settings), settings.folder if settings.ngram_mapped else None)
    device = choose_device(settings.device, world.local_rank())
    bf16 = (device.type == "cuda" or recipe.cpu_bf16) and has_bf16(device)
    tokens = _CPU_TOKENS
    if device.type == "cuda":
        memory_parts = torch.cuda.get_device_properties(device).total_memory // _GPU_MEMORY
        tokens = _GPU_TOKENS * (1 if _is_other_model(settings, method) else max(1, memory_parts))
    with seeded(settings.seed):
        if "model" in method.own or settings.init_from:
            network = method.model(settings, data.vocabulary)
        else:
            shape = settings.hidden_size, settings.num_layers, settings.seq_len
            network = build_model(data.vocabulary, *shape, recipe.dropout, settings.num_heads)
        if settings.init_from:
            recipe = for_trained_weights(settings, recipe, network)
            tokens //= -(-data.vocabulary.size // 2**15)  # It may keep every token's logits.
        job = PretrainJob(
            network,
            replace(data, chunks_per_step=settings.chunks_per_step),
            recipe,
            method,
            steps,
            seed=settings.seed,
            micro_batch=settings.micro_batch_size(world.size(), tokens),
            device=device,
            bf16=bf16 if settings.precision == "auto" else settings.precision == "bf16",
            compiled=_compiles(settings, steps, device.type),
            cuda_graphs=settings.cuda_graphs,
            memory=memory,
            head=_text_head(settings, network, data) if recipe.text_weight else None,
        )
    job.tf32 = settings.precision != "fp32"
    _refuse_idle_options(settings, job)
    return job


def _is_other_model(settings: PretrainSettings, method: Method) -> bool:
    """Tell whether a token may take more memory than in the reference's shape."""
    is_larger = settings.hidden_size * settings.num_layers > 128 * 8
    return bool(is_larger or settings.init_from or method.own.keys() & {"model", "loss"})


def _text_head(settings: PretrainSettings, network: Any, data: Data) -> TextHead | None:
    """Return what gives the text vectors, unless the model already has them from its layers."""
    if settings.began_with_table:
        return None
    if settings.init_from and has_text_vectors(network):
        return trained_head(network, settings.init_from)
    return new_head(network, data)


def dry_step(
    settings: PretrainSettings, method: Method | None = None, data: Data | None = None
) -> dict[str, Any]:
    """Return what identifies a run's code. A small BERT stands in where none is the user's."""
    method, data = method or Method(), data or load_data(settings)
    shape = min(settings.hidden_size, _DRY_WIDTH), min(settings.num_layers, _DRY_LAYERS)
    build = partial(build_model, data.vocabulary, *shape, settings.seq_len, 0.0)
    sees_model = method.own.keys() - {"mask", "schedule", "evaluate"}
    with seeded(0):
        if sees_model or settings.init_from or patches_of(build()):
            build = partial(method.model, settings, data.vocabulary)
    steps = settings.max_steps or data.stream.steps_per_pass(settings.chunks_per_step)
    steps = 0 if settings.max_minutes else steps
    memory = memory_config(settings) if settings.ngram_memory else None
    return method_dry_step(build, data, settings.chosen_recipe, method, memory, steps)


def keeps_vectors(settings: PretrainSettings, job: PretrainJob) -> bool:
    """Tell whether the start has text vectors, which the new text alone would spoil."""
    return not settings.teacher and has_text_vectors(job.network)


def for_trained_weights(settings: PretrainSettings, recipe: Recipe, model: Any) -> Recipe:
    """Refuse what the loaded model ignores, and lower the rates unless set or resumed."""
    if not getattr(model, "name_or_path", ""):
        raise InputError(
            "init_from is set, but Method's model builds a new model. Start from "
            "bert(settings, vocabulary) there, or leave one of them out."
        )
    width, defaults = model.config.hidden_size, PretrainSettings.fields()
    shape = {"hidden_size": width, "num_layers": model.config.num_hidden_layers}
    for name, has in (shape | {"num_heads": model.config.num_attention_heads}).items():
        if getattr(settings, name) not in (has, defaults[name].default):
            raise InputError(
                f"Parameter {name} is set, but {settings.init_from} has {has}. Leave it out."
            )
    if settings.holds_vectors and not hasattr(model.config, VECTORS_KEY):
        setattr(model.config, VECTORS_KEY, bool(read_modules(settings.init_from)))
    holds = settings.holds_vectors and settings.recipe_name != "reference"
    if holds and has_text_vectors(model):  # Masks alone would spoil them, also with `fast`.
        recipe = replace(recipe, **_HOLDING | settings.recipe_options)
    if settings.keep_step or settings.learning_rate:
        return recipe
    if "learning_rate" in settings.recipe_options:  # It is AdamW's alone, so Muon's still falls.
        recipe = replace(recipe, learning_rate=settings.usual_recipe.learning_rate)
    gentle = recipe.with_learning_rate(min(recipe.learning_rate, _TRAINED_RATE / width))
    return replace(gentle, **settings.recipe_options)


def memory_config(settings: PretrainSettings) -> MemoryConfig:
    """Return the memory that the settings describe."""
    return MemoryConfig(
        orders=tuple(settings.ngram_orders),
        heads_per_order=settings.ngram_heads_per_order,
        table_rows=settings.ngram_table_rows,
        embedding_dim=settings.ngram_embedding_dim,
        layer=min(1, settings.num_layers - 1),
        read_right=True,
    )


def _compiles(settings: PretrainSettings, steps: int, device_type: str) -> bool:
    if settings.compile != "auto":
        return settings.compile
    tokens = steps * settings.chunks_per_step * settings.seq_len
    long = tokens >= _COMPILE_FROM_TOKENS or settings.bench > 0
    if settings.max_minutes:
        long = settings.max_minutes >= _COMPILE_FROM_MINUTES
    if device_type != "cuda" or not long:
        return False
    if (lacking := why_not_compile()) and world.rank() == 0:
        warn(f"Training is not compiled, and so is slower: torch.compile needs {lacking}.")
    return not lacking


def _refuse_idle_options(settings: PretrainSettings, job: PretrainJob) -> None:
    asked, recipe = settings.recipe_options, job.recipe
    if name := next((name for name in asked if name in job.left_out), None):
        raise InputError(
            f"recipe_options sets {name} to {asked[name]}, which would have no effect with "
            f"this method: it {WHY_LEFT_OUT[name]}. Leave it out."
        )
    usual, length, teacher = settings.usual_recipe, settings.seq_len, bool(settings.teacher)
    keeps = keeps_vectors(settings, job)
    for name, applies, why in [
        ("sampled_softmax_fraction", job.can_sample, _NO_SAMPLING),
        ("sampled_softmax_ids", job.can_sample and recipe.sampled_softmax_fraction, _NO_SAMPLING),
        ("short_sequence_fraction", usual.pieces(length) > 1, f"chunks of {length} stay whole"),
        ("sinusoids", recipe.neighbour_heads, "neighbour_heads is left out"),
        ("pair_weight", settings.pairs, "there are no pairs"),
        ("text_passes", teacher or keeps, "no text has a target"),
        ("cosine_weight", teacher or keeps, "no text has a target"),
        ("temperature", teacher or settings.pairs, "there is no teacher, and there are no pairs"),
        ("crop_temperature", not keeps, "the start keeps its vectors"),
        ("crop_weight", not keeps and (teacher or settings.pairs), "no other loss is on texts"),
        ("spelling_rate_scale", hasattr(job.network, HEAD), "the layers give the vectors"),
    ]:
        is_set = asked.get(name) not in (None, 0, getattr(usual, name))
        if is_set and not (applies or settings.began_with_table):
            raise InputError(f"recipe_options sets {name}, which would have no effect: {why}.")

    scheduled = {*asked, *["warmup_steps"] * (settings.warmup_steps is not None)} & _OF_SCHEDULE
    if job.method.schedule and scheduled:
        raise InputError(
            f"{min(scheduled)} is set, but Method's schedule replaces the recipe's. Leave it out, "
            "or set the parameter warmup_steps to None if a profile sets it."
        )

    def groups(**changes: Any) -> str:
        optimizers = job.method.optimizers(job.model, replace(recipe, **changes))
        return repr([optimizer.state_dict()["param_groups"] for optimizer in optimizers])

    given = {name for name, value in asked.items() if value is not None}  # None turns Muon off.
    given |= {"learning_rate"} if settings.learning_rate else set()
    for name in sorted(given & _OF_OPTIMIZERS) if "optimizers" in job.method.own else ():
        if groups(**{name: (getattr(recipe, name) or 0) + 0.01}) == groups():
            raise InputError(
                f"{name} is set, but Method's optimizers do not use it. Give them "
                f"recipe.{name}, or leave it out."
            )
