"""The options that say how a task's files are read."""

from typing import Literal

from pydantic import Field

from nawah_lib.corpus.options import Encoding, GivenOptions
from nawah_lib.runs.settings import Settings

# How R, spreadsheets, databases and pandas write an empty cell. Each might also be a label.
GAP_WORDS = {"NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan", "\\N"}
GAP_WORDS |= {"#N/A N/A", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}


class TaskOptions(Settings):
    """Where `auto` leaves two readings of a file, the reader stops and names one of these."""

    text_key: str = Field(
        "", description="The text's column: its name, or its number if there is no header"
    )
    pair_key: str = Field("", description="The column of a pair's second text, likewise")
    label_key: str = Field(
        "", description="The label's column, likewise; or columns of 0 and 1, with commas between"
    )
    label_separator: str = Field(
        "auto", min_length=1, description="What divides a text's several labels: a mark, or none"
    )
    label_match: Literal["auto", "exact", "loose"] = Field(
        "auto",
        description="Labels that differ only in case or leading zeros: exact keeps them apart, "
        "and loose merges them",
    )
    gaps: str = Field(
        "auto",
        min_length=1,
        description="Words that mean an empty cell, such as NA,null; empty if no word does",
    )
    encoding: Encoding = Field("auto", description="Of task files that are not UTF-8 or UTF-16")
    file_format: Literal[
        "auto", "jsonl", "json", "parquet", "arrow", "csv", "tsv", "conll", "text"
    ] = Field(
        "auto",
        description="Of files whose extension is missing or misleads",
    )

    @property
    def gap_words(self) -> set[str]:
        """The words that are declared to mean an empty cell."""
        return (
            set() if self.gaps in ("auto", "empty") else set(map(str.strip, self.gaps.split(",")))
        )

    def for_tables(self) -> GivenOptions:
        """Return the options of the shared reader."""
        file_format = "auto" if self.file_format == "conll" else self.file_format
        return GivenOptions.of(
            encoding=self.encoding, file_format=file_format, text_key=self.text_key
        )
