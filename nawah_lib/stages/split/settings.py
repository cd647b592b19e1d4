"""The parameters of 03_split."""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from nawah_lib.bins.cuts import MAX_SHARDS, NUM_SPLITS_HELP, SplitOptions
from nawah_lib.bins.index import read_index
from nawah_lib.bins.names import as_prefix
from nawah_lib.bins.records import dataset_files
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.settings import Inputs, Location
from nawah_lib.stages.defaults import ChangedDefaults, Default

BINS_STAGE = "02_bins"


class SplitSettings(ChangedDefaults, SplitOptions):
    """What 03_split does. With no `input_prefix` it splits each language of 02_bins."""

    stage: ClassVar[str] = "03_split"
    changed: ClassVar[dict[str, Default]] = {"split_by_documents": Default(True, False)}

    input_prefix: Location = Field(
        "", description="Split PREFIX.bin and PREFIX.idx; empty for each language of 02_bins"
    )
    num_splits: int | None = Field(4, ge=1, description=NUM_SPLITS_HELP)
    split_by_documents: bool | None = Field(  # type: ignore[assignment]
        None, description="The items are whole documents, not sequences; None means True"
    )
    cuts: dict[str, Annotated[list[int], Field(max_length=MAX_SHARDS)]] = Field(
        {},
        description="Dataset to the items at which to cut it, in place of num_splits and balance",
    )

    @property
    def by_documents(self) -> bool:
        """Whether the items are documents."""
        return self.resolved()["split_by_documents"]

    def source_prefixes(self) -> dict[str, Path]:
        """Return what the shards' names start with -> the prefix of the dataset to split."""
        if self.input_prefix:
            return {self.output_prefix or "split": as_prefix(self.input_prefix)}
        folder = Path(self.run_dir) / BINS_STAGE
        if not (bins := read_manifest(folder)):
            raise InputError(f"{folder}: no finished bins. Run 02_bins, or give input_prefix.")
        lead = f"{self.output_prefix}_" if self.output_prefix else ""
        languages = [name.removesuffix(".idx") for name in bins.outputs if name.endswith(".idx")]
        return {lead + language: folder / language for language in languages}

    def inputs(self) -> Inputs:
        files = {f"bins {name}": dataset_files(one) for name, one in self.source_prefixes().items()}
        if not self.input_prefix:  # A language that is added to 02_bins is a change too.
            files["languages"] = [Path(self.run_dir) / BINS_STAGE / "*.idx"]
        return files

    def needs(self) -> tuple[str, ...]:
        return () if self.input_prefix else (BINS_STAGE,)

    def check(self) -> None:
        if self.input_prefix:
            read_index(as_prefix(self.input_prefix))
