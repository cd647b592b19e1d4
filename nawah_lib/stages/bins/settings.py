"""The parameters of 02_bins."""

from importlib.util import find_spec
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from nawah_lib.corpus.options import Corpora, ReadOptions
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.settings import StageSettings

TOKENIZER_STAGE = "01_tokenizer"


class BinsSettings(StageSettings):
    """What to encode, and on which machines. An empty or zero reading option means 01's."""

    stage: ClassVar[str] = "02_bins"
    # Nothing here is random, so the seed is among them.
    operational: ClassVar[frozenset[str]] = frozenset(
        {"workers", "executor", "ray_address", "seed"}
    )

    corpora: Corpora = {}
    text_key: str = ""
    encoding: str = ""
    file_format: str = ""
    text_unit: str = ""
    on_error: str = ""
    max_document_mb: float = Field(0.0, ge=0)
    max_tokens: int = Field(0, ge=0, lt=2**62)
    deduplicate: bool = False
    encoder: Literal["auto", "tokenizers"] = "auto"
    workers: int = Field(0, ge=0, le=4096)
    executor: Literal["local", "ray"] = "local"
    ray_address: str = ""
    piece_mb: float = Field(4.0, ge=0.001, le=256)

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _read_count(cls, value: Any) -> Any:
        # YAML reads 5e9 as text.
        is_power = isinstance(value, str) and value.lower().replace("e", "", 1).isdigit()
        return 0 if value is None else float(value) if is_power else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_tokens == 1:
            raise ValueError(
                "Parameter max_tokens is 1, but a document has BOS and EOS. "
                "Give at least 2, or 0 for the whole corpus."
            )
        ReadOptions(**self.own_read_options())
        return self

    def own_read_options(self) -> dict[str, Any]:
        """Return the reading options that are set here, and so not taken from 01."""
        return {name: value for name in ReadOptions.names() if (value := getattr(self, name))}

    def needs(self) -> tuple[str, ...]:
        return (TOKENIZER_STAGE,)

    def check(self) -> None:
        if self.executor == "ray" and find_spec("ray") is None:
            raise InputError(
                "executor is ray, but Ray is not installed. "
                "Install the extra named ray (pip install ray), or set executor to local."
            )
        if self.corpora:
            from nawah_lib.corpus.read import corpus_files

            for patterns in self.corpora.values():
                corpus_files(patterns)
