"""The parameters of 07_tables."""

from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field
from tokenizers.normalizers import Normalizer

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
from nawah_lib.stages.tokenizer.settings import (
    CONTROLS_HELP,
    Alpha,
    TokenizerSettings,
    make_normalizer,
)
from nawah_lib.tokenizer.folder import files_of, find_tokenizer, load_tokenizer
from nawah_lib.tokenizer.grid import Variant, find_grid
from nawah_lib.tokenizer.lexicon import read_lexicon
from nawah_lib.tokenizer.segmenters import SegmentOptions

Sizes = Annotated[list[Annotated[int, Field(ge=256)]], BeforeValidator(as_list)]
Alphas = Annotated[list[Alpha], BeforeValidator(as_list)]
FileNamePart = Annotated[str, Field(pattern=r"^\w[\w.+ -]*$", max_length=100)]
Gold = dict[str, Locations]


def _by_language(gold: Any) -> Any:
    if gold and gold != "sample" and not isinstance(gold, Mapping):
        raise ValueError(f"{gold!r} names no language. Write it as {{en: gold.tsv}}.")
    return gold or {}


class TablesSettings(SegmentOptions, StageSettings):
    """Which grid 07_tables trains or reads, and what it measures it on."""

    stage = "07_tables"
    operational = frozenset({"workers"})
    located = frozenset({"dict", "gold", "annotations"})

    dictionary: Location = Field(
        "", alias="dict", description="A dict.txt; empty for that of 01_tokenizer"
    )
    gold: Annotated[Gold | Literal["sample"], BeforeValidator(_by_language)] = Field(
        "sample", description="Language to gold words; {} for none; the sample's are model-labelled"
    )
    vocab_sizes: Annotated[Sizes, AfterValidator(lambda sizes: sorted(set(sizes)))] = Field(
        [1_024, 2_048, 4_096, 8_192], min_length=1, description="Sizes, the 256 bytes included"
    )
    alphas: Annotated[Alphas, AfterValidator(lambda alphas: sorted({0.0, *alphas}))] = Field(
        [tenths / 10 for tenths in range(11)], description="From 0 to 1, in hundredths"
    )
    only: Annotated[int, BeforeValidator(lambda size: size or 0)] = Field(
        0, ge=0, description="Keep this one size; 0 for all"
    )
    workers: int = Field(0, ge=0, description="Cores to use; 0 for all that memory allows")
    prefix: FileNamePart = Field("table", description="What the five tables' names start with")
    corpus_name: FileNamePart = Field("corpus", description="What the grid's folders end with")
    tokenizers_dir: Location = Field("", description="Read the grid here, and train nothing")
    controls: FoldersOrNames = Field([], description=CONTROLS_HELP)
    examples: Annotated[list[str], BeforeValidator(as_list)] = Field(
        [], description="Words to show as tokens; empty for a few Arabic and English ones"
    )

    @classmethod
    def _read(cls, namespace: MutableMapping[str, Any]) -> Self:
        """Keep a notebook's `dict` as `_dict`, where it does not hide the builtin."""
        if "_dict" in namespace:
            namespace.setdefault("dict", namespace["_dict"])
        try:
            return super()._read(namespace)
        finally:
            if "dict" in namespace:
                namespace["_dict"] = namespace.pop("dict")

    @property
    def sizes(self) -> list[int]:
        """The sizes to work on."""
        return [self.only] if self.only else self.vocab_sizes

    @property
    def variants(self) -> list[Variant]:
        """The tokenizers of one size: aligned, then inverted, each by alpha."""
        return [Variant(way, alpha) for way in (False, True) for alpha in self.alphas]

    @property
    def dictionary_path(self) -> str:
        """The dictionary that was named, or else that of 01_tokenizer."""
        return self.dictionary or str(Path(self.run_dir) / TokenizerSettings.stage / "dict.txt")

    def _counted_with(self) -> Mapping[str, Any]:
        """Return the settings of the 01_tokenizer that wrote the dictionary, if one did."""
        path = Path(self.dictionary_path)
        # Someone else's folder may have a manifest.json too.
        is_ours = path.name == "dict.txt" and path.with_name("corpora.json").is_file()
        made = read_manifest(path.parent) if is_ours else None
        return made.settings | TokenizerSettings.made_with(made) if made else {}

    def resolved(self) -> dict[str, Any]:
        made = self._counted_with()
        return {
            "dict.split_pattern": made.get("split_pattern", ""),
            "dict.normalize_arabic": made.get("normalize_arabic", False),
            "dict.normal_form": made.get("normal_form", "lossless"),
        }

    @property
    def normalizer(self) -> Normalizer | None:
        """What was done to the text before the dictionary was counted."""
        made = self.resolved()
        return make_normalizer(made["dict.normal_form"], made["dict.normalize_arabic"])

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
