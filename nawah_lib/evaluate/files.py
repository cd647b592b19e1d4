"""Find task files, tell from their paths what they hold, and read their rows."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nawah_lib.corpus.read import Patterns, Record, choose_field, records
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import expand

MAX_ROWS = 2_000_000  # Of one file, which is held in memory
MAX_CHARACTERS = 2**30
SPLITS = {
    **dict.fromkeys(("train", "training", "trainset", "تدريب"), "train"),
    **dict.fromkeys(("dev", "development", "val", "valid", "validation", "تحقق"), "dev"),
    **dict.fromkeys(("test", "testing", "testset", "اختبار"), "test"),
}
UNKNOWN_LANGUAGE = "und"  # ISO 639's code for "undetermined"

_OURS = {
    **dict.fromkeys(("ar", "ara", "arb", "arabic", "arb_arab", "ara_arab", "العربية"), "ar"),
    **dict.fromkeys(("en", "eng", "english", "eng_latn", "الإنجليزية"), "en"),
}
_CODES = re.compile(
    "af|am|az|bg|bn|ca|cs|da|de|el|es|et|eu|fa|fi|fr|gu|ha|he|hi|hr|hu|hy|id|it|ja|ka|kk|ko|ku|lt|"
    "lv|ml|mr|ms|mt|ne|nl|no|pa|pl|ps|pt|ro|ru|sk|sl|so|sq|sr|sv|sw|ta|te|th|tl|tr|uk|ur|uz|vi|yo|zh"
)
_WITH_SCRIPT = "[a-z]{3}_(?:arab|latn|cyrl|deva|hebr|grek|han[st]|jpan|hang|ethi|beng|thai)"
_WORD = re.compile(rf"{_WITH_SCRIPT}(?![a-z])|[^-_.\s]+", re.IGNORECASE)
_ENDINGS = re.compile(
    r"(\.(csv|tsv|tab|txt|jsonl|ndjson|json|parquet|gz|bz2|xz|zst|zip))+$", re.IGNORECASE
)
_SHARD = re.compile(rf"({'|'.join(SPLITS)})[-_.]?\d+(-of-\d+(-[0-9a-f]+)?)?$", re.IGNORECASE)
_DATA = re.compile(r".*\.(csv|tsv|tab|jsonl|ndjson|parquet)(\.(gz|bz2|xz|zst))?", re.IGNORECASE)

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
_ID_KEYS = ("id", "index_id", "idx", "index", "uid", "guid", "المعرف")
# How R, spreadsheets, databases and pandas write an empty cell.
_GAPS = {"", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan", "\\N"}
_GAPS |= {"#N/A N/A", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}


def task_files(patterns: Patterns) -> list[str]:
    """List the files that paths, folders and globs name, each once."""
    files = []
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        if not (found := expand(pattern)):
            cause = "the folder is empty" if Path(pattern).is_dir() else "no such file"
            raise InputError(f"{os.fspath(pattern)}: {cause}. Check the task's path.")
        # A data set's folder also holds notes and lists of labels.
        files += [file for file in found if _DATA.fullmatch(file)] or found
    return list(dict.fromkeys(files))


class Identity(NamedTuple):
    """What a path says of its rows. An empty language or split means that it says nothing."""

    task: PurePosixPath
    """The task's name under the folder that holds it, so that namesakes stay apart."""
    language: str
    split: str


def language_code(name: str) -> str:
    """Return one spelling for a language's name or code."""
    return _OURS.get(name.lower(), name.lower())


def identify(path: str) -> Identity:
    """Take `sib200-ar-train.tsv`, `sib200/arb_Arab/train.tsv` and their like apart."""
    file = PurePosixPath(path.replace("\\", "/"))
    name, language, split = _parse(_ENDINGS.sub("", file.name))
    folder = file.parent
    while folder.name:
        folder_name, folder_language, folder_split = _parse(folder.name)
        if name and folder_name:
            break
        name = name or folder_name
        language, split = language or folder_language, split or folder_split
        folder = folder.parent
        if folder_name:
            break
    return Identity(folder / (name or "task"), language, split)


def _parse(stem: str) -> tuple[str, str, str]:
    words = _WORD.findall(_SHARD.sub(r"\1", stem))
    split = next((word for word in reversed(words) if word.lower() in SPLITS), "")
    if split:
        words.remove(split)
    # Two letters that open a longer name are more often a word, as in "it-tickets".
    language = next(
        (
            word
            for word in reversed(words)
            if word.lower() in _OURS
            or re.fullmatch(_WITH_SCRIPT, word.lower())
            or (_CODES.fullmatch(word.lower()) and word == words[-1])
        ),
        "",
    )
    if language:
        words.remove(language)
    return "-".join(words), language_code(language), SPLITS.get(split.lower(), "")


