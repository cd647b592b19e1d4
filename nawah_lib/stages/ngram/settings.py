"""The parameters of 05_ngram: those of the ablation's `Design`, and the text that it reads."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from nawah_lib.ablation.design import STEPS, Design
from nawah_lib.ngram.layout import SHAPE_FIELDS, check_room
from nawah_lib.runs.identity import RESOLVED
from nawah_lib.runs.machine import require_disk
from nawah_lib.runs.settings import Inputs, Location, Locations, StageSettings
from nawah_lib.stages.defaults import begun_with
from nawah_lib.stages.pretrain.settings import MAX_CHUNKS, PretrainSettings
from nawah_lib.verdicts import SEEDS

SENTENCES = {
    "ar": "تقع مدينة الإسكندرية على ساحل البحر الأبيض المتوسط في شمال مصر.",
    "en": "The city of Alexandria lies on the Mediterranean Sea in the north of Egypt.",
}


class NGramSettings(Design):
    """The memory, the small models that carry it, and the runs."""

    stage: ClassVar[str] = "05_ngram"
    operational: ClassVar[frozenset[str]] = frozenset({"device"})
    located: ClassVar[frozenset[str]] = frozenset({"bins", "valid_bins", "tokenizer_dir"})

    seq_len: int = Field(128, ge=4, le=2**20, description="Tokens in a chunk")
    chunks_per_step: int = Field(8, ge=1, le=MAX_CHUNKS, description="Chunks in a step")
    holdout_chunks: int = Field(
        16,
        ge=1,
        le=2**20,
        description="Chunks to judge by, from the last documents of each language",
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

    @model_validator(mode="after")
    def _check_design(self) -> Self:
        self.design().memory("masked", "full")
        self.pretraining(self.seed)
        if any(self.arm(name).edit for name in self.arms):
            raise ValueError("Parameter arms holds a function. Pass it to run_ablation as arms.")
        return self

    def pretraining(self, seed: int) -> PretrainSettings:
        """Return settings of 04_pretrain that read the same text in the same chunks."""
        same = {"run_dir", "bins", "tokenizer_dir", "device"}
        same |= {"hidden_size", "num_layers", "seq_len", "chunks_per_step"}
        return PretrainSettings(
            **{name: getattr(self, name) for name in same},
            **{f"ngram_{name}": getattr(self, name) for name in SHAPE_FIELDS},
            seed=seed,
            sampling="start",
            holdout_chunks=0,  # The study holds out whole documents instead.
            tasks=[],
        )

    @property
    def sampling(self) -> str:
        """`spread`, unless a stored study began on the start of each language's text."""
        begun = begun_with(self)
        return "spread" if begun is None else begun[RESOLVED].get("sampling", "start")

    def completed(self) -> Self:
        """Return these settings with `seeds` and `max_steps` set: by default, as stored."""
        values = {"seeds": SEEDS, "max_steps": STEPS} | (begun_with(self) or {})
        unset = [name for name in ("seeds", "max_steps") if getattr(self, name) is None]
        return self.replace(**{name: values[name] for name in unset}) if unset else self

    def identity(self) -> dict[str, Any]:
        completed = self.completed()
        return super().identity() | {"seeds": completed.seeds, "max_steps": completed.max_steps}

    def needs(self) -> tuple[str, ...]:
        return self.pretraining(self.seed).needs()

    def inputs(self) -> Inputs:
        valid = {f"valid {language}": names for language, names in self.valid_bins.items()}
        pretraining = self.pretraining(self.seed)
        inputs = pretraining.replace(bins=pretraining.named_bins() | valid).inputs()
        return {name: files for name, files in inputs.items() if name != "tasks"}

    def resolved(self) -> dict[str, Any]:
        return {"sampling": self.sampling} | {
            f"{model} recipe.{name}": value
            for model in self.models
            for name, value in asdict(self.recipe(model, "full")).items()
        }

    def check_upstream(self, planned: Mapping[str, StageSettings]) -> None:
        self.pretraining(self.seed).replace(ngram_memory=True).check_upstream(planned)

    def check(self) -> None:
        from nawah_lib.bins.tokens import open_tokens

        self.pretraining(self.seed).check()
        for names in self.valid_bins.values():
            open_tokens(names, check=False)
        for layout in (self.layout(0, arm) for arm in ("full", *self.arms)):
            check_room(layout)
            require_disk(self.folder, 2 * layout.training_bytes, "the tables and a checkpoint")
