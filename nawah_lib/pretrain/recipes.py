"""The two ways to train: the published reference, and the tuned one."""

from dataclasses import dataclass, replace

from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training.schedules import warmup_cosine, warmup_hold_decay

FINAL_MASK_RATE = 0.15
_SHORT_LENGTH = 128


@dataclass(frozen=True)
class Phase:
    """What differs between the steps of a run, the learning rate aside."""

    mask_rate: float
    pieces: int  # Into how many short sequences a chunk is cut
    sampled: bool  # Whether the softmax runs over a sample of the vocabulary


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are the reference's; shares are of the run's steps."""

    rate: float = 6e-4  # AdamW's peak
    word_boost: float = 1.0  # How many times that rate the word embeddings get
    muon_rate: float | None = None  # Muon's peak for the layers' matrices, if it is used
    weight_decay: float = 0.1
    warmup_steps: int | None = None  # None: `warmup_share`, and at most 2,000 steps
    warmup_share: float = 0.05
    decay_share: float | None = None  # None: a cosine; else hold, and fall linearly this long
    dropout: float = 0.1
    mask_rate: float = 0.30
    cpu_bf16: bool = False
    unigram_bias: bool = False
    neighbour_heads: bool = False
    held_share: float = 0.0  # For how long the sinusoids that those heads read are held as they are
    sampled_share: float = 0.0
    sampled_ids: int = 2048
    short_share: float = 0.0

    def rate_at(self, step: int, steps: int) -> float:
        """Return the share of the peak learning rates that a step uses."""
        warmup = self.warmup_steps
        if warmup is None:
            warmup = min(2000, int(self.warmup_share * steps))
        if self.decay_share is None:
            return warmup_cosine(step, steps, warmup)
        return warmup_hold_decay(step, steps, warmup, self.decay_share)

    def phase_at(self, step: int, steps: int, length: int) -> Phase:
        """Return the phase of a step, for chunks of `length` tokens."""
        pieces = 1
        if step < int(self.short_share * steps):
            while length % (2 * pieces) == 0 and length // (2 * pieces) >= _SHORT_LENGTH:
                pieces *= 2
        mask_rate = self.mask_rate if step < steps * 89 // 100 else FINAL_MASK_RATE
        return Phase(mask_rate, pieces, step < int(self.sampled_share * steps))


REFERENCE = Recipe()
FAST = Recipe(
    rate=2e-3,
    word_boost=3.0,
    muon_rate=6e-3,
    warmup_share=0.02,
    decay_share=0.5,
    dropout=0.0,
    cpu_bf16=True,
    unigram_bias=True,
    neighbour_heads=True,
    held_share=0.5,
    sampled_share=0.95,
    short_share=0.8,
)


def choose_recipe(settings: PretrainSettings) -> Recipe:
    """Return the recipe that the settings name, with their rate and warm-up if they give any."""
    recipe = replace(
        FAST if settings.recipe == "fast" else REFERENCE, warmup_steps=settings.warmup_steps
    )
    if settings.learning_rate is None:
        return recipe
    muon_rate = recipe.muon_rate and recipe.muon_rate * settings.learning_rate / recipe.rate
    return replace(recipe, rate=settings.learning_rate, muon_rate=muon_rate)
