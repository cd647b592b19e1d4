"""The parameters of 04_pretrain."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from nawah_lib.runs.errors import InputError, Reason
from nawah_lib.runs.settings import Location, Locations, StageSettings, as_list

Positive = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
# These can change the stage's outputs but not the model: of files, only the content counts.
_BESIDE_THE_MODEL = ("tasks", "task_options", "bins", "bin_tokens", "tokenizer_dir", "input tasks")


def _by_language(value: Any) -> Any:
    """Let bins that come without a language be named after their files."""
    if isinstance(value, dict):
        return value
    named = {Path(one).stem: one for one in map(str, as_list(value))}
    if len(named) < len(as_list(value)):
        raise ValueError("two bins have the same name. Give a map from language to paths.")
    return named


class PretrainSettings(StageSettings):
    """What to train, on what, for how long and where. The notebook explains each parameter."""

    stage: ClassVar[str] = "04_pretrain"
    operational: ClassVar[frozenset[str]] = frozenset(
        {"bench", "micro_batch", "grad_accum", "save_steps", "eval_steps"}
        | {"device", "nproc", "compile", "ngram_mapped"}
    )

    bench: Count = 0
    recipe: Literal["fast", "reference"] = "fast"
    seq_len: int = Field(128, ge=4)
    chunks_per_step: Positive = 32
    micro_batch: Count = 0
    grad_accum: Count = 0
    max_steps: Count = 80
    max_minutes: float = Field(0.0, ge=0)
    learning_rate: float | None = Field(None, gt=0)
    warmup_steps: Count | None = None
    hidden_size: int = Field(128, ge=16)
    num_layers: Positive = 8
    ngram_memory: bool = False
    ngram_orders: Annotated[list[Positive], BeforeValidator(as_list)] = Field([2, 3], min_length=1)
    ngram_heads_per_order: Positive = 4
    ngram_table_rows: Positive = 65_536
    ngram_embedding_dim: Positive = 16
    ngram_mapped: bool = False
    holdout_chunks: Count = 32
    share: float | dict[str, float] | None = None
    bins: Annotated[dict[str, Locations], BeforeValidator(_by_language)] = {}
    bin_tokens: dict[str, Count] = {}
    tokenizer_dir: Location = ""
    tasks: Locations | None = None
    task_options: dict[str, Any] = {}
    save_steps: Positive = 250
    eval_steps: Count = 0
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    nproc: Positive = 1
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: Literal["auto"] | bool = "auto"

    @field_validator("share")
    @classmethod
    def _check_share(cls, share: float | dict[str, float] | None) -> Any:
        if isinstance(share, float) and not 0 <= share <= 1:
            raise ValueError(f"{share} is no share. Give a number from 0 to 1.")
        if (
            isinstance(share, dict)
            and share
            and (min(share.values()) < 0 or not any(share.values()))
        ):
            raise ValueError("no weight may be negative, and one must be above 0.")
        return share

    @field_validator("hidden_size")
    @classmethod
    def _check_hidden_size(cls, size: int) -> int:
        if size > 64 and size % 64:
            raise ValueError(
                f"{size} does not divide into heads of 64. Use {round(size / 64) * 64}."
            )
        return size

    @model_validator(mode="after")
    def _check_step(self) -> Self:
        self.micro_batch_size(self.processes)
        return self

    @property
    def processes(self) -> int:
        """The number of processes that train: torchrun's, or else `nproc`."""
        launched = int(os.environ.get("WORLD_SIZE", 1))
        return launched if launched > 1 else self.nproc

    def micro_batch_size(self, processes: int, token_limit: int = 4096) -> int:
        """Return the chunks in a micro-batch: as set, or else the most within `token_limit`."""
        chunks, size, count = self.chunks_per_step, self.micro_batch, self.grad_accum
        if chunks % processes:
            raise InputError(
                f"chunks_per_step {chunks} does not divide among {processes} processes. "
                "Change nproc or chunks_per_step."
            )
        fitting = [n for n in range(1, chunks // processes + 1) if chunks % (n * processes) == 0]
        if not size and not count:
            return max(n for n in fitting if n == 1 or n * self.seq_len <= token_limit)
        # grad_accum may count the micro-batches of the whole step, or those of one process.
        for candidate in fitting:
            counts = (0, chunks // candidate, chunks // candidate // processes)
            if size in (0, candidate) and count in counts:
                return candidate
        given = [f"{n} {v}" for n, v in (("micro_batch", size), ("grad_accum", count)) if v]
        choice = min(fitting, key=lambda n: abs(n - (size or chunks / count)))
        among = f" among {processes} processes" if processes > 1 else ""
        raise InputError(
            f"{' × '.join(given)} does not fit a step of {chunks} chunks (chunks_per_step){among}. "
            f"Try micro_batch {choice} with grad_accum {chunks // choice // processes}."
        )

    def needs(self) -> tuple[str, ...]:
        if self.bench or (self.bins and self.tokenizer_dir):
            return ()
        return ("01_tokenizer",) if self.bins else ("01_tokenizer", "02_bins")

    def check(self) -> None:
        from nawah_lib.stages.pretrain.checks import check_run

        check_run(self)

    def identity(self) -> dict[str, Any]:
        values = super().identity()
        if self.max_minutes:
            del values["max_steps"]
        return values

    def is_costly(self, reason: Reason) -> bool:
        return super().is_costly(reason) and reason.name not in _BESIDE_THE_MODEL

    @staticmethod
    def model_identity(identity: Mapping[str, Any]) -> dict[str, Any]:
        """Keep, of a stage's identity, what decides the model."""
        return {name: value for name, value in identity.items() if name not in _BESIDE_THE_MODEL}
