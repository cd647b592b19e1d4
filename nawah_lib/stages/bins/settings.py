"""The parameters of 02_bins."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from nawah_lib.corpus.formats import matches
from nawah_lib.corpus.options import MIB, Corpora, Encoding, ReadOptions
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import project_root, relative_to
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.settings import Inputs, Locations
from nawah_lib.stages.corpus import CorpusSettings
from nawah_lib.stages.defaults import ChangedDefaults, Default

TOKENIZER_STAGE = "01_tokenizer"


class BinsSettings(CorpusSettings, ChangedDefaults):
    """What to encode, and on which machines. An empty or zero reading option means 01's."""

    stage: ClassVar[str] = "02_bins"
    # Nothing here is random, so the seed is among them.
    operational: ClassVar[frozenset[str]] = frozenset(
        {"workers", "executor", "ray_address", "seed"}
    )
    located: ClassVar[frozenset[str]] = frozenset({"corpora", "exclude"})
    changed: ClassVar[dict[str, Default]] = {
        "sampling": Default("spread", "start"),
        "deduplicate": Default(True, False),
    }

    corpora: Corpora = Field({}, description="Language to its files; empty takes 01's")
    text_key: str = Field("", description="The field or column of the text; empty takes 01's")
    encoding: Encoding = Field("", description="Such as windows-1256; empty takes 01's")
    file_format: str = Field("", description="auto, or such as jsonl or csv; empty takes 01's")
    text_unit: str = Field("", description="line, block or file, in plain text; empty takes 01's")
    on_error: str = Field("", description="At a broken record, fail or skip; empty takes 01's")
    max_document_mb: float = Field(0.0, ge=0, description="A document's most MiB; 0 takes 01's")
    max_tokens: int = Field(0, ge=0, lt=2**62, description="Tokens of each language; 0 takes all")
    sampling: Literal["auto", "spread", "start"] = Field(
        "auto", description="Take max_tokens spread over local files (auto), or from their start"
    )
    deduplicate: bool | None = Field(
        None, description="Keep only the first copy of a document; None means True"
    )
    exclude: Locations = Field([], description="Files of text that no document may hold")
    exclude_encoding: Encoding = Field("", description="Of exclude, unless UTF-8 or UTF-16")
    encoder: Literal["auto", "tokenizers"] = Field(
        "auto", description="auto uses gigatoken where it matches tokenizers; or tokenizers"
    )
    workers: int = Field(0, ge=0, le=4096, description="Partitions at a time; 0 goes by the cores")
    executor: Literal["local", "ray"] = Field("local", description="local, or ray for a cluster")
    ray_address: str = Field("", description="auto or HOST:PORT; empty starts Ray on this machine")
    piece_mb: float = Field(4.0, ge=0.001, le=256, description="MiB of text in one saved piece")

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _read_count(cls, value: Any) -> Any:
        # YAML reads 5e9 and 2.5e9 as text.
        is_power = isinstance(value, str) and "e" in value.lower() and value[:1].isdigit()
        return 0 if value is None else float(value) if is_power else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_tokens == 1:
            raise ValueError(
                "Parameter max_tokens: give at least 2, for BOS and EOS, or 0 for all."
            )
        ReadOptions(**self.own_read_options())
        return self

    def own_read_options(self) -> dict[str, Any]:
        """Return the reading options that are set here, and so not taken from 01."""
        return {name: value for name in ReadOptions.names() if (value := getattr(self, name))}

    def encode_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `encode_corpora` that these settings mean."""
        return {
            "max_tokens": self.max_tokens,
            "spread": self.resolved()["sampling"] == "spread",
            "deduplicate": self.resolved()["deduplicate"],
            "fast": self.encoder == "auto",
            "piece_bytes": int(self.piece_mb * MIB),
            "workers": self.workers,
            "ray_address": self.ray_address if self.executor == "ray" else None,
        }

    def reading(self) -> tuple[Corpora, ReadOptions]:
        """Return what is read and how: these settings' values, and 01's where they have none."""
        if not (upstream := read_manifest(Path(self.run_dir) / TOKENIZER_STAGE)):
            raise InputError(f"{self.run_dir}: it has no tokenizer. Run {TOKENIZER_STAGE} first.")
        with relative_to(project_root()):
            theirs = BinsSettings(corpora=upstream.settings.get("corpora")).corpora
        corpora = self.corpora or theirs
        # With the sample, 01's options describe its other files.
        inherited = ReadOptions.names() if corpora else ()
        options = {name: value for name, value in upstream.settings.items() if name in inherited}
        return corpora or sample_corpora(), ReadOptions(**options | self.own_read_options())

    def inputs(self) -> Inputs:
        tokenizer = tokenizer_folder(self)
        return {
            "tokenizer": tokenizer,
            **{f"corpus {language}": one for language, one in self.reading()[0].items()},
            "list of corpora": tokenizer.parent / "corpora.json",  # What unset values default to
            **({"exclude": self.exclude} if self.exclude else {}),
        }

    def needs(self) -> tuple[str, ...]:
        return (TOKENIZER_STAGE,)

    def check(self) -> None:
        if self.executor == "ray" and find_spec("ray") is None:
            raise InputError("executor is ray, but Ray is missing. Install the extra named ray.")
        for patterns in [*self.corpora.values(), self.exclude]:
            list(matches(patterns))  # It refuses a pattern that names no file.


def tokenizer_folder(settings: BinsSettings) -> Path:
    """Return the folder of the tokenizer that this run encodes with."""
    return Path(settings.run_dir) / TOKENIZER_STAGE / "tokenizer"
