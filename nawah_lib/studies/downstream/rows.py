"""Read one labelled file, whatever its columns are called."""

import math
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from nawah_lib.corpus.faults import find_key
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import records
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.studies.downstream.naming import SPLITS, language_code
from nawah_lib.studies.downstream.settings import DownstreamSettings

# In each list the first name settles the matter; two of the others in one file are ambiguous.
_TEXT_KEYS = (
    *("text", "sentence", "content", "review", "tweet", "document", "passage", "body"),
    *("comment", "message", "utterance", "النص", "نص"),
)
_LABEL_KEYS = (
    *("label", "labels", "category", "topic", "class", "sentiment", "polarity", "intent"),
    *("target", "dialect", "التصنيف", "تصنيف", "الفئة", "فئة", "الموضوع"),
)
_LANGUAGE_KEYS = ("language", "lang", "اللغة")


class Row(NamedTuple):
    """One example. Its language and split are empty unless the file has such a column."""

    text: str
    label: str
    language: str
    split: str


def read_rows(path: str, settings: DownstreamSettings) -> list[Row]:
    """Return a file's examples. Those with an empty text or label are left out with a warning."""
    options = _read_options(path, settings)
    found = list(records(path, options))
    names = list(dict.fromkeys(name for _, record in found for name in record))
    _column(path, names, settings.text_key, _TEXT_KEYS, "text")
    label_key = _column(path, names, settings.label_key, _LABEL_KEYS, "label")
    if label_key.casefold() == options.text_key.casefold():
        raise InputError(f"{path}: {label_key!r} cannot be both text and label. Set label_key.")
    # Where the task is to name the language, that column does not divide it.
    language_key = next(
        (k for k in _LANGUAGE_KEYS if find_key(names, k) not in (None, label_key)), ""
    )
    split_key = "" if label_key.casefold() == "split" else "split"
    rows, lines, empty = [], [], []
    for line, record in found:
        place = f"{path}, line {line}"
        text, label, language, split = (
            _cell(record, key, place)
            for key in (options.text_key, label_key, language_key, split_key)
        )
        if not (text and label):
            empty.append(line)
        elif (text, label) == (find_key(names, options.text_key), label_key):
            continue  # Files joined end to end repeat their header.
        elif split and split.lower() not in SPLITS:
            raise InputError(f"{place}: the split is {split[:40]!r}. Use train, dev or test.")
        else:
            rows.append(Row(text, label, language_code(language), SPLITS.get(split.lower(), "")))
            lines.append(line)
    for column in ("language", "split"):
        given = [bool(getattr(row, column)) for row in rows]
        if any(given) and not all(given):
            line = lines[given.index(False)]
            raise InputError(
                f"{path}, line {line}: no {column}, though other rows have one. Add it."
            )
    if not rows:
        raise InputError(f"{path}: no row has both a text and a label in {label_key!r}. Add some.")
    if empty:
        warn(
            f"{path}: left out {len(empty):,} of {len(found):,} rows for an empty text or label, "
            f"the first at line {empty[0]}."
        )
    return rows


def _read_options(path: str, settings: DownstreamSettings) -> ReadOptions:
    """Find the text column. A table's header is the earliest line that names one."""
    starts: list[tuple[int, ReadOptions]] = []
    errors, names, first = [], [], 0
    for key in [settings.text_key] if settings.text_key else _TEXT_KEYS:
        options = ReadOptions(text_key=key, encoding=settings.encoding)
        try:
            line, record = next(records(path, options), (0, {}))
        except InputError as error:
            errors.append(error)
            continue
        names, first = list(record), line
        if find_key(names, key):
            starts.append((line, options))
            if line <= 2:
                break
    if starts:
        return min(starts, key=lambda start: start[0])[1]
    if names:
        raise _no_column(f"{path}, line {first}", names, settings.text_key, "text")
    # That a guessed name is absent says less than any other complaint.
    errors.sort(key=lambda error: "Set text_key" in str(error))
    if errors and ("Set text_key" not in str(errors[0]) or len(errors) in (1, len(_TEXT_KEYS))):
        raise errors[0]
    raise InputError(f"{path}: holds no example. Give it a header and labelled rows.")


def _column(path: str, names: Collection[str], given: str, usual: Sequence[str], role: str) -> str:
    matches = [name for key in ([given] if given else usual) if (name := find_key(names, key))]
    if not matches:
        raise _no_column(path, names, given, role)
    if len(matches) > 1 and not find_key(names, usual[0]):
        raise InputError(
            f"{path}: the {role} could be in {' or '.join(map(repr, matches))}. "
            f"Set {role}_key to the right one."
        )
    return matches[0]


def _no_column(path: str, names: Collection[str], given: str, role: str) -> InputError:
    what = f"field {given!r}" if given else f"{role} column"
    return InputError(
        f"{path}: no {what}; found {[name[:40] for name in names][:20]}. "
        f"Set {role}_key to the field that holds the {role}."
    )


def _cell(record: dict[str, Any], key: str, place: str) -> str:
    name = find_key(record, key) if key else None
    value = record[name] if name else None
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise InputError(f"{place}: {name!r} holds several values. Give each row exactly one.")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).strip()
    if not text.isascii():
        # Half of an emoji, cut by a length limit, is valid JSON that no tokenizer accepts.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def label_form(label: str) -> str:
    """Return what is the same in all spellings of a label: `Sport` and `sport`, `1` and `1.0`."""
    form = "".join(
        c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c) != "Cf"
    )
    form = " ".join(form.casefold().split())
    whole = form.removesuffix(".0")
    return str(int(whole)) if whole.removeprefix("-").isdecimal() and len(whole) < 20 else form
