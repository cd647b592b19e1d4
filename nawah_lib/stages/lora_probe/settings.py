"""The parameters of `nawah finetune` and of 06_lora_probe."""

import os
from math import prod
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.onebit import MICRO_BATCH, PROBE_TEXT
from nawah_lib.onebit.hub import locate
from nawah_lib.runs.errors import Reason
from nawah_lib.runs.files import portable
from nawah_lib.runs.settings import Inputs, Locations, StageSettings, as_list
from nawah_lib.stages.defaults import begun_with

MAX_SEQUENCES = 2**16  # In a step


def _located(value: Any) -> Any:
    return locate(value) if value and isinstance(value, str | os.PathLike) else value or ""


def _upper(value: Any) -> Any:
    return (value or "BOTH").upper() if isinstance(value, str | None) else value


Source = Annotated[str, BeforeValidator(_located), PlainSerializer(portable, when_used="json")]
"""A GGUF file's path or Hub address; the empty string means unset."""
Texts = Annotated[list[str], BeforeValidator(as_list)]


def sample_files() -> list[str]:
    """Return the embedded sample, in all its languages."""
    return [path for paths in sample_corpora().values() for path in paths]


def _download(source: str, is_model: bool) -> Path:
    from nawah_lib.onebit.container import GGUFFile, download

    def check(header: GGUFFile) -> None:  # Only a download pays for importing torch.
        from nawah_lib.onebit.architecture import check_header

        check_header(header)

    return download(source, check if is_model else None)


