"""The parameters of 01_tokenizer."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from nawah_lib.corpus.options import Corpora, ReadOptions
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.runs.settings import Location, StageSettings
from nawah_lib.tokenizer.lexicon import Alpha, SegmentOptions

MIN_VOCAB_SIZE = 5 + 256  # the special tokens and the bytes
MAX_VOCAB_SIZE = 2_000_000


class TokenizerSettings(StageSettings, ReadOptions, SegmentOptions):
    """What 01_tokenizer learns from, and what it makes."""

    stage: ClassVar[str] = "01_tokenizer"

    corpora: Corpora = {}
    """Language -> its files. Empty means the embedded sample."""
    valid_corpora: Corpora = {}
    """Language -> files to measure fertility on, in place of documents held out of its corpus."""
    vocab_size: int = Field(2048, ge=MIN_VOCAB_SIZE, le=MAX_VOCAB_SIZE)
    max_words: int = Field(100_000_000, ge=1)
    """The most words that each language gives."""
    holdout_words: int = Field(100_000, ge=1)
    """The most words held out of each language."""
    normalize_arabic: bool = False
    alpha: Alpha = 0.0
    tokenizer: Location = ""
    """A tokenizer to use, so that none is trained."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for name in ("alpha", "normalize_arabic"):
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
        from nawah_lib.corpus.read import check_corpora
        from nawah_lib.tokenizer.folder import load_tokenizer, special_tokens

        if self.tokenizer:
            special_tokens(self.tokenizer, load_tokenizer(self.tokenizer))
        if self.alpha:
            from nawah_lib.tokenizer.lexicon import read_lexicon

            read_lexicon(self.segmentation_files())
        check_corpora(self.sources(), self)
        if self.valid_corpora:
            check_corpora(self.valid_corpora, self)
