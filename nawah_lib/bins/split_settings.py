"""The parameters of 03_split, and those that `nawah split` shares with it."""

from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from nawah_lib.runs.settings import Location, Settings, StageSettings


class SplitOptions(Settings):
    """Where a dataset is cut, and what its shards are called."""

    output_prefix: str = ""
    num_splits: int | None = Field(None, ge=1)
    max_split_size_gb: float = Field(40.0, gt=0)
    split_by_documents: bool = False
    balance: bool = False
    multimodal: bool = False

    @field_validator("output_prefix")
    @classmethod
    def _is_a_file_name(cls, name: str) -> str:
        if name.startswith(".") or set(name) & set("/\\\0") or len(name.encode()) > 200:
            raise ValueError(
                f"{name!r} cannot start a shard's name. Give a short name with no folder and no "
                "leading dot, such as 'split'."
            )
        return name

    @field_validator("num_splits", mode="before")
    @classmethod
    def _is_no_flag(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError(f"{value} is no number. Give one, or None to split by size alone.")
        return None if value in ("None", "null", "") else value

    @model_validator(mode="after")
    def _balance_needs_a_number(self) -> Self:
        if self.balance and not self.num_splits:
            raise ValueError("balance makes exactly num_splits shards. Give num_splits too.")
        return self


class SplitSettings(StageSettings, SplitOptions):
    """What 03_split does. With no `input_prefix` it splits each language of 02_bins."""

    stage: ClassVar[str] = "03_split"

    input_prefix: Location = ""
    num_splits: int | None = Field(4, ge=1)

    def needs(self) -> tuple[str, ...]:
        return () if self.input_prefix else ("02_bins",)

    def check(self) -> None:
        if self.input_prefix:
            from nawah_lib.bins.index import read_index
            from nawah_lib.bins.tokens import as_prefix

            read_index(as_prefix(self.input_prefix))
