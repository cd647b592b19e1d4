"""The parameters of 01_tokenizer."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from nawah_lib.corpus.options import Corpora, ReadOptions
from nawah_lib.corpus.read import check_corpora
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.runs.files import portable, resolve
from nawah_lib.runs.settings import (
    FolderOrName,
    FoldersOrNames,
    Locations,
    Settings,
    StageSettings,
    as_list,
)
from nawah_lib.tokenizer import bpe
from nawah_lib.tokenizer.aligned import hundredths
from nawah_lib.tokenizer.folder import find_tokenizer, load_tokenizer, special_tokens
from nawah_lib.tokenizer.lexicon import read_lexicon

MIN_VOCAB_SIZE = 5 + 256  # the special tokens and the bytes
MAX_VOCAB_SIZE = 2_000_000
MORFESSOR, SUPERVISED = "morfessor", "supervised"
CONTROLS_HELP = "Other tokenizers to score beside ours, by their folders or Hub names"

Alpha = Annotated[float, AfterValidator(lambda alpha: hundredths(alpha) / 100)]


def _files(value: Any) -> Any:
    """Let language -> files stand for all the files, since a word shows its language itself."""
    if isinstance(value, Mapping):
        return [file for files in value.values() for file in as_list(files)]
    return value


def _segmentation(value: Any) -> str | list[str]:
    names = [str(name) for name in as_list(_files(value))]
    if (lower := [name.lower() for name in names] or [MORFESSOR]) in ([MORFESSOR], [SUPERVISED]):
        return lower[0]
    return [resolve(name) for name in names]


def _stored(value: str | list[str]) -> str | list[str]:
    return value if isinstance(value, str) else [portable(name) for name in value]


def _split_pattern(pattern: str) -> str:
    """Return the pattern that will cut the text, or "" for o200k, so that each has one record."""
    pattern = pattern or bpe.SPLIT_PATTERN
    try:
        bpe.pre_tokenizer(pattern)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(
            f"{pattern!r} is not a regular expression ({error}). Mend it, or leave it empty."
        ) from None
    return "" if pattern == bpe.O200K_PATTERN else pattern


class SegmentOptions(Settings):
    """Which segmenter to use."""

    segmentation: Annotated[
        str | list[str],
        BeforeValidator(_segmentation),
        PlainSerializer(_stored, when_used="json"),
    ] = Field(
        MORFESSOR,
        description="morfessor, supervised, or lexicon files: a word, a tab and its morphs a line",
    )
    annotations: Annotated[Locations, BeforeValidator(_files)] = Field(
        [], description="Lexicon files that teach Morfessor, or the supervised segmenter"
    )
    morfessor_types: int = Field(
        50_000,
        ge=1,
        description="How many of each script's most frequent words Morfessor learns from",
    )
    encoding: Annotated[str, AfterValidator(lambda name: ReadOptions(encoding=name).encoding)] = (
        Field("auto", description=ReadOptions.model_fields["encoding"].description)
    )

    @property
    def learns_segmentation(self) -> bool:
        """Whether a model cuts the words, so that they need not be listed."""
        return isinstance(self.segmentation, str)

    @model_validator(mode="after")
    def _check_annotations(self) -> Self:
        if self.segmentation == SUPERVISED and not self.annotations:
            raise ValueError(
                "segmentation is supervised, which learns from annotations alone. "
                "Name lexicon files in annotations, or set segmentation to morfessor."
            )
        if self.annotations and not self.learns_segmentation:
            raise ValueError(
                "annotations teach Morfessor, but segmentation names a lexicon. "
                "Set segmentation to morfessor, or list the annotations among its files."
            )
        return self

    def segmentation_files(self) -> list[str]:
        """Return the files whose words steer the training: the lexicons, or the annotations."""
        return self.annotations if isinstance(self.segmentation, str) else self.segmentation


class TokenizerSettings(StageSettings, ReadOptions, SegmentOptions):
    """What 01_tokenizer learns from, and what it makes."""

    stage: ClassVar[str] = "01_tokenizer"

    corpora: Corpora = Field(
        {}, description="Language to paths, globs or addresses; empty for the embedded sample"
    )
    valid_corpora: Corpora = Field(
        {}, description="Language to files for measuring fertility; empty to hold documents out"
    )
    vocab_size: int = Field(
        2048,
        ge=MIN_VOCAB_SIZE,
        le=MAX_VOCAB_SIZE,
        description="Entries, the 5 special tokens and the 256 bytes among them",
    )
    max_words: int = Field(100_000_000, ge=1, description="The most words that each language gives")
    holdout_words: int = Field(
        100_000, ge=1, description="The most words held out of each language, and never above 5%"
    )
    normalize_arabic: bool = Field(
        False, description="Apply NFKC and drop vowel marks, tatweel and direction marks"
    )
    split_pattern: Annotated[str, AfterValidator(_split_pattern)] = Field(
        "", description="The regular expression that cuts pre-tokens; empty for tiktoken's o200k"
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
        for name in ("alpha", "normalize_arabic", "split_pattern"):
            if self.tokenizer and getattr(self, name):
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

    def check(self) -> None:
        if self.tokenizer:
            special_tokens(folder := find_tokenizer(self.tokenizer), load_tokenizer(folder))
        for name in self.controls:
            load_tokenizer(find_tokenizer(name))
        if self.alpha:
            read_lexicon(self.segmentation_files(), self.encoding)
        check_corpora(self.sources(), self)
        if self.valid_corpora:
            check_corpora(self.valid_corpora, self)
