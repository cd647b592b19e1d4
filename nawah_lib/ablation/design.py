"""What an ablation trains: its arms, and each one's recipe and memory. It needs no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from nawah_lib.ngram.layout import MAX_HEADS, MAX_ORDER, MAX_TABLE_ROWS, MemoryConfig, NGramLayout
from nawah_lib.pretrain.recipes import RECIPES, Recipe, checked_options
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.settings import Settings, as_list

Orders = Annotated[
    list[Annotated[int, Field(ge=1, le=MAX_ORDER)]], BeforeValidator(as_list), Field(min_length=1)
]
Heads = Annotated[int, Field(ge=1, le=MAX_HEADS)]
Rows = Annotated[int, Field(ge=1, le=MAX_TABLE_ROWS)]
Width = Annotated[int, Field(ge=1, le=2**16)]
Scale = Annotated[float, Field(gt=0)]

CONTROLS = ("none", "one_row")
MEMORIES = (*CONTROLS, "full")
NAMES = {"none": "no memory", "one_row": "one row", "full": "full memory"}
CAUSAL = Recipe(
    learning_rate=0.012,
    muon_learning_rate=0.02,
    weight_decay=0.0,
    warmup_fraction=0.03,
    decay_fraction=0.6,
    sampled_softmax_fraction=1.0,
    sampled_softmax_ids=768,
)
_CAUSAL_FIELDS = {  # Those of a recipe that the causal model reads
    *("learning_rate", "muon_learning_rate", "weight_decay", "sampled_softmax_ids"),
    *("warmup_steps", "warmup_fraction", "decay_fraction"),
}


class Arm(Settings):
    """What an arm changes in the full memory's run. Unset fields stay."""

    orders: Orders | None = None
    heads_per_order: Heads | None = None
    table_rows: Rows | None = None
    embedding_dim: Width | None = None
    layer: Annotated[int, Field(ge=0)] | None = None
    kernel_size: Annotated[int, Field(ge=1, le=64)] | None = None
    read_right: bool | None = None
    rate_scale: Scale | None = None
    recipe_options: Annotated[dict[str, Any], AfterValidator(checked_options)] | None = None
    edit: Callable[[Any], Any] | None = None  # Changes each new `NGramMemory` in place

    def changes(self) -> dict[str, Any]:
        """Return the fields that are set."""
        return {name: value for name, value in self if value is not None}

    def apply_edit(self, layer: Any) -> None:
        """Let `edit`, if there is one, change a new layer."""
        if self.edit and (result := self.edit(layer)) is not None and result is not layer:
            raise InputError(
                f"An arm's edit returned a {type(result).__name__}, which would not be used. "
                "Change the layer that it is given, and return nothing."
            )


@dataclass(frozen=True)
class Design:
    """Each of `models` is trained with each of `MEMORIES` and of the user's `arms`."""

    models: Sequence[str]  # "masked" and "causal"
    budgets: Sequence[str]  # "tokens" and "time"
    seeds: Sequence[int]
    steps: int  # Of the full memory's runs
    hidden_size: int
    num_layers: int
    full_memory: MemoryConfig
    rate_scales: Mapping[str, float]  # For each of `MEMORIES`
    arms: Mapping[str, Arm]
    device: str

    def __post_init__(self) -> None:
        for name, arm in self.arms.items():
            masked_only = {*(arm.recipe_options or ())} - _CAUSAL_FIELDS
            masked_only |= {"read_right"} if arm.read_right else set()
            if "tokens" not in self.budgets:
                cause = "It is compared at equal tokens. Add tokens to budgets."
            elif (arm.layer or 0) >= self.num_layers:
                cause = f"layer counts from 0, and num_layers is {self.num_layers}. Lower it."
            elif masked_only and "causal" in self.models:
                cause = f"The causal model has no {min(masked_only)}. Set models to masked."
            else:
                continue
            raise InputError(f"In arms, {name!r}: {cause}")

    def arm(self, name: str) -> Arm:
        """Return an arm's changes. `MEMORIES` have none."""
        return self.arms.get(name) or Arm()

    def recipe(self, model: str, name: str) -> Recipe:
        """Return the recipe with which an arm trains a model."""
        arm, usual = self.arm(name), CAUSAL if model == "causal" else RECIPES["fast"]
        recipe = usual.with_options(arm.recipe_options or {})
        scale = arm.rate_scale or self.rate_scales[name if name in CONTROLS else "full"]
        muon = recipe.muon_learning_rate and scale * recipe.muon_learning_rate
        return replace(recipe, learning_rate=scale * recipe.learning_rate, muon_learning_rate=muon)

    def memory(self, model: str, name: str) -> MemoryConfig:
        """Return the memory of any arm but "none". By default it joins the second layer."""
        changes = self.arm(name).model_dump(
            exclude={"rate_scale", "recipe_options", "edit"}, exclude_none=True
        )
        changes = {"layer": min(1, self.num_layers - 1), "read_right": model == "masked"} | changes
        config = replace(self.full_memory, one_row=name == "one_row", **changes)
        return replace(config, orders=tuple(config.orders))

    def layouts(self) -> list[NGramLayout]:
        """Return the sizes of the full memory's tables, and of those of the user's arms."""
        return [self.memory("masked", name).layout(0) for name in ("full", *self.arms)]
