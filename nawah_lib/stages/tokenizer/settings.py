"""The parameters of 01_tokenizer."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator
from tokenizers.normalizers import Normalizer

from nawah_lib.corpus.formats import corpus_files
from nawah_lib.corpus.options import Corpora, ReadOptions
from nawah_lib.corpus.read import check_corpora, first_documents
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.runs.identity import differences
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.settings import FolderOrName, FoldersOrNames, Inputs
from nawah_lib.stages.corpus import CorpusSettings
from nawah_lib.stages.defaults import ChangedDefaults, Default
from nawah_lib.tokenizer import bpe
from nawah_lib.tokenizer.aligned import hundredths
from nawah_lib.tokenizer.folder import files_of, find_tokenizer, load_tokenizer, special_tokens
from nawah_lib.tokenizer.lexicon import read_lexicon
from nawah_lib.tokenizer.normal_form import arabic_normalizer, standard_normalizer
from nawah_lib.tokenizer.segmenters import SegmentOptions

CONTROLS_HELP = "Other tokenizers to score beside ours, by their folders or Hub names"

Alpha = Annotated[float, AfterValidator(lambda alpha: hundredths(alpha) / 100)]


def make_normalizer(normal_form: str, normalize_arabic: bool) -> Normalizer | None:
    """Return the normaliser that these two parameters mean."""
    if normal_form == "standard":
        return standard_normalizer()
    return arabic_normalizer() if normalize_arabic else None


def _split_pattern(pattern: str) -> str:
    """Return the pattern that will split the text, or "" for o200k, so that each has one record."""
    try:
        bpe.pre_tokenizer(pattern)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"{pattern!r} is not a regular expression ({error}). Fix it.") from None
    return "" if pattern == bpe.SPLIT_PATTERN else pattern


class TokenizerSettings(CorpusSettings, ChangedDefaults, ReadOptions, SegmentOptions):
    """What 01_tokenizer learns from, and what it makes."""

    stage: ClassVar[str] = "01_tokenizer"
    located = frozenset({"corpora", "valid_corpora", "tokenizer", "annotations"})
    changed: ClassVar[dict[str, Default]] = {
        "normal_form": Default("standard", "lossless"),
        "sampling": Default("spread", "start"),
    }

    corpora: Corpora = Field(
        {}, description="Language to paths, globs or addresses; empty for the embedded sample"
    )
    valid_corpora: Corpora = Field(
        {}, description="Language to files for measuring fertility; empty to hold documents out"
    )
    vocab_size: int = Field(
        2048, ge=261, le=2_000_000, description="Entries, with the 5 special tokens and 256 bytes"
    )
    max_words: int = Field(100_000_000, ge=1, description="The most words that each language gives")
    sampling: Literal["auto", "spread", "start"] = Field(
        "auto", description="spread samples local files throughout, as auto does; or start"
    )
    holdout_words: int = Field(
        100_000, ge=1, description="The most words held out of each language, and never above 5%"
    )
    normal_form: Literal["auto", "standard", "lossless"] = Field(
        "auto", description="standard gives the same words the same ids, as auto does; or lossless"
    )
    normalize_arabic: bool = Field(
        False, description="Apply NFKC and drop marks and tatweel even if normal_form is lossless"
    )
    split_pattern: Annotated[str, AfterValidator(_split_pattern)] = Field(
        "", description="The regular expression that finds pre-tokens; empty for tiktoken's o200k"
    )
    alpha: Alpha = Field(
        0.0, description="From 0 to 1, how strongly merges follow the segmentation's boundaries"
    )
    tokenizer: FolderOrName = Field(
        "", description="A tokenizer to use, by its folder or Hub name, so that none is trained"
    )
    controls: FoldersOrNames = Field([], description=CONTROLS_HELP)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for name in ("alpha", "normal_form", "normalize_arabic", "split_pattern"):
            if self.tokenizer and getattr(self, name) not in (0, "", "auto", "lossless"):
                raise ValueError(
                    f"{name} shapes a new tokenizer, but `tokenizer` names one to use as it is. "
                    "Set only one of the two."
                )
        if stray := [language for language in self.valid_corpora if language not in self.sources()]:
            raise ValueError(
                f"valid_corpora names the language {stray[0]!r}, which corpora does not. "
                f"Choose from: {', '.join(self.sources())}."
            )
        return self

    def sources(self) -> dict[str, list[str]]:
        """Return language -> the files to learn from."""
        return self.corpora or sample_corpora()

    @property
    def source_options(self) -> ReadOptions:
        """How `sources` are read. The user's options do not describe the sample's files."""
        return self if self.corpora else ReadOptions()

    @property
    def normalizer(self) -> Normalizer | None:
        """What a new tokenizer does to a text first."""
        return make_normalizer(self.resolved()["normal_form"], self.normalize_arabic)

    def resolved(self) -> dict[str, Any]:
        """`auto` keeps the ids of the run's tokenizer, until a parameter asks for another one."""
        values = super().resolved()
        if made := read_manifest(self.folder):
            changes = differences(self.identity_of(made.settings), self.identity(), self.located)
            if all(change.name == "controls" for change in changes):
                kept = [one for one in self._unset() if made.settings.get(one, "auto") == "auto"]
                values |= {name: self.made_with(made)[name] for name in kept}
        # A given tokenizer is used as it is.
        return values | {"normal_form": "lossless"} if self.tokenizer else values

    def stored_resolved(self, manifest: Manifest) -> dict[str, Any]:
        return self.made_with(manifest)  # So that a rebuild says that the form changes too

    def inputs(self) -> Inputs:
        optional = {
            "tokenizer": files_of([self.tokenizer] if self.tokenizer else []),
            "controls": files_of(self.controls),
        }
        return {
            **{f"corpus {language}": files for language, files in self.sources().items()},
            **{f"valid {language}": files for language, files in self.valid_corpora.items()},
            **{name: files for name, files in optional.items() if files},
            **({"segmentation": self.segmentation_files()} if self.alpha else {}),
        }

    def check(self) -> None:
        if self.tokenizer:
            special_tokens(folder := find_tokenizer(self.tokenizer), load_tokenizer(folder))
        for name in self.controls:
            load_tokenizer(find_tokenizer(name))
        if self.alpha:
            read_lexicon(self.segmentation_files(), self.encoding)
        check_corpora(self.sources(), self.source_options)
        for patterns in self.valid_corpora.values():
            first_documents(corpus_files(patterns, self, "held-out"), self.for_splits("held-out"))
