"""Which files make a corpus, how they are read, and what can be wrong with a record."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.settings import Locations, Settings

MIB = 1 << 20
FileFormat = Literal[
    "auto", "jsonl", "json", "parquet", "arrow", "csv", "tsv", "wet", "wikiextractor", "text"
]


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

    text_key: str = Field(
        "text", min_length=1, description="The field or column that holds the text"
    )
    encoding: str = Field(
        "auto", description="The files' encoding, such as cp1256; auto reads UTF-8 and UTF-16"
    )
    file_format: FileFormat = Field(
        "auto",
        description="jsonl, json, parquet, arrow, csv, tsv, wet, wikiextractor or text; "
        "auto goes by the file",
    )
    text_unit: Literal["line", "block", "file"] = Field(
        "line", description="What one document is in plain text: line, block or file"
    )
    on_error: Literal["fail", "skip"] = Field(
        "fail", description="At a broken record, fail, or skip it and count it"
    )
    max_document_mb: float = Field(32.0, gt=0, le=512, description="A larger document is refused")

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

    def offers(self, parameter: str) -> bool:
        """Whether the user can set `parameter`, so that an error may advise it."""
        return True


class GivenOptions(ReadOptions):
    """The options of a caller whose users can set only those that it passes."""

    def offers(self, parameter: str) -> bool:
        return parameter in self.model_fields_set


class Verbatim(GivenOptions):
    """Options under which `records` gives blank rows, outer spaces and repeated columns too."""


def with_encoding(encoding: str | None) -> ReadOptions:
    """Return the options of a caller that has no parameter but `encoding`, or with None, none."""
    return GivenOptions() if encoding is None else GivenOptions(encoding=encoding)


Reason = Literal["empty", "broken", "missing_text", "bad_encoding", "too_large", "cut_file"]


@dataclass(frozen=True)
class Fault:
    """A record that gives no document. Readers yield it, and their caller stops or counts."""

    reason: Reason
    line: int = 0
    cause: str = ""
    unit: str = "line"
    parameter: str = ""  # One that mends it
    advice: str = ""  # How to set that
    fatal: bool = False  # Skipping it would lose much, or let garbage in.
    member: str = ""  # The file inside an archive

    def stops(self, on_error: str) -> bool:
        """Whether reading ends here. An empty document is always just left out."""
        return self.fatal or (on_error == "fail" and self.reason != "empty")

    def describe(self, location: str, options: ReadOptions | None = None) -> str:
        """Name the file, the place, the cause and the remedies that `options` offers."""
        advised = self.advice and (options is None or options.offers(self.parameter))
        line = f"{self.unit} {self.line}" if self.line else ""
        place = ", ".join(filter(None, [location, self.member, line]))
        return f"{place}: {self.cause} {self.advice if advised else ''}".rstrip()

    def refusal(self, location: str, options: ReadOptions | None = None) -> InputError:
        """Return the error that this fault causes where it could be skipped."""
        message = self.describe(location, options)
        if not self.fatal and (options is None or options.offers("on_error")):
            lost = "the rest of this file" if self.reason == "cut_file" else "such records"
            message += f" Or set on_error to skip, to leave out {lost}."
        return InputError(message)


EMPTY = Fault("empty")


def too_large(line: int, limit: int, unit: str = "line") -> Fault:
    """Return the fault of a record of more than `limit` bytes."""
    cause = f"the document is larger than the limit of {limit / MIB:.3g} MiB. Divide it."
    return Fault("too_large", line, cause, unit, "max_document_mb", "Or raise max_document_mb.")


Keys = Mapping[str, Sequence[str]]
"""What a field holds, such as "text" -> the names that it may have. `text_key` names the text."""


def missing_field(line: int, keys: Keys, found: Iterable[str]) -> Fault:
    """Return the fault of a record, or a header, whose fields are `found` and lack all `keys`."""
    names = [name[:40] for name in islice(found, 20)]
    wanted = " or ".join(repr(usual[0]) for usual in keys.values())
    advice = ", or ".join(f"{role}_key to the field that holds the {role}" for role in keys)
    return Fault("missing_text", line, f"no field {wanted}; found {names}. Set {advice}.")


def find_key(names: Collection[str], key: str) -> str | None:
    """Return the one of `names` that is `key`, or else is it but for case and outer spaces."""
    if key in names:
        return key
    wanted = key.strip().casefold()
    return next((name for name in names if name.strip().casefold() == wanted), None)


def find_path(fields: Any, key: str) -> list[str] | None:
    """Return the names that lead to `key`, where `a.b` is a field `a.b`, or else `b` inside `a`."""
    if not isinstance(fields, Mapping):
        return None
    if (name := find_key(fields, key)) is not None:
        return [name]
    for dot in re.finditer(r"\.", key):
        outer = find_key(fields, key[: dot.start()])
        if outer is not None and (inner := find_path(fields[outer], key[dot.end() :])):
            return [outer, *inner]
    return None


def value_at(fields: Any, path: Sequence[str]) -> Any:
    """Return the value that `find_path` found."""
    return reduce(getitem, path, fields)


def field_names(fields: Mapping[str, Any], depth: int = 3) -> Iterator[str]:
    """Yield the keys that a user could choose, with nested ones as `a.b`."""
    for name, value in fields.items():
        if isinstance(value, Mapping) and value and depth:
            yield from (f"{name}.{inner}" for inner in field_names(value, depth - 1))
        else:
            yield name