class Row(NamedTuple):
    """One row. Its language, split and id are empty unless the file has such a column."""

    text: str
    label: str
    language: str
    split: str
    id: str

    @property
    def is_whole(self) -> bool:
        """Whether the row is an example. The others only keep the places of those after them."""
        return bool(self.text and self.label)


def read_rows(
    path: str, text_key: str = "", label_key: str = "", encoding: str = "auto"
) -> list[Row]:
    """Return all of a file's rows, and warn of those with an empty text or label."""
    found = _read_within_limits(path, [text_key] if text_key else _TEXT_KEYS, encoding)
    text_key = choose_field(path, found, "text", text_key, _TEXT_KEYS)
    label_key = choose_field(path, found, "label", label_key, _LABEL_KEYS)
    if label_key.casefold() == text_key.casefold():
        raise InputError(f"{path}: {label_key!r} cannot be both text and label. Set label_key.")
    # Files joined end to end repeat their header.
    header = (text_key.strip(), label_key.strip())
    found = [r for r in found if (r.text(text_key).strip(), r.text(label_key).strip()) != header]
    # Where the task is to name the language, that column does not divide it.
    others = [
        [key for key in keys if key != label_key.strip().casefold()]
        for keys in (_LANGUAGE_KEYS, ["split"], _ID_KEYS)
    ]
    rows = [_row(record, text_key, label_key, *others) for record in found]
    whole = [(record, row) for record, row in zip(found, rows, strict=True) if row.is_whole]
    if not whole:
        raise InputError(f"{path}: no row has both a text and a label in {label_key!r}. Add some.")
    for column in ("language", "split"):
        lacking = [record for record, row in whole if not getattr(row, column)]
        if 0 < len(lacking) < len(whole):
            raise lacking[0].error(f"no {column}, though other rows have one. Add it.")
    if empty := [record for record, row in zip(found, rows, strict=True) if not row.is_whole]:
        spelt = sorted({record.text(label_key).strip() for record in empty} & _GAPS - {""})
        warn(
            f"{path}: left out {len(empty):,} of {len(rows):,} rows for an empty text or label, "
            f"the first at line {empty[0].line}."
            + (f" {spelt} count as empty; rename any that is a real label." if spelt else "")
        )
    return rows


def _read_within_limits(path: str, text_keys: Sequence[str], encoding: str) -> list[Record]:
    found, characters = [], 0
    for record in records(path, encoding=encoding, keys={"text": text_keys}):
        found.append(record)
        if record.file != found[0].file:
            raise InputError(
                f"{path}: it holds several files, whose names may give their splits and "
                "languages. Unpack it, and name the folder."
            )
        characters += sum(len(value) for value in record.fields.values() if isinstance(value, str))
        if len(found) > MAX_ROWS or characters > MAX_CHARACTERS:
            raise record.error(
                f"a task file may have {MAX_ROWS:,} rows and {MAX_CHARACTERS:,} characters, and "
                "this one has more. Score on a sample of it."
            )
    return found


def _row(
    record: Record,
    text_key: str,
    label_key: str,
    language_keys: Sequence[str],
    split_keys: Sequence[str],
    id_keys: Sequence[str],
) -> Row:
    labels = record.value(label_key)
    if isinstance(labels, dict) or (isinstance(labels, list) and len(labels) > 1):
        raise record.error(f"{label_key!r} holds several values. Give each row exactly one.")
    cells = (
        record.text(*keys).strip() for keys in ([text_key], [label_key], language_keys, split_keys)
    )
    text, label, language, split = ("" if cell in _GAPS else cell for cell in cells)
    if text and label and split and split.lower() not in SPLITS:
        raise record.error(f"the split is {split[:40]!r}. Use train, dev or test.")
    name = record.value(*id_keys)
    return Row(
        text,
        label,
        language_code(language),
        SPLITS.get(split.lower(), ""),
        "" if name is None else label_form(str(name)),
    )


def label_form(label: str) -> str:
    """Return what is the same in all spellings of a label: `Sport` and `sport`, `1` and `1.0`."""
    form = "".join(
        c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c) != "Cf"
    )
    form = " ".join(form.casefold().split())
    whole = form.removesuffix(".0")
    return str(int(whole)) if whole.removeprefix("-").isdecimal() and len(whole) < 20 else form
