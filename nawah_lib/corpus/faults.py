"""What can be wrong with one record of a file, and how the user is told."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from nawah_lib.corpus.options import MIB
from nawah_lib.runs.errors import InputError

Reason = Literal["empty", "broken", "missing_text", "bad_encoding", "too_large", "cut_file"]


@dataclass(frozen=True)
class Fault:
    """A record that gives no document. Readers yield it, and their caller stops or counts."""

    reason: Reason
    line: int = 0
    cause: str = ""
    unit: str = "line"

    def stops(self, on_error: str) -> bool:
        """Whether reading ends here. An empty document is always just left out."""
        return on_error == "fail" and self.reason != "empty"

    def describe(self, location: str) -> str:
        """Name the file, the place, the cause and the remedy."""
        return f"{location}, {self.unit} {self.line}: {self.cause}"

    def refusal(self, location: str) -> InputError:
        """Return the error that this fault causes where it could be skipped."""
        lost = "the rest of this file" if self.reason == "cut_file" else "such records"
        return InputError(
            f"{self.describe(location)} Or set on_error to skip, to leave out {lost}."
        )


EMPTY = Fault("empty")


def too_large(line: int, limit: int, unit: str = "line") -> Fault:
    """Return the fault of a record of more than `limit` bytes."""
    return Fault(
        "too_large",
        line,
        f"the document is larger than the limit of {limit / MIB:.3g} MiB. "
        "Divide it, or raise max_document_mb.",
        unit,
    )


def missing_text(line: int, key: str, found: Iterable[str]) -> Fault:
    """Return the fault of a record, or a header, whose fields are `found` and lack `key`."""
    names = [name[:40] for name in islice(found, 20)]
    cause = f"no field {key!r}; found {names}. Set text_key to the field that holds the text."
    return Fault("missing_text", line, cause)


def find_key(names: Collection[str], key: str) -> str | None:
    """Return the one of `names` that is `key`, or else is it but for case and outer spaces."""
    if key in names:
        return key
    wanted = key.strip().casefold()
    return next((name for name in names if name.strip().casefold() == wanted), None)
