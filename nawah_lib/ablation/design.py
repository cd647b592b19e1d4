"""What an ablation trains: its arms, and each one's recipe and memory. It needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from nawah_lib.ngram.layout import SHAPE_FIELDS, MemoryConfig, NGramLayout
from nawah_lib.pretrain.recipes import RECIPES, Recipe, checked_options
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.settings import Settings, StageSettings, as_list
from nawah_lib.verdicts import SEEDS

Listed = BeforeValidator(as_list)
Orders = Annotated[list[int], Listed]
Scale = Annotated[float, Field(gt=0)]
SeedCount = Annotated[int, Field(ge=1, le=1000)]
Seeds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1)]

STEPS = 20  # Enough to see the method run, in seconds
CONTROLS = ("none", "one_row")
MEMORIES = (*CONTROLS, "full")
NAMES = {"none": "no memory", "one_row": "one-row table", "full": "full memory"}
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
    """What an arm changes in the full memory's run. `MemoryConfig` checks its own fields."""

    orders: Orders | None = None
    heads_per_order: int | None = None
    table_rows: int | None = None
    embedding_dim: int | None = None
    layer: Annotated[int, Field(ge=0)] | None = None
    kernel_size: int | None = None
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


class Design(StageSettings):
    """Each of `models` is trained with each of `MEMORIES` and of the user's `arms`."""

    orders: Orders = Field([2, 3], description="Lengths of the n-grams")
    heads_per_order: int = Field(
        2, description="Tables for each length, each with a hash of its own"
    )
    table_rows: int = Field(
        16_384, description="Each table gets a prime number of rows a little above this"
    )
    embedding_dim: int = Field(32, description="Numbers in a row")
    max_steps: Annotated[int, Field(ge=1, le=10**8)] | None = Field(
        None, description=f"Steps of each run; None for {STEPS}, or those of a stored study"
    )
    seeds: SeedCount | Seeds | None = Field(
        3,
        description="Seeds for each arm, or a list; None for 5, or those of a stored study",
    )
    models: Annotated[list[Literal["masked", "causal"]], Listed] = Field(
        ["masked", "causal"], min_length=1, description="Which models to train"
    )
    budgets: Annotated[list[Literal["tokens", "time"]], Listed] = Field(
        ["tokens", "time"], min_length=1, description="What the arms get equally much of"
    )
    arms: dict[str, dict[str, Any]] = Field(
        {}, description='Further arms, each a name and its changes: {"bigrams": {"orders": [2]}}'
    )
    hidden_size: int = Field(
        64, ge=16, le=2**14, multiple_of=16, description="Width of both models"
    )
    num_layers: int = Field(2, ge=1, le=1024, description="Depth of both models")
    rate_scale: Scale | dict[Literal["none", "one_row", "full"], Scale] = Field(
        1.0, description="Multiplies all learning rates; or a map from none, one_row and full"
    )
    device: str = Field("auto", description="Where the models train: auto, cpu, cuda or cuda:N")

    @field_validator("orders", "seeds", "models", "budgets")
    @classmethod
    def _check_distinct(cls, values: Any) -> Any:
        if isinstance(values, list) and len(set(values)) < len(values):
            raise ValueError(f"{values} names something twice. Give each once.")
        return values

    def design(self, more: Mapping[str, Any] | None = None) -> "Design":
        """Return a checked design with `more` arms, which may hold functions."""
        taken = {"", *NAMES, *NAMES.values()}
        design = self.model_copy(update={"arms": self.arms | dict(more or {})})
        for name in [*self.arms, *(more or ())]:
            try:
                if not isinstance(name, str) or name.strip() in taken:
                    raise InputError("Its name is taken, or is no text. Choose another.")
                design._check_arm(name)
            except InputError as error:
                raise InputError(f"In arms, {name!r}: {error}") from None
            taken.add(name)
        return design

    def _check_arm(self, name: str) -> None:
        if not isinstance(self.arms[name], Mapping):
            raise InputError("Give it a map of changes, such as {'edit': function}.")
        if "tokens" not in self.budgets:
            raise InputError("It is compared at equal tokens. Add tokens to budgets.")
        memory = self.memory("causal", name)
        if memory.layer >= self.num_layers:
            raise InputError(f"layer counts from 0, and num_layers is {self.num_layers}. Lower it.")
        masked_only = {*(self.arm(name).recipe_options or ())} - _CAUSAL_FIELDS
        masked_only |= {"read_right"} if memory.read_right else set()
        if masked_only and "causal" in self.models:
            raise InputError(f"The causal model has no {min(masked_only)}. Set models to masked.")

    @property
    def steps(self) -> int:
        """The steps of a run. At equal time the controls take more."""
        return self.max_steps or STEPS

    @property
    def saved_model(self) -> str:
        """The model whose first run with the full memory is kept."""
        return "causal" if "causal" in self.models else "masked"

    def seed_list(self) -> list[int]:
        """Return the seeds with which each arm is trained."""
        if isinstance(self.seeds, list):
            return self.seeds
        return [(self.seed + number) % 2**32 for number in range(self.seeds or SEEDS)]

    def arm(self, name: str) -> Arm:
        """Return an arm's changes. `MEMORIES` have none."""
        return Arm(**self.arms.get(name, {}))

    def recipe(self, model: str, name: str) -> Recipe:
        """Return the recipe with which an arm trains a model."""
        arm, usual = self.arm(name), CAUSAL if model == "causal" else RECIPES["fast"]
        recipe = usual.with_options(arm.recipe_options or {})
        scale: Any = arm.rate_scale or self.rate_scale
        if isinstance(scale, dict):
            scale = scale.get(name if name in CONTROLS else "full", 1.0)
        muon = recipe.muon_learning_rate and scale * recipe.muon_learning_rate
        return replace(recipe, learning_rate=scale * recipe.learning_rate, muon_learning_rate=muon)

    def memory(self, model: str, name: str) -> MemoryConfig:
        """Return an arm's memory. By default it joins the second layer."""
        usual = {key: getattr(self, key) for key in SHAPE_FIELDS}
        usual |= {"layer": min(1, self.num_layers - 1), "read_right": model == "masked"}
        changes = {k: v for k, v in self.arm(name).changes().items() if hasattr(MemoryConfig, k)}
        return MemoryConfig(**usual | changes, one_row=name == "one_row")

    def layout(self, bos_token_id: int, arm: str = "full") -> NGramLayout:
        """Return the layout of an arm's tables."""
        return self.memory("masked", arm).layout(bos_token_id)
