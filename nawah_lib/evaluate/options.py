"""The options that say how a task's files are read."""

from typing import Literal

from pydantic import Field

from nawah_lib.corpus.options import Encoding, FileFormat, GivenOptions
from nawah_lib.runs.settings import Settings

# How R, spreadsheets, databases and pandas write an empty cell. Each might also be a label.
GAP_WORDS = {"NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan", "\\N"}
GAP_WORDS |= {"#N/A N/A", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}


class TaskOptions(Settings):
    """Where `auto` leaves two readings of a file, the reader stops and names one of these."""

    text_key: str = Field("", description="The text's column: a name, or with no header a number")
    pair_key: str = Field("", description="The column of a pair's second text, likewise")
    label_key: str = Field("", description="The label's column; or columns of 0 and 1, as a,b,c")
    group_key: str = Field(
        "", description="A column such as a template or an author, whose rows stay in one split"
    )
    label_separator: str = Field(
        "auto", min_length=1, description="What divides a text's several labels: a mark, or none"
    )
    label_match: Literal["auto", "exact", "loose"] = Field(
        "auto", description="exact keeps IT and it, or 007 and 7, apart; loose merges them"
    )
    gaps: str = Field("auto", description="Words that mean an empty cell, as NA,null; or empty")
    encoding: Encoding = Field("auto", description="Of task files that are not UTF-8 or UTF-16")
    file_format: Literal[FileFormat, "conll"] = Field("auto", description="Overrides the extension")

    @property
    def gap_words(self) -> set[str]:
        """The words that are declared to mean an empty cell."""
        return {word.strip() for word in self.gaps.split(",")} - {"auto", "empty"}

    @property
    def doubtful_words(self) -> set[str]:
        """The words that may be labels or gaps. With `empty` among `gaps`, they are labels."""
        declared = {word.strip() for word in self.gaps.split(",")}
        return set() if "empty" in declared else GAP_WORDS - declared

    def for_tables(self) -> GivenOptions:
        """Return the options of the shared reader."""
        declared = self.file_format.replace("conll", "auto")
        return GivenOptions.of(encoding=self.encoding, file_format=declared, text_key=self.text_key)
