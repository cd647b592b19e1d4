"""The parameters of 05_ngram."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from nawah_lib.ngram.layout import (
    ID_LIMIT,
    MAX_HEADS,
    MAX_ORDER,
    MAX_TABLE_ROWS,
    NGramLayout,
    check_room,
)
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.settings import Location, Locations, StageSettings, as_list
from nawah_lib.stages.pretrain.settings import Positive, PretrainSettings

Listed = BeforeValidator(as_list)
Order = Annotated[int, Field(ge=1, le=MAX_ORDER)]
Scale = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
SENTENCES = {
    "ar": "تقع مدينة الإسكندرية على ساحل البحر الأبيض المتوسط في شمال مصر.",
    "en": "The city of Alexandria lies on the Mediterranean Sea in the north of Egypt.",
}


class NGramSettings(StageSettings):
    """The memory, the small models that carry it, and the runs. The notebook explains each."""

    stage: ClassVar[str] = "05_ngram"

    orders: Annotated[list[Order], Listed] = Field([2, 3], min_length=1)
    heads_per_order: int = Field(2, ge=1, le=MAX_HEADS)
    table_rows: int = Field(16_384, ge=1, le=MAX_TABLE_ROWS)
    embedding_dim: Positive = 32
    max_steps: Positive = 60
    seeds: Annotated[int, Field(ge=1, le=1000)] | Annotated[list[Seed], Field(min_length=1)] = 3
    models: Annotated[list[Literal["masked", "causal"]], Listed] = Field(
        ["masked", "causal"], min_length=1
    )
    budgets: Annotated[list[Literal["tokens", "time"]], Listed] = Field(
        ["tokens", "time"], min_length=1
    )
    hidden_size: int = Field(128, ge=16, multiple_of=16)
    num_layers: Positive = 2
    seq_len: int = Field(128, ge=4)
    chunks_per_step: Positive = 8
    rate_scale: Scale | dict[Literal["none", "one_row", "full"], Scale] = 1.0
    holdout_chunks: Positive = 16
    survey_tokens: int = Field(500_000, ge=100, le=50_000_000)
    sentences: dict[str, Annotated[str, Field(pattern=r"\S", max_length=400)]] = {}
    bins: dict[str, Locations] = {}
    valid_bins: dict[str, Locations] = {}
    tokenizer_dir: Location = ""
    device: str = "auto"

    @field_validator("orders", "seeds", "models", "budgets")
    @classmethod
    def _check_distinct(cls, values: Any) -> Any:
        if isinstance(values, list) and len(set(values)) < len(values):
            raise ValueError(f"{values} names something twice. Give each once.")
        return values

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        self.pretraining(self.seed)
        return self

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

    def layout(self, bos_token_id: int) -> NGramLayout:
        """Return the layout of the full memory's tables."""
        shape = (self.orders, self.heads_per_order, self.table_rows, self.embedding_dim)
        return NGramLayout.build(*shape, bos_token_id)

    def rate_scale_of(self, memory: str) -> float:
        """Return what one arm's learning rates are multiplied by."""
        scales: Any = self.rate_scale
        return scales.get(memory, 1.0) if isinstance(scales, dict) else scales

    def pretraining(self, seed: int) -> PretrainSettings:
        """Return the settings of one run, as 04_pretrain would take them."""
        same = {"run_dir", "bins", "tokenizer_dir", "device"}
        same |= {"hidden_size", "num_layers", "seq_len", "chunks_per_step"}
        memory = ("orders", "heads_per_order", "table_rows", "embedding_dim")
        return PretrainSettings(
            **{name: getattr(self, name) for name in same},
            **{f"ngram_{name}": getattr(self, name) for name in memory},
            seed=seed,
            holdout_chunks=0,  # The study holds out whole documents instead
            compile=False,  # Compiling would be most of a short run's time
        )

    def needs(self) -> tuple[str, ...]:
        return self.pretraining(self.seed).needs()

    def check_upstream(self, planned: Mapping[str, StageSettings]) -> None:
        from nawah_lib.tokenizer.folder import load_tokenizer

        first: Any = planned.get("01_tokenizer")
        if folder := self.tokenizer_dir or first.tokenizer:
            size = load_tokenizer(folder).get_vocab_size()
        elif (made := read_manifest(first.folder)) and not first.differences(made.settings):
            size = made.metrics["vocab_size"]  # A small corpus gives fewer than were asked for.
        else:
            size = first.vocab_size
        if size > ID_LIMIT:
            raise InputError(
                f"The n-gram memory takes at most {ID_LIMIT:,} token ids, and the tokenizer has "
                f"{size:,}. Lower vocab_size, or name only the other notebooks."
            )

    def check(self) -> None:
        from nawah_lib.bins.tokens import open_tokens
        from nawah_lib.runs.machine import require_disk

        self.pretraining(self.seed).check()
        for names in self.valid_bins.values():
            open_tokens(names)
        check_room(layout := self.layout(0))
        require_disk(self.folder, 16 * layout.total_rows * self.embedding_dim, "the three files")
