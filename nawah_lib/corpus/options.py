"""Which files make a corpus, how they are read, and what can be wrong with a record."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from nawah_lib.runs.addresses import redact
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.settings import Locations, Settings

MIB = 1 << 20
FileFormat = Literal[
    "auto", "jsonl", "json", "parquet", "arrow", "csv", "tsv", "wet", "wikiextractor", "text"
]
Splits = Literal["train", "held-out", "all"]
"""What is read of a corpus whose files or rows are named as train, dev and test."""


def _check_languages(corpora: Any, validate: ValidatorFunctionWrapHandler) -> dict[str, list[str]]:
    if not isinstance(corpora := corpora or {}, dict) or not all(type(n) is str for n in corpora):
        raise ValueError('it must map each language, in quotes, to its files: {"no": no.jsonl}.')
    taken = {"manifest", "metrics"}
    for name, patterns in (corpora := validate(corpora)).items():
        # A language's name becomes a file's name, on file systems that may ignore case.
        fits = re.fullmatch(r'(?![.\s])[^/\\:*?"<>|\x00-\x1f]+(?<![.\s])', name)
        if not fits or len(name.encode(errors="replace")) > 200 or name.casefold() in taken:
            raise ValueError(
                f"{redact(name)[:40]!r} cannot name a file, or would clash. Rename it."
            )
        if not patterns or not all(patterns):
            raise ValueError(f"the language {name!r} names no file. Give a path, folder or glob.")
        taken.add(name.casefold())
    return corpora


Corpora = Annotated[dict[str, Locations], WrapValidator(_check_languages)]
"""Language -> its paths, folders, globs or addresses."""


def _check_encoding(name: str) -> str:
    try:
        if name not in ("auto", ""):
            "a".encode(name)
    except (LookupError, UnicodeError):
        raise ValueError(f"{name!r} is not an encoding, such as auto or windows-1256.") from None
    return name


Encoding = Annotated[str, AfterValidator(_check_encoding)]
"""The name of one of Python's codecs, or auto."""


class ReadOptions(Settings):
    """How files become documents."""

    text_key: str = Field(
        "text", min_length=1, description="The field or column that holds the text"
    )
    encoding: Encoding = Field(
        "auto", description="The files' encoding, such as cp1256; auto reads UTF-8 and UTF-16"
    )
    file_format: FileFormat = Field(
        "auto",
        description="jsonl, json, parquet, arrow, csv, tsv, wet, wikiextractor or text; "
        "auto goes by the extension",
    )
    text_unit: Literal["line", "block", "file"] = Field(
        "line", description="What one document is in plain text: line, block or file"
    )
    on_error: Literal["fail", "skip"] = Field(
        "fail", description="At a broken record, fail, or skip it and count it"
    )
    max_document_mb: float = Field(32.0, gt=0, le=512, description="A larger document is refused")
    _splits: Splits = "train"  # It follows from what the text is for, so it is no parameter.

    @property
    def wanted_splits(self) -> Splits:
        """The splits that are read."""
        return self._splits

    def for_splits(self, splits: Splits | None) -> Self:
        """Return a copy that reads these splits. None changes nothing."""
        copy = self.model_copy()
        copy._splits = splits or self._splits
        return copy

    @property
    def max_document_bytes(self) -> int:
        """The size of the largest document that is read."""
        return max(1, int(self.max_document_mb * MIB))

    @property
    def buffer_bytes(self) -> int:
        """How far a reader looks for the end of a table's row, or of a JSON array's record.

        To skip such a record is to find its end, so `skip` looks further than a document may go.
        """
        limit = self.max_document_bytes
        return limit if self.on_error == "fail" else max(4 * limit, 32 * MIB)

    def offers(self, parameter: str) -> bool:
        """Whether the user can set `parameter`, so that an error may advise it."""
        return True


class GivenOptions(ReadOptions):
    """The options of a caller whose users can set only those that it passes."""

    @classmethod
    def of(cls, **values: str | None) -> Self:
        """Return the options that are neither None nor empty."""
        return cls(**{name: value for name, value in values.items() if value})

    def offers(self, parameter: str) -> bool:
        return parameter in self.model_fields_set


class Verbatim(GivenOptions):
    """Options under which `records` gives blank rows, outer spaces and repeated headers too."""


class EveryText(GivenOptions):
    """Options under which `records` takes any extension, and rows and values of any shape."""


Reason = Literal[
    "empty", "broken", "missing_text", "bad_encoding", "too_large", "cut_file", "other_split"
]


@dataclass(frozen=True)
class Fault:
    """A record that gives no document. Readers yield it, and their caller stops or counts."""

    reason: Reason
    line: int = 0
    cause: str = ""
    parameter: str = ""  # One that would fix it
    unit: str = "line"
    member: str = ""  # The file inside an archive

    def stops(self, on_error: str) -> bool:
        """Whether reading ends here. What is empty, or of another split, is no error."""
        return on_error == "fail" and self.reason not in ("empty", "other_split")

    def describe(self, location: str, options: ReadOptions | None = None) -> str:
        """Name the file, the place, the cause and the remedies that `options` offers."""
        line = f"{self.unit} {self.line}" if self.line else ""
        message = f"{', '.join(filter(None, [location, self.member, line]))}: {self.cause}"
        if self.parameter and (options is None or options.offers(self.parameter)):
            message += f" Or set {self.parameter} to match it."
        return message

    def refusal(self, location: str, options: ReadOptions | None = None) -> InputError:
        """Return the error that this fault causes where it could be skipped."""
        message = self.describe(location, options)
        if options is None or options.offers("on_error"):
            lost = "the rest of this file" if self.reason == "cut_file" else "such records"
            message += f" Or set on_error to skip, to leave out {lost}."
        return InputError(message)


class UnreadableError(Exception):
    """The rest of a file cannot be read. Only that of a truncated file may be skipped."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def truncated(what: str, line: int = 0) -> UnreadableError:
    """Return the error of a file that ends early or is damaged."""
    cause = f"the {what} is truncated or damaged. Fix it, or copy or download it again."
    return UnreadableError(Fault("cut_file", line, cause))


def too_large(line: int, limit: int) -> Fault:
    """Return the fault of a record of more than `limit` bytes."""
    cause = f"the document is larger than the limit of {limit / MIB:.3g} MiB. Split it."
    return Fault("too_large", line, cause, "max_document_mb")
