"""The parameters that say which files make a corpus, and how they are read."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from nawah_lib.runs.settings import Locations, Settings

MIB = 1 << 20


def _as_map(value: Any) -> Any:
    if value is None or value == "":
        return {}
    if not isinstance(value, dict):
        raise ValueError(
            f"it must map each language to its files, such as {{ar: ar.jsonl}}, not be {value!r}."
        )
    if any(isinstance(name, bool) for name in value):
        raise ValueError("YAML reads a language named no as False. Put the name in quotes.")
    return value


def _check_languages(corpora: dict[str, list[str]]) -> dict[str, list[str]]:
    # A language's name becomes a file's name, on file systems that may ignore case.
    taken = {"manifest": "manifest.json", "metrics": "metrics.json"}
    for name, patterns in corpora.items():
        if not re.fullmatch(r'(?![.\s])[^/\\:*?"<>|\x00-\x1f]+(?<![.\s])', name):
            raise ValueError(
                f"the language {name!r} cannot name a file. Use letters, digits, - and _."
            )
        if len(name.encode(errors="replace")) > 200:
            raise ValueError(f"the language {name[:20]!r}... has too long a name. Shorten it.")
        if name.casefold() in taken:
            raise ValueError(
                f"the files of {name!r} would clash with {taken[name.casefold()]}. Rename it."
            )
        if not patterns or not all(patterns):
            raise ValueError(f"the language {name!r} names no file. Give a path, folder or glob.")
        taken[name.casefold()] = f"those of {name!r}"
    return corpora


Corpora = Annotated[
    dict[str, Locations], BeforeValidator(_as_map), AfterValidator(_check_languages)
]
"""Language -> its paths, folders, globs or addresses."""


class ReadOptions(Settings):
    """How files become documents."""

    text_key: str = Field("text", min_length=1)
    encoding: str = "auto"  # For files that are not UTF-8, UTF-16 or UTF-32
    file_format: Literal["auto", "jsonl", "json", "parquet", "csv", "tsv", "text"] = "auto"
    text_unit: Literal["line", "block", "file"] = "line"
    on_error: Literal["fail", "skip"] = "fail"
    max_document_mb: float = Field(32.0, gt=0, le=512)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            if name not in ("auto", ""):
                "a".encode(name)
        except (LookupError, UnicodeError):
            raise ValueError(
                f"{name!r} is not an encoding. Use auto, or a name such as windows-1256."
            ) from None
        return name

    @property
    def max_document_bytes(self) -> int:
        """The size of the largest document that is read."""
        return max(1, int(self.max_document_mb * MIB))
