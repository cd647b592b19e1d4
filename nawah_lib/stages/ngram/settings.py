"""The parameters of 05_ngram."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from nawah_lib.ngram.layout import (
    MAX_HEADS,
    MAX_ORDER,
    MAX_TABLE_ROWS,
    NGramLayout,
    check_room,
)
from nawah_lib.pretrain.recipes import checked_options
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.settings import Location, Locations, Settings, StageSettings, as_list
from nawah_lib.stages.pretrain.settings import MAX_CHUNKS, Positive, PretrainSettings

Listed = BeforeValidator(as_list)
Order = Annotated[int, Field(ge=1, le=MAX_ORDER)]
Scale = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Heads = Annotated[int, Field(ge=1, le=MAX_HEADS)]
Rows = Annotated[int, Field(ge=1, le=MAX_TABLE_ROWS)]
Width = Annotated[int, Field(ge=1, le=2**16)]

CONTROLS = ("none", "one_row")
MEMORIES = (*CONTROLS, "full")
NAMES = {"none": "no memory", "one_row": "one row", "full": "full memory"}
_SHAPE = ("orders", "heads_per_order", "table_rows", "embedding_dim")
_CAUSAL_FIELDS = {  # Of a recipe
    *("learning_rate", "muon_learning_rate", "weight_decay", "sampled_softmax_ids"),
    *("warmup_steps", "warmup_fraction", "decay_fraction"),
}
SENTENCES = {
    "ar": "تقع مدينة الإسكندرية على ساحل البحر الأبيض المتوسط في شمال مصر.",
    "en": "The city of Alexandria lies on the Mediterranean Sea in the north of Egypt.",
}


class Arm(Settings):
    """What an arm of the user's own changes in the full memory's run. Unset fields stay."""

    orders: Annotated[list[Order], Listed, Field(min_length=1)] | None = None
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

    def memory_changes(self) -> dict[str, Any]:
        """Return those that are fields of `MemoryConfig`."""
        values = self.model_dump(
            exclude={"rate_scale", "recipe_options", "edit"}, exclude_none=True
        )
        return values | ({"orders": tuple(self.orders)} if self.orders else {})


class NGramSettings(StageSettings):
    """The memory, the small models that carry it, and the runs."""

    stage: ClassVar[str] = "05_ngram"

    orders: Annotated[list[Order], Listed] = Field(
        [2, 3], min_length=1, description="Lengths of the n-grams"
    )
    heads_per_order: Heads = Field(
        2, description="Tables for each length, each with a hash of its own"
    )
    table_rows: Rows = Field(
        16_384, description="Each table gets a prime number of rows a little above this"
    )
    embedding_dim: Width = Field(32, description="Numbers in a row")
    max_steps: Positive = Field(
        40, le=10**8, description="Steps of each run; at equal time the controls take more"
    )
    seeds: Annotated[int, Field(ge=1, le=1000)] | Annotated[list[Seed], Field(min_length=1)] = (
        Field(3, description="How many seeds each arm is trained with, or a list of them")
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
    num_layers: Positive = Field(2, le=1024, description="Depth of both models")
    seq_len: int = Field(128, ge=4, le=2**20, description="Tokens in a chunk")
    chunks_per_step: Positive = Field(8, le=MAX_CHUNKS, description="Chunks in a step")
    rate_scale: Scale | dict[Literal["none", "one_row", "full"], Scale] = Field(
        1.0, description="Multiplies all learning rates; or a map from none, one_row and full"
    )
    holdout_chunks: Positive = Field(
        16, le=2**20, description="Chunks to judge by, from the last documents of each language"
    )
    survey_tokens: int = Field(
        500_000,
        ge=100,
        le=50_000_000,
        description="Tokens of each language in which merges and collisions are counted",
    )
    sentences: dict[str, Annotated[str, Field(pattern=r"\S", max_length=400)]] = Field(
        {}, description="Language to a sentence on which to show the gate; empty for two of ours"
    )
    bins: dict[str, Locations] = Field(
        {}, description="Language to token bins; empty for those of 02_bins"
    )
    valid_bins: dict[str, Locations] = Field(
        {}, description="Language to bins to judge by; empty to hold out the last documents"
    )
    tokenizer_dir: Location = Field(
        "", description="The tokenizer that made the bins; empty for that of 01_tokenizer"
    )
    device: str = Field("auto", description="Where the models train: auto, cpu, cuda or cuda:N")

    @field_validator("orders", "seeds", "models", "budgets")
    @classmethod
    def _check_distinct(cls, values: Any) -> Any:
        if isinstance(values, list) and len(set(values)) < len(values):
            raise ValueError(f"{values} names something twice. Give each once.")
        return values

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        self.pretraining(self.seed)
        if edited := [name for name, arm in self.own_arms().items() if arm.edit]:
            raise ValueError(
                f"Parameter arms: {edited[0]!r} has a function. Pass it to run_ablation as arms."
            )
        return self

    def own_arms(self, more: Mapping[str, Mapping[str, Any]] | None = None) -> dict[str, Arm]:
        """Return the arms of the parameter and `more`, refusing a change that could not count."""
        arms: dict[str, Arm] = {}
        for name, changes in [*self.arms.items(), *(more or {}).items()]:
            try:
                if not isinstance(name, str) or name.strip() in {
                    "",
                    *arms,
                    *NAMES,
                    *NAMES.values(),
                }:
                    raise InputError("Its name is taken, or is no text. Choose another.")
                if not isinstance(changes, Mapping):
                    raise InputError("Give it a map of changes, such as {'edit': function}.")
                arms[name] = self._checked(Arm(**changes))
            except InputError as error:
                raise InputError(f"In arms, {name!r}: {error}") from None
        return arms

    def _checked(self, arm: Arm) -> Arm:
        if "tokens" not in self.budgets:
            raise InputError("It is compared at equal tokens. Add tokens to budgets.")
        if (arm.layer or 0) >= self.num_layers:
            raise InputError(f"layer counts from 0, and num_layers is {self.num_layers}. Lower it.")
        masked_only = {*(arm.recipe_options or ())} - _CAUSAL_FIELDS
        masked_only |= {"read_right"} if arm.read_right else set()
        if masked_only and "causal" in self.models:
            raise InputError(f"The causal model has no {min(masked_only)}. Set models to masked.")
        return arm

    @property
    def seed_list(self) -> list[int]:
        """The seeds of the runs: as listed, or that many from `seed` on."""
        if isinstance(self.seeds, list):
            return self.seeds
        return [(self.seed + number) % 2**32 for number in range(self.seeds)]

    @property
    def shown_sentences(self) -> dict[str, str]:
        """The sentences on which the gate is shown, by language."""
        return self.sentences or SENTENCES

    def layout(self, bos_token_id: int, arm: Arm | None = None) -> NGramLayout:
        """Return the layout of the full memory's tables, or of those of an arm."""
        shape = {name: getattr(arm, name, None) or getattr(self, name) for name in _SHAPE}
        return NGramLayout.build(**shape, bos_token_id=bos_token_id)

    def rate_scale_of(self, memory: str) -> float:
        """Return what one arm's learning rates are multiplied by."""
        scales: Any = self.rate_scale
        return scales.get(memory, 1.0) if isinstance(scales, dict) else scales

    def pretraining(self, seed: int) -> PretrainSettings:
        """Return the settings of one run, as 04_pretrain would take them."""
        same = {"run_dir", "bins", "tokenizer_dir", "device"}
        same |= {"hidden_size", "num_layers", "seq_len", "chunks_per_step"}
        return PretrainSettings(
            **{name: getattr(self, name) for name in same},
            **{f"ngram_{name}": getattr(self, name) for name in _SHAPE},
            seed=seed,
            holdout_chunks=0,  # The study holds out whole documents instead
            compile=False,  # Compiling would be most of a short run's time
        )

    def needs(self) -> tuple[str, ...]:
        return self.pretraining(self.seed).needs()

    def check_upstream(self, planned: Mapping[str, StageSettings]) -> None:
        self.pretraining(self.seed).replace(ngram_memory=True).check_upstream(planned)

    def check(self) -> None:
        from nawah_lib.bins.tokens import open_tokens
        from nawah_lib.runs.machine import require_disk

        self.pretraining(self.seed).check()
        for names in self.valid_bins.values():
            open_tokens(names)
        for arm in (None, *self.own_arms().values()):
            check_room(layout := self.layout(0, arm))
            size = 2 * layout.total_rows * (12 * layout.embedding_dim + 4)
            require_disk(self.folder, size, "saving the three files and a checkpoint")
