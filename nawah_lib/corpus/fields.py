"""Find a record's fields by the names that users give them, and the text in them."""

import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import islice
from operator import getitem
from typing import Any
from unicodedata import normalize

from nawah_lib.corpus.options import Fault, ReadOptions, Splits, too_large
from nawah_lib.corpus.text import control_bytes, decode_record
from nawah_lib.runs.errors import InputError

Keys = Mapping[str, Sequence[str]]
"""What a field holds, such as "text" -> the names that it may have. `text_key` names the text."""
Numbered = tuple[int, Any]
"""The line, row or number of a record, and its value."""

USUAL_SPLITS = {
    **dict.fromkeys(("train", "training", "trainset", "تدريب"), "train"),
    **dict.fromkeys(("dev", "development", "val", "valid", "validation", "تحقق"), "dev"),
    **dict.fromkeys(("test", "testing", "testset", "اختبار"), "test"),
}
# The further words name data sets too, as in course-evaluation.csv.
SPLITS = {
    **USUAL_SPLITS,
    **dict.fromkeys(("eval", "evaluation"), "dev"),
    **dict.fromkeys(("heldout", "held-out", "held_out", "holdout", "hold-out", "hold_out"), "test"),
}
SPLIT_KEYS = ("split", "Split", "SPLIT")


@lru_cache(maxsize=64)
def split_of(name: str) -> str:
    """Return the split that a path or a cell names last, or ""."""
    words = re.findall(r"h[eo]ld[-_]out|[^\W\d_]+", name.lower().replace("devtest", "test"))
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), "")


def is_in(split: str, splits: Splits) -> bool:
    """Whether a split is among `splits`. What is neither dev nor test is for training."""
    return splits == "all" or (split in ("dev", "test")) == (splits == "held-out")


def other_split(cells: Iterable[Any], line: int, splits: Splits) -> Fault | None:
    """Return why a row is left out, if its cells under `SPLIT_KEYS` name an unwanted split."""
    for cell in cells:
        if cell and isinstance(cell, str) and not is_in(split_of(cell), splits):
            return Fault("other_split", line, f"its split is {cell[:40]!r}.")
    return None


def _lacking(keys: Keys, found: Mapping[str, Any]) -> str:
    names = [name[:40] for name in islice(field_names(found), 20)]
    return f"no field {' or '.join(repr(usual[0]) for usual in keys.values())}; found {names}."


def missing_field(line: int, keys: Keys, found: Mapping[str, Any]) -> Fault:
    """Return the fault of a record, or a header, whose fields are `found` and lack all `keys`."""
    advice = ", or ".join(f"{role}_key to the field that holds the {role}" for role in keys)
    return Fault("missing_text", line, f"{_lacking(keys, found)} Set {advice}.")


class MissingColumnError(InputError):
    """A file lacks a column. A caller with no option for its name adds a remedy to `finding`."""

    finding: str


def missing_column(
    location: str, line: int, keys: Keys, found: Mapping[str, Any], advice: str = ""
) -> MissingColumnError:
    """Return the error of a whole file that lacks all `keys`, with any further `advice`."""
    error = MissingColumnError(missing_field(line, keys, found).describe(location) + advice)
    error.finding = Fault("missing_text", line, _lacking(keys, found)).describe(location)
    return error


def find_key(names: Collection[str], key: str) -> str | None:
    """Return the one of `names` that is `key`, or else is it but for case and outer spaces."""
    if key in names:
        return key
    wanted = normalize("NFC", key).strip().casefold()
    return next((x for x in names if normalize("NFC", x).strip().casefold() == wanted), None)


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


def field_names(fields: Mapping[str, Any], depth: int = 3) -> Iterator[str]:
    """Yield the keys that a user could choose, with nested ones as `a.b`."""
    for name, value in fields.items():
        if isinstance(value, Mapping) and value and depth:
            yield from (f"{name}.{inner}" for inner in field_names(value, depth - 1))
        else:
            yield name


def as_text(value: Any, key: str, line: int, options: ReadOptions) -> str | Fault:
    """Return a string as it is, nothing as "", and a list of paragraphs with one on each line."""
    if isinstance(value, bytes):  # Parquet may hold text so.
        text = decode_record(value, line, options)
        return control_bytes(text.encode(), line) or text
    if isinstance(value, list) and all(isinstance(part, str | None) for part in value):
        return "\n".join(part for part in value if part is not None)
    if isinstance(value, str | None):
        return value or ""
    found = reprlib.repr(value)
    return Fault("broken", line, f"{key!r} must be text, but is {found}. Check the field's name.")


def half_character(line: int) -> Fault:
    """Return the fault of half a surrogate pair, which JSON can spell and no tokenizer accepts."""
    return Fault("bad_encoding", line, "the text holds a lone surrogate. Fix or delete it.")


def text_of(record: Numbered | Fault, options: ReadOptions) -> bytes | Fault:
    """Return a record's text: its field `text_key`, or itself if it has no fields."""
    if isinstance(record, Fault):
        return record
    (line, value), key = record, options.text_key
    if isinstance(value, dict):
        if fault := other_split(map(value.get, SPLIT_KEYS), line, options.wanted_splits):
            return fault
        if not (path := find_path(value, key)):
            return missing_field(line, {"text": [key]}, value)
        value = reduce(getitem, path, value)
    elif not isinstance(value, str):
        return Fault("broken", line, "a record must be text or an object. Fix or delete it.")
    if isinstance(text := as_text(value, key, line, options), Fault):
        return text
    try:
        data = text.encode()
    except UnicodeEncodeError:
        return half_character(line)
    limit = options.max_document_bytes
    return data if len(data) <= limit else too_large(line, limit)
