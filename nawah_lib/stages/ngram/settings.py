"""The parameters of 05_ngram."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from nawah_lib.ablation.design import (
    MEMORIES,
    NAMES,
    Arm,
    Design,
    Heads,
    Orders,
    Rows,
    Scale,
    Width,
)
from nawah_lib.ngram.layout import SHAPE_FIELDS, MemoryConfig, NGramLayout, check_room
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.machine import require_disk
from nawah_lib.runs.settings import Inputs, Location, Locations, StageSettings, as_list
from nawah_lib.stages.pretrain.settings import MAX_CHUNKS, Positive, PretrainSettings

Listed = BeforeValidator(as_list)
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Arms = Mapping[str, Mapping[str, Any]]
"""Each arm's name -> the fields of `Arm` that it sets."""

SENTENCES = {
    "ar": "تقع مدينة الإسكندرية على ساحل البحر الأبيض المتوسط في شمال مصر.",
    "en": "The city of Alexandria lies on the Mediterranean Sea in the north of Egypt.",
}


class NGramSettings(StageSettings):
    """The memory, the small models that carry it, and the runs."""

    stage: ClassVar[str] = "05_ngram"
    located: ClassVar[frozenset[str]] = frozenset({"bins", "valid_bins", "tokenizer_dir"})

    orders: Orders = Field([2, 3], description="Lengths of the n-grams")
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
    def _check_design(self) -> Self:
        self.pretraining(self.seed)
        if edited := [name for name, arm in self.design().arms.items() if arm.edit]:
            raise ValueError(
                f"Parameter arms: {edited[0]!r} has a function. Pass it to run_ablation as arms."
            )
        return self

    def design(self, more: Arms | None = None) -> Design:
        """Return what is trained, with the arms of the parameter and `more`."""
        arms: dict[str, Arm] = {}
        for name, changes in [*self.arms.items(), *(more or {}).items()]:
            taken = {"", *arms, *NAMES, *NAMES.values()}
            try:
                if not isinstance(name, str) or name.strip() in taken:
                    raise InputError("Its name is taken, or is no text. Choose another.")
                if not isinstance(changes, Mapping):
                    raise InputError("Give it a map of changes, such as {'edit': function}.")
                arms[name] = Arm(**changes)
            except InputError as error:
                raise InputError(f"In arms, {name!r}: {error}") from None
        seeds, scales = self.seeds, self.rate_scale
        if isinstance(seeds, int):
            seeds = [(self.seed + number) % 2**32 for number in range(seeds)]
        given: Any = scales if isinstance(scales, dict) else dict.fromkeys(MEMORIES, scales)
        return Design(
            models=self.models,
            budgets=self.budgets,
            seeds=seeds,
            steps=self.max_steps,
            hidden_size=self.hidden_size,
            num_layers=self.num_layers,
            full_memory=MemoryConfig(**{name: getattr(self, name) for name in SHAPE_FIELDS}),
            rate_scales=dict.fromkeys(MEMORIES, 1.0) | given,
            arms=arms,
            device=self.device,
        )

    @property
    def shown_sentences(self) -> dict[str, str]:
        """The sentences on which the gate is shown, by language."""
        return self.sentences or SENTENCES

    def layout(self, bos_token_id: int) -> NGramLayout:
        """Return the layout of the full memory's tables."""
        return self.design().full_memory.layout(bos_token_id)

    def pretraining(self, seed: int) -> PretrainSettings:
        """Return settings of 04_pretrain that read the same text in the same chunks."""
        same = {"run_dir", "bins", "tokenizer_dir", "device"}
        same |= {"hidden_size", "num_layers", "seq_len", "chunks_per_step"}
        return PretrainSettings(
            **{name: getattr(self, name) for name in same},
            **{f"ngram_{name}": getattr(self, name) for name in SHAPE_FIELDS},
            seed=seed,
            holdout_chunks=0,  # The study holds out whole documents instead.
            tasks=[],
        )

    def needs(self) -> tuple[str, ...]:
        return self.pretraining(self.seed).needs()

    def inputs(self) -> Inputs:
        valid = {f"valid {language}": names for language, names in self.valid_bins.items()}
        pretraining = self.pretraining(self.seed)
        inputs = pretraining.replace(bins=pretraining.named_bins() | valid).inputs()
        return {name: files for name, files in inputs.items() if name != "tasks"}

    def resolved(self) -> dict[str, Any]:
        return {
            f"{model} recipe.{name}": value
            for model in self.models
            for name, value in asdict(self.design().recipe(model, "full")).items()
        }

    def check_upstream(self, planned: Mapping[str, StageSettings]) -> None:
        self.pretraining(self.seed).replace(ngram_memory=True).check_upstream(planned)

    def check(self) -> None:
        from nawah_lib.bins.tokens import open_tokens

        self.pretraining(self.seed).check()
        for names in self.valid_bins.values():
            open_tokens(names, check=False)
        for layout in self.design().layouts():
            check_room(layout)
            size = 2 * layout.total_rows * (12 * layout.embedding_dim + 4)
            require_disk(self.folder, size, "saving the three files and a checkpoint")
