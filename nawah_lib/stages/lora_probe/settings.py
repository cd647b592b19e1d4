"""The parameters of `nawah finetune` and of 06_lora_probe."""

import os
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.onebit.container import locate
from nawah_lib.runs.files import portable
from nawah_lib.runs.settings import Locations, StageSettings, as_list

PROBE_TEXT = "A single bit for each weight still lets a gradient through to the adapter."
MICRO_BATCH = 8  # The probe's, in tokens


def _located(value: Any) -> Any:
    return locate(value) if value and isinstance(value, str | os.PathLike) else value or ""


def _upper(value: Any) -> Any:
    return (value or "BOTH").upper() if isinstance(value, str | None) else value


Source = Annotated[str, BeforeValidator(_located), PlainSerializer(portable, when_used="json")]
"""A GGUF file's path or Hub address; the empty string means unset."""
Texts = Annotated[list[str], BeforeValidator(as_list)]


class FinetuneSettings(StageSettings, ReadOptions):
    """What to train on, which tensors, and for how long. The notebook explains each."""

    stage: ClassVar[str] = "finetune"
    operational: ClassVar[frozenset[str]] = frozenset({"device", "save_steps"})
    reporting: ClassVar[frozenset[str]] = frozenset({"prompts", "new_tokens"})
    """Parameters that change what is reported, but not the adapter."""

    model: Source = ""
    adapter: Source = ""
    train_data: Locations = []
    valid_data: Locations = []
    prompt_key: str = Field("prompt", min_length=1)
    answer_key: str = Field("answer", min_length=1)
    chat_template: bool = True
    max_tokens: int = Field(20_000_000, ge=2)
    holdout_tokens: int = Field(1024, ge=0)
    targets: Texts = ["all"]
    rank: int = Field(8, ge=1)
    alpha: float | None = Field(None, gt=0)
    steps: int = Field(25, ge=0)
    learning_rate: float | None = Field(None, gt=0)
    seq_len: int = Field(128, ge=2)
    micro_batch: int = Field(2, ge=1)
    grad_accum: int = Field(1, ge=1)
    eval_steps: int = Field(10, ge=1)
    save_steps: int = Field(10, ge=1)
    prompts: Texts = []
    new_tokens: int = Field(16, ge=0)
    device: str = "auto"

    @property
    def peak_rate(self) -> float:
        """The learning rate. The stand-in has nothing to forget, so it takes a higher one."""
        return self.learning_rate or (2e-4 if self.model else 3e-3)

    def check(self) -> None:
        from nawah_lib.corpus.read import corpus_files
        from nawah_lib.onebit.container import open_gguf

        corpus_files(self.train_data + self.valid_data)
        for source in (self.model, self.adapter):
            if source and "://" not in source:
                open_gguf(source)


class ProbeSettings(FinetuneSettings):
    """The probe's parameters, and those of the fine-tune that follows it."""

    stage: ClassVar[str] = "06_lora_probe"
    reporting: ClassVar[frozenset[str]] = FinetuneSettings.reporting | {
        *("mode", "target", "text", "context")
    }

    mode: Annotated[Literal["BOTH", "SSM", "ATTENTION"], BeforeValidator(_upper)] = "BOTH"
    target: str = ""
    text: str = Field(PROBE_TEXT, min_length=1)
    context: int = Field(MICRO_BATCH, gt=0, multiple_of=MICRO_BATCH)
