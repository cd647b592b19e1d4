"""Turn 04_pretrain's settings into a job, and say what that job will do."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nawah_lib.evaluate.lineage import VECTORS_KEY
from nawah_lib.ngram.layer import MemoryConfig
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.job import PretrainJob
from nawah_lib.pretrain.lesson import WithTexts, lesson_seconds, make_lesson, trial_lesson
from nawah_lib.pretrain.memory import WithMemory
from nawah_lib.pretrain.method import Method
from nawah_lib.pretrain.model import build_model
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.pretrain.table import table_width
from nawah_lib.pretrain.teacher import Teacher
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training import world
from nawah_lib.training.devices import choose_device, has_bf16, seeded, why_not_compile

_MICRO_BATCH_TOKENS = {"cpu": 4096, "cuda": 32_768}
# A shorter run ends before it has won back the compile time.
_COMPILE_FROM_TOKENS, _COMPILE_FROM_MINUTES = 2 * 10**8, 10
_TRAINED_RATE = 0.04  # Over the width: 5e-5 for BERT-base, as is usual for going on from it
_OF_OPTIMIZERS = {"learning_rate", "muon_learning_rate", "embedding_rate_scale", "weight_decay"}
_NO_SAMPLING = "the softmax is sampled only by the short cut, and over under half the vocabulary"
_WHY_LEFT_OUT = {
    "neighbour_heads": "needs BERT's position table, untrained",
    "frozen_sinusoids_fraction": "needs BERT's position table, untrained",
    "word_table": "needs BERT's layout, untrained",
    "unigram_bias": "needs an untrained output bias",
    "sampled_softmax_fraction": "needs the tuned forward pass",
    "dropout": "is set by the model's own config",
}


class MaskedJob(PretrainJob):
    """The job that the settings describe. Its model, drawn from their seed, is also `bert`."""

    def __init__(
        self,
        settings: PretrainSettings,
        data: Data,
        steps: int,
        recipe: Recipe | None = None,
        *,
        method: Method | None = None,
    ) -> None:
        self.settings = settings
        recipe, method = recipe or settings.chosen_recipe, method or Method()
        device = choose_device(settings.device, world.local_rank())
        bf16 = (device.type == "cuda" or recipe.cpu_bf16) and has_bf16(device)
        with seeded(settings.seed):
            if "model" in method.own or settings.init_from:
                self.bert = method.model(settings, data.vocabulary)
            else:
                shape = settings.hidden_size, settings.num_layers, settings.seq_len
                self.bert = build_model(data.vocabulary, *shape, recipe.dropout)
            tokens = _MICRO_BATCH_TOKENS[device.type]
            if settings.init_from:
                recipe = for_trained_weights(settings, recipe, self.bert)
                tokens //= -(-data.vocabulary.size // 2**15)  # It may keep every token's logits.
            super().__init__(
                self.bert,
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
            )
        self.tf32 = settings.precision != "fp32"
        self._refuse_what_cannot_count()

    @property
    def keeps_vectors(self) -> bool:
        """Whether the start has text vectors, which a table of the new text alone would spoil."""
        return not self.settings.teacher and getattr(self.network.config, VECTORS_KEY, False)

    def _refuse_what_cannot_count(self) -> None:
        asked = self.settings.recipe_options
        if name := next((name for name in asked if name in self.left_out), None):
            raise InputError(
                f"recipe_options sets {name} to {asked[name]}, which would have no effect with "
                f"this method: it {_WHY_LEFT_OUT[name]}. Leave it out."
            )
        masks, texts = self.recipe.masked_weight, self.recipe.text_weight
        for name, counts, weight in [
            ("mask", masks, "masked_weight"),
            ("loss", masks, "masked_weight"),
            ("text_loss", texts, "text_weight"),
        ]:
            if name in self.method.own and not counts:
                raise InputError(
                    f"Method's {name} would have no effect, because this recipe's {weight} is 0. "
                    "Raise that in recipe_options, or leave the function out."
                )
        usual, length = self.settings.usual_recipe, self.settings.seq_len
        teacher = bool(self.settings.teacher)
        has_table = self.recipe.word_table or not (teacher or self.keeps_vectors)
        for name, applies, why in [
            ("sampled_softmax_fraction", self.can_sample, _NO_SAMPLING),
            ("sampled_softmax_ids", self.can_sample and self.tuned, _NO_SAMPLING),
            ("short_sequence_fraction", usual.pieces(length) > 1, f"chunks of {length} stay whole"),
            ("sinusoids", self.recipe.neighbour_heads, "neighbour_heads is left out"),
            ("ballast", self.recipe.word_table, "the model does not start from a word table"),
            ("table_steps", has_table, "no word table is made"),
            ("crop_temperature", has_table, "no word table is made"),
            ("crop_weight", has_table and teacher, "no word table learns from a teacher"),
        ]:
            if asked.get(name) not in (None, 0, getattr(usual, name)) and not applies:
                raise InputError(f"recipe_options sets {name}, which would have no effect: {why}.")
        given = {*asked, *["learning_rate"] * bool(self.settings.learning_rate)}
        for name in sorted(given & _OF_OPTIMIZERS) if "optimizers" in self.method.own else ():
            other = replace(self.recipe, **{name: (getattr(self.recipe, name) or 0) + 0.01})  # type: ignore[arg-type]
            if self._optimizer_settings(other) == self._optimizer_settings(self.recipe):
                raise InputError(
                    f"{name} is set, but Method's optimizers do not use it. Give them "
                    f"recipe.{name}, or leave it out."
                )

    def _optimizer_settings(self, recipe: Recipe) -> str:
        optimizers = self.method.optimizers(self.model, recipe)
        return repr([optimizer.state_dict()["param_groups"] for optimizer in optimizers])


def for_trained_weights(settings: PretrainSettings, recipe: Recipe, model: Any) -> Recipe:
    """Refuse what the loaded model ignores, and lower the rates unless they are set or go on."""
    if not getattr(model, "name_or_path", ""):
        raise InputError(
            "init_from is set, but Method's model builds a new model. Start from "
            "bert(settings, vocabulary) there, or leave one of them out."
        )
    width, defaults = model.config.hidden_size, PretrainSettings.fields()
    for name, has in [("hidden_size", width), ("num_layers", model.config.num_hidden_layers)]:
        if getattr(settings, name) not in (has, defaults[name].default):
            raise InputError(
                f"Parameter {name} is set, but {settings.init_from} has {has}. Leave it out."
            )
    if settings.keep_step or settings.learning_rate or "learning_rate" in settings.recipe_options:
        return recipe
    gentle = recipe.with_learning_rate(min(recipe.learning_rate, _TRAINED_RATE / width))
    return replace(gentle, **settings.recipe_options)


class TextJob(MaskedJob, WithTexts):
    """The same with a loss on the vectors of short texts."""

    lesson_seconds = 0.0  # That it took to make the lesson

    @property
    def lesson_width(self) -> int:
        """The dimensions that the targets may fill."""
        if self.recipe.word_table:
            return table_width(self.network, self.recipe)
        return self.network.config.hidden_size

    def _sources(self, teacher: Teacher | None) -> dict[str, Any]:
        kept = self.vectors if self.keeps_vectors else None
        return {"width": self.lesson_width, "teacher": teacher, "kept": kept}

    def take_lesson(self, teacher: Teacher | None) -> None:
        """Have the first process make the lesson, and all of them take it."""
        started, lesson = time.perf_counter(), None
        if world.rank() == 0:
            given = self.data, self.recipe, self.method.text_loss, self.steps
            lesson = make_lesson(*given, seed=self.seed, **self._sources(teacher))
        self.teach(world.broadcast(lesson), turn=not self.keeps_vectors)
        self.lesson_seconds = time.perf_counter() - started

    def take_trial_lesson(self) -> None:
        """Get ready to take steps that teach nothing."""
        self.teach(trial_lesson(self.data, self.lesson_width))

    def time_lesson(self, teacher: Teacher | None) -> Callable[[int], float]:
        """Return the seconds that the lesson takes, by the run's steps."""
        given = self.data, self.recipe, self.method.text_loss
        return lesson_seconds(*given, **self._sources(teacher))