class FinetuneSettings(StageSettings, ReadOptions):
    """What to train on, which tensors, and for how long."""

    stage: ClassVar[str] = "finetune"
    operational: ClassVar[frozenset[str]] = frozenset({"device", "save_steps"})
    located: ClassVar[frozenset[str]] = frozenset({"model", "adapter", "train_data", "valid_data"})
    reporting: ClassVar[frozenset[str]] = frozenset({"prompts", "new_tokens"})
    """Parameters that change what is reported, but not the adapter."""
    released: ClassVar = {"steps": 100, "seq_len": 128, "holdout_tokens": 1024, "eval_steps": 10}
    """What an earlier release gave the parameters that are now unset by default."""

    model: Source = Field(
        "", description="A GGUF file or hf://owner/repository/file.gguf; empty builds the stand-in"
    )
    adapter: Source = Field(
        "", description="A LoRA GGUF to train further, which sets targets, rank and alpha; or empty"
    )
    train_data: Locations = Field(
        [], description="Files of text, or of chats; empty takes the embedded sample"
    )
    valid_data: Locations = Field(
        [], description="Held-out files; empty holds out a part of the training data"
    )
    data_kind: Literal["auto", "text", "chat"] = Field(
        "auto", description="What the files hold: text, chat, or auto to go by their fields"
    )
    prompt_key: str = Field("prompt", min_length=1, description="The field that holds a prompt")
    answer_key: str = Field("answer", min_length=1, description="The field that holds its answer")
    chat_template: bool = Field(
        True, description="Put prompts into the model's chat template, if it has one"
    )
    parse_special: bool = Field(
        False,
        description="In documents, read a spelling such as <|im_start|> as that control token",
    )
    max_tokens: int = Field(20_000_000, ge=2, description="Sample larger data down to this size")
    holdout_tokens: int | None = Field(
        None, ge=0, description="About how many tokens to hold out; unset, all of valid_data"
    )
    targets: Texts = Field(
        ["all"],
        description="Tensors to train: by name, kind (attn_q) or pattern (blk.6?.*), or all",
    )
    rank: int = Field(8, ge=1, le=2**16, description="The rank of each pair")
    alpha: float | None = Field(
        None, gt=0, description="An update is scaled by alpha / rank; unset, it is twice the rank"
    )
    steps: int | None = Field(
        None, ge=0, le=10**7, description="Optimiser steps; unset, one pass over chats, or 100"
    )
    learning_rate: float | None = Field(
        None, gt=0, description="The peak learning rate; unset, 2e-4, or 3e-3 for the stand-in"
    )
    seq_len: int | None = Field(
        None, ge=2, le=2**20, description="Tokens in a sequence; unset, whole chats, or 128 of text"
    )
    micro_batch: int = Field(2, ge=1, le=4096, description="Sequences in a forward pass")
    grad_accum: int = Field(1, ge=1, le=MAX_SEQUENCES, description="Forward passes in a step")
    eval_steps: int | None = Field(
        None, ge=1, description="Steps between held-out losses; unset, a tenth, and at least 10"
    )
    save_steps: int = Field(10, ge=1, description="Steps between checkpoints")
    prompts: Texts = Field(
        [], description="Generate from these before and after; empty takes held-out openings"
    )
    new_tokens: int = Field(
        16, ge=0, le=2**16, description="Tokens to generate for each prompt; 0 for none"
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        "auto",
        description="Of products with the frozen matrices; auto is bf16 where that is faster",
    )
    device: str = Field("auto", description="Where the model runs: auto, cpu, cuda or cuda:N")

    @model_validator(mode="after")
    def _check_step(self) -> Self:
        if (sequences := self.micro_batch * self.grad_accum) > MAX_SEQUENCES:
            raise ValueError(f"micro_batch × grad_accum is {sequences:,}; the limit is 65,536.")
        return self

    def completed(self) -> Self:
        """Return these settings with the `released` values, if the folder's run has those."""
        unset = {k: v for k, v in self.released.items() if getattr(self, k) is None}
        recorded = (begun_with(self) if unset else None) or {}
        is_released = all(recorded.get(name) is not None for name in self.released)
        return self.replace(**unset) if is_released and unset.items() <= recorded.items() else self

    def identity(self) -> dict[str, Any]:
        values, begun = StageSettings.identity(self.completed()), begun_with(self) or {}
        # A step takes the same sequences, however they are divided among its passes.
        division = {name: begun.get(name, 0) for name in ("micro_batch", "grad_accum")}
        return values | (
            division if prod(division.values()) == self.micro_batch * self.grad_accum else {}
        )

    def inputs(self) -> Inputs:
        inputs: dict[str, Any] = {
            "model": self.model and _download(self.model, is_model=True),
            "adapter": self.adapter and _download(self.adapter, is_model=False),
            "train_data": self.train_data or sample_files(),
            "valid_data": self.valid_data,
            "the stand-in's vocabulary": [] if self.model else sample_files(),
        }
        return {name: given for name, given in inputs.items() if given}

    def is_costly(self, reason: Reason) -> bool:
        # With its checkpoints, the trained adapter is used again.
        same_adapter = reason.kind == "setting" and reason.name in self.reporting
        reused = same_adapter and any(self.folder.glob("checkpoints/step-*"))
        return not reused and super().is_costly(reason)

    def check(self) -> None:
        from nawah_lib.corpus.read import corpus_files
        from nawah_lib.onebit.container import open_gguf

        corpus_files(self.train_data + self.valid_data, self)
        for source in (self.model, self.adapter):
            if source and "://" not in source:
                open_gguf(source)


class ProbeSettings(FinetuneSettings):
    """The probe's parameters, and those of the fine-tune that follows it."""

    stage: ClassVar[str] = "06_lora_probe"
    # A short demonstration, which is enough to see the stand-in's loss fall
    steps: int = Field(10, ge=0, le=10**7, description="Optimiser steps of fine-tuning")
    seq_len: int = Field(128, ge=2, le=2**20, description="Tokens in a sequence")
    eval_steps: int = Field(10, ge=1, description="Steps between held-out losses")
    holdout_tokens: int = Field(
        1024, ge=0, description="About how many tokens to hold out; 0 for none"
    )
    reporting: ClassVar[frozenset[str]] = FinetuneSettings.reporting | {
        *("mode", "target", "text", "context")
    }

    mode: Annotated[Literal["BOTH", "SSM", "ATTENTION"], BeforeValidator(_upper)] = Field(
        "BOTH", description="Which probe: SSM, ATTENTION, or BOTH of those that the model has"
    )
    target: str = Field(
        "", description="The tensor to probe; empty takes the usual one of each mode"
    )
    text: str = Field(PROBE_TEXT, min_length=1, description="What the probe predicts")
    context: int = Field(
        MICRO_BATCH,
        gt=0,
        le=2**20,
        multiple_of=MICRO_BATCH,
        description="Tokens that the probe predicts, a multiple of 8",
    )
