"""The ways to train, from the published reference to text vectors, and changes to them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Annotated, Any

from pydantic import Field, create_model

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.settings import Settings
from nawah_lib.training.schedules import warmup_cosine, warmup_hold_decay

Fraction = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]

_FINAL_MASK_RATE = 0.15
_SHORT_LENGTH = 128
_OF_MASKS = (
    *("mask_rate", "final_mask_rate", "mask_version", "unigram_bias"),
    *("sampled_softmax_fraction", "sampled_softmax_ids", "short_sequence_fraction"),
)
_OF_TEXTS = (
    *("texts_per_chunk", "text_passes", "temperature", "cosine_weight"),
    *("spelling_rate_scale", "pair_weight", "crop_temperature", "crop_weight"),
)


@dataclass(frozen=True)
class Phase:
    """What differs between the steps of a run, the learning rate aside."""

    mask_rate: float
    pieces: int  # Into how many short sequences a chunk is split
    sampled: bool  # Whether the softmax runs over a sample of the vocabulary


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are the reference's; a fraction is of the run's steps."""

    learning_rate: Rate = 6e-4  # AdamW's peak
    embedding_rate_scale: Rate = 1.0  # How many times that rate the word embeddings get
    muon_learning_rate: Rate | None = None  # Muon's peak for the layers' matrices; None: AdamW
    weight_decay: Weight = 0.1  # Of matrices and embeddings
    warmup_steps: Annotated[int, Field(ge=0)] | None = None  # None: by `warmup_fraction`
    warmup_fraction: Fraction = 0.05  # But at most 2,000 steps
    decay_fraction: Fraction | None = None  # None: a cosine; else hold, and fall linearly this long
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1  # Of hidden states and of attention
    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.30  # The share of the tokens to be guessed
    cpu_bf16: bool = False  # Whether `precision: auto` means bfloat16 on a CPU that has it
    unigram_bias: bool = False  # Start the output bias at the tokens' log frequencies
    neighbour_heads: bool = False  # Start the first heads on near neighbours, through sinusoids
    sinusoids: Annotated[int, Field(ge=1, le=16)] = 16  # At most one for every 8 dimensions
    sinusoid_amplitude: Rate = 0.16  # Word embeddings that grow faster need larger ones.
    frozen_sinusoids_fraction: Fraction = 0.0  # For how long those sinusoids stand still
    sampled_softmax_fraction: Fraction = 0.0  # For how long the softmax is over a sample of ids
    sampled_softmax_ids: Annotated[int, Field(ge=1)] = 2048  # That sample, beside the labels
    short_sequence_fraction: Fraction = 0.0  # For how long chunks are split into short sequences
    # For the last 11% of the steps. None: 0.15, or `mask_rate` if that is lower
    final_mask_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    masked_weight: Weight = 1.0  # Of the loss at masked tokens
    text_weight: Weight = 0.0  # Of the loss on the vectors of short texts
    texts_per_chunk: Annotated[int, Field(ge=4, le=256)] = 8  # In a step
    text_passes: Rate = 1.0  # Over the texts that a teacher labels, which decides their number
    temperature: Rate = 0.1  # Of the contrastive loss
    cosine_weight: Weight = 1.0  # Of a plain pull towards the target, beside that loss
    pair_weight: Weight = 1.0  # Of the loss by which translations pick each other out
    crop_temperature: Rate = 0.2  # Of the loss by which neighbouring crops pick each other out
    crop_weight: Weight = 0.12  # Of that loss, beside a teacher's or that on translations
    spelling_rate_scale: Weight = 1.0  # The rate of character n-grams, over the word embeddings'
    # 1 masks a step from one generator, 2 each chunk from its own. None: 2 for chunks from 1,024
    mask_version: Annotated[int, Field(ge=1, le=2)] | None = None

    def rate_at(self, step: int, steps: int) -> float:
        """Return the fraction of the peak learning rates that a step uses."""
        warmup = self.warmup_steps
        if warmup is None:
            warmup = min(2000, int(self.warmup_fraction * steps))
        if self.decay_fraction is None:
            return warmup_cosine(step, steps, warmup)
        return warmup_hold_decay(step, steps, warmup, self.decay_fraction)

    @staticmethod
    def pieces(length: int) -> int:
        """Return into how many short sequences a chunk can be split, by halving it."""
        pieces = 1
        while length % (2 * pieces) == 0 and length // (2 * pieces) >= _SHORT_LENGTH:
            pieces *= 2
        return pieces

    def phase_at(self, step: int, steps: int, length: int) -> Phase:
        """Return the phase of a step, for chunks of `length` tokens."""
        pieces = self.pieces(length) if step < int(self.short_sequence_fraction * steps) else 1
        final = self.final_mask_rate or min(self.mask_rate, _FINAL_MASK_RATE)
        mask_rate = self.mask_rate if step < steps * 89 // 100 else final
        return Phase(mask_rate, pieces, step < int(self.sampled_softmax_fraction * steps))

    def with_learning_rate(self, learning_rate: float) -> "Recipe":
        """Return the recipe with this peak for AdamW, and Muon's in the same proportion."""
        muon = self.muon_learning_rate
        muon = muon and muon * learning_rate / self.learning_rate
        return replace(self, learning_rate=learning_rate, muon_learning_rate=muon)

    def with_options(self, options: Mapping[str, Any]) -> "Recipe":
        """Return the recipe with some fields changed, refusing a change that could not count."""
        options = checked_options(options)
        recipe = replace(self, **options)
        if not recipe.masked_weight + recipe.text_weight:
            raise InputError("masked_weight and text_weight are both 0. Raise one of them.")
        for name, counts, why in [
            *((name, recipe.masked_weight, "masked_weight is 0") for name in _OF_MASKS),
            *((name, recipe.text_weight, "text_weight is 0") for name in _OF_TEXTS),
            ("sinusoids", recipe.neighbour_heads, "neighbour_heads is off"),
            ("sinusoid_amplitude", recipe.neighbour_heads, "neighbour_heads is off"),
            ("warmup_fraction", recipe.warmup_steps is None, "warmup_steps is set"),
            ("frozen_sinusoids_fraction", recipe.neighbour_heads, "neighbour_heads is off"),
            ("sampled_softmax_ids", recipe.sampled_softmax_fraction, "no softmax is sampled"),
        ]:
            if options.get(name) and not counts:
                raise InputError(f"{name} would have no effect, because {why}. Leave it out.")
        return recipe if recipe.neighbour_heads else replace(recipe, frozen_sinusoids_fraction=0.0)


@cache
def _options_class() -> type[Settings]:
    described: dict[str, Any] = {one.name: (one.type, one.default) for one in fields(Recipe)}
    return create_model("RecipeOptions", __base__=Settings, **described)


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return values for a recipe's fields, checked and in one order."""
    return _options_class()(**options).model_dump(include=set(options))


REFERENCE = Recipe()
FAST = Recipe(
    learning_rate=2e-3,
    embedding_rate_scale=3.0,
    muon_learning_rate=6e-3,
    warmup_fraction=0.02,
    decay_fraction=0.5,
    dropout=0.0,
    cpu_bf16=True,
    unigram_bias=True,
    neighbour_heads=True,
    frozen_sinusoids_fraction=0.5,
    sampled_softmax_fraction=0.95,
    short_sequence_fraction=0.8,
)
EMBED = replace(
    FAST,
    sinusoids=8,
    sinusoid_amplitude=0.36,
    text_weight=4.0,
    texts_per_chunk=32,
    text_passes=24.0,
    temperature=0.14,
    spelling_rate_scale=0.5,
)
DISTIL = replace(EMBED, masked_weight=0.0, decay_fraction=0.9)  # Text vectors alone
RECIPES = {"fast": FAST, "reference": REFERENCE, "embed": EMBED}
