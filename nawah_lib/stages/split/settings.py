"""The parameters of 03_split."""

from typing import Annotated, ClassVar

from pydantic import Field

from nawah_lib.bins.cuts import NUM_SPLITS_HELP, SplitOptions
from nawah_lib.bins.index import MAX_SHARDS, read_index
from nawah_lib.runs.settings import Location, StageSettings


class SplitSettings(StageSettings, SplitOptions):
    """What 03_split does. With no `input_prefix` it splits each language of 02_bins."""

    stage: ClassVar[str] = "03_split"

    input_prefix: Location = Field(
        "", description="Split PREFIX.bin and PREFIX.idx; empty for each language of 02_bins"
    )
    num_splits: int | None = Field(4, ge=1, description=NUM_SPLITS_HELP)
    cuts: dict[str, Annotated[list[int], Field(max_length=MAX_SHARDS)]] = Field(
        {},
        description="Dataset to the items at which to cut it, in place of num_splits and balance",
    )

    def needs(self) -> tuple[str, ...]:
        return () if self.input_prefix else ("02_bins",)

    def check(self) -> None:
        if self.input_prefix:
            from nawah_lib.bins.tokens import as_prefix

            read_index(as_prefix(self.input_prefix))
