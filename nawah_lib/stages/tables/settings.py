"""The parameters of 07_tables."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from nawah_lib.corpus.sample import sample_gold
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import expand
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.settings import (
    FoldersOrNames,
    Inputs,
    Location,
    Locations,
    StageSettings,
    as_list,
)
from nawah_lib.stages.tokenizer.settings import CONTROLS_HELP, Alpha, TokenizerSettings
from nawah_lib.tokenizer.aligned import hundredths
from nawah_lib.tokenizer.folder import files_of, find_tokenizer, load_tokenizer
from nawah_lib.tokenizer.grid import GRID_SIZES, Variant, find_grid
from nawah_lib.tokenizer.lexicon import read_lexicon
from nawah_lib.tokenizer.segmenters import SegmentOptions


def _file_name_part(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+ -]{0,99}", text):
        raise ValueError(f"{text!r} goes into file names, so use letters, digits, '_' and '-'.")
    return text


Size = Annotated[int, Field(ge=256)]
FileNamePart = Annotated[str, AfterValidator(_file_name_part)]
Gold = dict[str, Locations]


class TablesSettings(SegmentOptions, StageSettings):
    """Which grid 07_tables trains or reads, and what it measures it on."""

    stage = "07_tables"
    operational = frozenset({"workers"})
    located = frozenset({"dict", "gold", "annotations"})

    dictionary: Location = Field(
        "", alias="dict", description="A dict.txt; empty for that of 01_tokenizer"
    )
    gold: Gold | Literal["sample"] = Field(
        "sample",
        description="Language to gold words; {} for none; the sample has model-labelled ones",
    )
    vocab_sizes: Annotated[list[Size], BeforeValidator(as_list), Field(min_length=1)] = Field(
        [1_024, 2_048, 4_096, 8_192], description="The sizes to train, the 256 bytes included"
    )
    alphas: Annotated[list[Alpha], BeforeValidator(as_list), Field(min_length=1)] = Field(
        [tenths / 10 for tenths in range(11)], description="From 0 to 1, in hundredths"
    )
    only: Annotated[int, BeforeValidator(lambda size: size or 0)] = Field(
        0, description="Keep this one size; 0 for all"
    )
    workers: int = Field(0, ge=0, description="Cores to use; 0 for all that memory allows")
    prefix: FileNamePart = Field("table", description="What the five tables' names start with")
    corpus_name: FileNamePart = Field(
        "corpus", description="The last part of the tokenizer folders' names"
    )
    tokenizers_dir: Location = Field(
        "", description="Read the grid's folders here, and train nothing"
    )
    controls: FoldersOrNames = Field([], description=CONTROLS_HELP)
    examples: Annotated[list[str], BeforeValidator(as_list)] = Field(
        [], description="Words to show as tokens; empty for a few Arabic and English ones"
    )

    @field_validator("gold", mode="before")
    @classmethod
    def _gold_by_language(cls, gold: Any) -> Any:
        if gold and gold != "sample" and not isinstance(gold, Mapping):
            raise ValueError(
                f"{gold!r} names no language. Give language -> file, such as "
                "{en: gold.tsv}; or 'sample'; or {} for none."
            )
        return gold or {}

    @field_validator("vocab_sizes")
    @classmethod
    def _in_order(cls, sizes: list[int]) -> list[int]:
        return sorted(set(sizes))

    @field_validator("alphas")
    @classmethod
    def _with_the_reference(cls, alphas: list[float]) -> list[float]:
        return sorted({0.0, *alphas})

    @model_validator(mode="after")
    def _only_is_a_size(self) -> Self:
        if self.only and self.only not in (known := sorted({*self.vocab_sizes, *GRID_SIZES})):
            raise ValueError(
                f"Parameter only is {self.only}, which is none of the sizes {known}. "
                "Choose one of them, or add it to vocab_sizes."
            )
        return self

    @property
    def sizes(self) -> list[int]:
        """The sizes to work on."""
        return [self.only] if self.only else self.vocab_sizes

    @property
    def variants(self) -> list[Variant]:
        """The tokenizers of one size: aligned, then inverted, each by alpha."""
        return [Variant(way, hundredths(alpha)) for way in (False, True) for alpha in self.alphas]

    @property
    def dictionary_path(self) -> str:
        """The dictionary that was named, or else that of 01_tokenizer."""
        return self.dictionary or str(Path(self.run_dir) / TokenizerSettings.stage / "dict.txt")

    def _counted_with(self) -> Mapping[str, Any]:
        """Return the settings of the 01_tokenizer that wrote the dictionary, if one did."""
        path = Path(self.dictionary_path)
        # Someone else's folder may have a manifest.json too.
        is_ours = path.name == "dict.txt" and path.with_name("corpora.json").is_file()
        return made.settings if is_ours and (made := read_manifest(path.parent)) else {}

    def resolved(self) -> dict[str, Any]:
        made = self._counted_with()
        return {
            "dict.split_pattern": made.get("split_pattern", ""),
            "dict.normalize_arabic": made.get("normalize_arabic", False),
        }

    @property
    def gold_files(self) -> Gold:
        """Language -> its files of gold words. The sample's serve its own dictionary alone."""
        if self.gold != "sample":
            return {language: files for language, files in self.gold.items() if files}
        if self._counted_with().get("corpora", self.dictionary):
            return {}
        return {language: [path] for language, path in sample_gold().items()}

    def needs(self) -> tuple[str, ...]:
        return () if self.dictionary else (TokenizerSettings.stage,)

    def inputs(self) -> Inputs:
        inputs = {
            "dict": self.dictionary_path,
            "segmentation": self.segmentation_files(),
            "tokenizers_dir": self.tokenizers_dir and f"{self.tokenizers_dir}/tokenizer_gpt2_*",
            "controls": files_of(self.controls),
            **{f"gold {language}": files for language, files in self.gold_files.items()},
        }
        return {name: given for name, given in inputs.items() if given}

    def check(self) -> None:
        if self.dictionary and expand(self.dictionary) != [self.dictionary]:
            raise InputError(f"{self.dictionary}: no such file. Set dict to one dict.txt.")
        for files in (self.segmentation_files(), *self.gold_files.values()):
            read_lexicon(files, self.encoding)
        for name in self.controls:
            load_tokenizer(find_tokenizer(name))
        if self.tokenizers_dir:
            find_grid(Path(self.tokenizers_dir), self.sizes, self.variants, self.corpus_name)