class MemoryJob(MaskedJob, WithMemory):
    """The same with an n-gram memory: `config`'s, or else the one that the settings describe."""

    def __init__(
        self,
        settings: PretrainSettings,
        data: Data,
        steps: int,
        recipe: Recipe | None = None,
        config: MemoryConfig | None = None,
        *,
        method: Method | None = None,
    ) -> None:
        self.config = config or memory_config(settings)
        self.mapped_dir = settings.folder if settings.ngram_mapped else None
        super().__init__(settings, data, steps, recipe, method=method)


class _TextMemoryJob(TextJob, MemoryJob):
    """Both at once. Short texts read the memory, and only masked chunks train its tables."""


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


def make_job(
    settings: PretrainSettings,
    data: Data,
    steps: int,
    recipe: Recipe | None = None,
    method: Method | None = None,
) -> MaskedJob:
    """Return a new job of the kind that the settings describe."""
    kind: type[MaskedJob] = MemoryJob if settings.ngram_memory else MaskedJob
    if (recipe or settings.chosen_recipe).text_weight:
        kind = _TextMemoryJob if settings.ngram_memory else TextJob
    return kind(settings, data, steps, recipe, method=method)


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


def describe_method(job: PretrainJob) -> None:
    """Say which functions are the user's, which forward pass runs, and what the recipe loses."""
    own, kind = list(job.method.own), type(job.network).__name__
    if own:
        say(f"Your own functions: {', '.join(own)}.")
    if not job.tuned:
        patched = not {"model", "loss"} & set(own) and kind == "BertForMaskedLM"
        why = "which is patched" if patched else "and not the tuned short cut"
        say(f"{kind} runs through its own forward, {why}.")
    starts = ("unigram_bias", "neighbour_heads", "word_table")
    started = [name for name in starts if getattr(job.recipe, name)]
    if "model" in own and started:
        say(f"The recipe sets some of its first weights: {', '.join(started)}.")
    if isinstance(job, TextJob) and job.keeps_vectors:
        say("The start has text vectors, so they are the targets, and no word table is made.")
    if job.left_out:
        parts = "; ".join(f"{name} {_WHY_LEFT_OUT[name]}" for name in job.left_out)
        say(f"Left out of the recipe: {parts}.")
        say(f"To compare like with like, give other runs recipe_options={job.left_out}.")
