"""Read the rows of one task file: a table, or CoNLL's word on each line."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nawah_lib.corpus.options import field_names
from nawah_lib.corpus.read import Record, choose_field, records
from nawah_lib.corpus.text import text_lines
from nawah_lib.evaluate.files import CONLL, SPLITS, language_code
from nawah_lib.evaluate.kinds import PAIR
from nawah_lib.runs.errors import InputError, warn

MAX_ROWS = 2_000_000  # Of one file, which is held in memory
MAX_CHARACTERS = 2**30
Item = TypeVar("Item")

# In each list the first name settles the matter; two of the others in one file are ambiguous.
TEXT_KEYS = (
    *("text", "sentence", "content", "review", "tweet", "document", "passage", "body"),
    *("comment", "message", "utterance", "النص", "نص"),
)
_LABEL_KEYS = (
    *("label", "labels", "category", "topic", "class", "sentiment", "polarity", "intent"),
    *("target", "dialect", "gold_label", "is_duplicate"),
    *("التصنيف", "تصنيف", "الفئة", "فئة", "الموضوع"),
)
_PAIR_KEYS = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "question", "text")),
    *((f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")),
    *(("premise", "hypothesis"), ("question", "sentence"), ("question", "passage")),
    *(("text", "text_pair"), ("#1 String", "#2 String")),
)
HEADER_KEYS = [*TEXT_KEYS, *(first for first, _ in _PAIR_KEYS)]  # A header has one of them.
_WORD_KEYS = ("tokens", "words")
_TAG_KEYS = ("ner_tags", "tags", "labels", "label", "upos", "pos_tags")
_LANGUAGE_KEYS = ("language", "lang", "اللغة")
_ID_KEYS = ("id", "index_id", "idx", "index", "uid", "guid", "المعرف")
# How R, spreadsheets, databases and pandas write an empty cell.
_GAPS = {"", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan", "\\N"}
_GAPS |= {"#N/A N/A", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}


class Row(NamedTuple):
    """One row. Its language, split and id are empty unless the file has such a column."""

    text: str
    label: str  # As the file has it; a list is written as JSON.
    language: str
    split: str
    id: str
    file: str
    line: int
    columns: tuple[str, ...]  # Those of its text or pair; none if its words are tagged

    @property
    def is_whole(self) -> bool:
        """Whether the row is an example. The others only keep the places of those after them."""
        return bool(self.text and self.label)


def read_rows(
    path: str,
    text_key: str = "",
    label_key: str = "",
    encoding: str = "auto",
    pair_key: str = "",
    is_test: bool = False,
) -> list[Row]:
    """Return all of a file's rows, and warn of what is left out. A test may have no labels."""
    if re.search(rf"\.({CONLL})(\.\w+)?$", path, re.IGNORECASE):
        return list(_conll_rows(path, label_key, encoding))
    firsts = [text_key] if text_key else HEADER_KEYS
    try:
        found = read_table(path, firsts, encoding)
    except InputError:
        with suppress(InputError):  # CoNLL is often named .txt, and then has no header.
            tagged = list(_conll_rows(path, label_key, encoding)) if path.endswith(".txt") else []
            if sum(" " in row.text and "\xa0" not in row.text for row in tagged) > 2:
                return tagged
        raise
    words = _word_column(found, text_key, label_key)
    columns = () if words else text_columns(path, found, text_key, pair_key)
    usual = _TAG_KEYS if words else _LABEL_KEYS
    keys = [label_key] if label_key else usual
    if is_test and all(record.value(*keys) in (None, "") for record in found):
        warn(f"{path}: this test has no labels, so it is left out.")
        return []
    label_key = choose_field(path, found, "label", label_key, usual)
    texts = columns or (words,)
    if label_key.casefold() in map(str.casefold, texts):
        raise InputError(f"{path}: {label_key!r} cannot be both text and label. Set label_key.")
    # Files joined end to end repeat their header.
    header = (texts[0].strip(), label_key.strip())
    found = [r for r in found if (_stripped(r, texts[0]), _stripped(r, label_key)) != header]
    # Where the task is to name the language, that column does not divide it.
    present = {key.strip().casefold() for record in found for key in record.fields}
    others = [
        [key for key in keys if key in present and key != label_key.strip().casefold()]
        for keys in (_LANGUAGE_KEYS, ["split"], _ID_KEYS)
    ]
    names = _class_names(path, label_key)
    rows = [_row(record, columns, words, label_key, names, *others) for record in found]
    _check_rows(path, found, rows, label_key)
    unread = [key for key in prose_columns(found) if key not in (*texts, label_key)]
    if unread and not words:
        warn(
            f"{path}: only {' and '.join(map(repr, texts))} is read, though {unread} hold text "
            "too. Name a second text with pair_key, or join the columns in the file."
        )
    return rows


def _stripped(record: Record, key: str) -> Any:
    return value.strip() if isinstance(value := record.value(key), str) else value


def read_table(path: str, keys: Sequence[str], encoding: str) -> list[Record]:
    """Return the records of a file that is within the limits. Its header names one of `keys`."""
    found = []
    sized = (
        (record, record.place, sum(len(v) for v in record.fields.values() if isinstance(v, str)))
        for record in records(path, encoding=encoding, keys={"text": keys})
    )
    for record in _within_limits(sized):
        found.append(record)
        if record.file != found[0].file:
            raise InputError(
                f"{path}: it holds several files, whose names may give their splits and "
                "languages. Unpack it, and name the folder."
            )
    if not found:
        raise InputError(f"{path}: holds no example. Give it a header and some rows.")
    return found


def _within_limits(items: Iterable[tuple[Item, str, int]]) -> Iterator[Item]:
    characters = 0
    for count, (item, place, size) in enumerate(items, 1):
        characters += size
        if count > MAX_ROWS or characters > MAX_CHARACTERS:
            raise InputError(
                f"{place}: a task file may have {MAX_ROWS:,} rows and {MAX_CHARACTERS:,} "
                "characters, and this one has more. Score on a sample of it."
            )
        yield item


def _word_column(found: Sequence[Record], text_key: str, label_key: str) -> str:
    """Name the column that lists a sentence's words, if the labels are lists too."""
    key = found[0].key(*([text_key] if text_key else _WORD_KEYS)) or ""
    words, tags = found[0].value(key), found[0].value(*([label_key] if label_key else _TAG_KEYS))
    lists = isinstance(words, list) and isinstance(tags, list)
    return key if lists and len(words) == len(tags) else ""


def text_columns(
    path: str, found: Sequence[Record], text_key: str, pair_key: str
) -> tuple[str, ...]:
    """Return the column of a file's texts, or the two of its pairs."""
    if not (text_key or pair_key):
        for pair in [("text", "text_pair")] if found[0].key("text") else _PAIR_KEYS:
            if all(any(record.value(key) for record in found[:100]) for key in pair):
                text_key, pair_key = pair
                break
    first = choose_field(path, found, "text", text_key, TEXT_KEYS)
    return (first, choose_field(path, found, "pair", pair_key)) if pair_key else (first,)


def prose_columns(found: Sequence[Record]) -> list[str]:
    """Name the columns that hold text: those so named, and those of varied cells of some words."""
    sample, named = found[:: -(-len(found) // 200)], {*TEXT_KEYS, *sum(_PAIR_KEYS, ()), "title"}
    columns = []
    for key in dict.fromkeys(key for record in sample for key in field_names(record.fields)):
        values = (record.value(key) for record in sample)
        values = (" ".join(map(str, one)) if isinstance(one, list) else one for one in values)
        cells = [cell for cell in values if isinstance(cell, str) and cell]
        words = [len(re.findall(r"(?<!\S)[^\W\d_]{2}", cell)) for cell in set(cells)]
        varied = sum(count > 1 for count in words) > len(cells) / 2 or max(words, default=0) > 7
        if varied or (cells and key.strip().casefold() in named):
            columns.append(key)
    return columns


def _class_names(path: str, label_key: str) -> dict[int, str]:
    """Return the names that a folder of `save_to_disk` gives to the numbers of its labels."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if path.endswith(".arrow"):
            info = json.loads(Path(path).with_name("dataset_info.json").read_bytes())
            feature = info["features"][label_key]
            return dict(enumerate(feature.get("feature", feature)["names"]))
    return {}


def _cell(record: Record, *keys: str) -> str:
    return "" if (cell := record.text(*keys).strip()) in _GAPS else cell


def _row(
    record: Record,
    columns: tuple[str, ...],
    words: str,
    label_key: str,
    names: dict[int, str],
    language_keys: Sequence[str],
    split_keys: Sequence[str],
    id_keys: Sequence[str],
) -> Row:
    value = record.value(label_key)
    listed = value if isinstance(value, list) else [value]
    if any(isinstance(one, dict | list) for one in listed):
        raise record.error(f"{label_key!r} holds nested values. Give a label or a list of them.")
    listed = [names.get(one, str(one)) for one in listed if one is not None]
    if words:
        tokens = record.value(words)
        if not isinstance(tokens, list) or len(tokens) != len(listed):
            raise record.error(f"{words!r} and {label_key!r} differ in length. Tag each word.")
        text, label = _joined(tokens), _joined(listed)
    else:
        sides = [_cell(record, key).replace(PAIR, " ") for key in columns]
        text = PAIR.join(sides) if all(sides) else ""
        is_list = isinstance(value, list)
        label = json.dumps(listed) if is_list else names.get(value) or _cell(record, label_key)
    language, split = _cell(record, *language_keys), _cell(record, *split_keys)
    if text and label and split and split.lower() not in SPLITS:
        raise record.error(f"the split is {split[:40]!r}. Use train, dev or test.")
    name = "" if (name := record.value(*id_keys)) is None else label_form(str(name))
    where = (language_code(language), SPLITS.get(split.lower(), ""), name)
    return Row(text, label, *where, record.file, record.line, columns)


def _joined(words: Iterable[Any]) -> str:
    """Join words by spaces. A space inside one becomes a no-break space, so it stays one word."""
    return " ".join("\xa0".join(str(word).split()) or "\xa0" for word in words)


def _check_rows(path: str, found: Sequence[Record], rows: Sequence[Row], label_key: str) -> None:
    whole = [(record, row) for record, row in zip(found, rows, strict=True) if row.is_whole]
    if not whole:
        raise InputError(f"{path}: no row has both a text and a label in {label_key!r}. Add some.")
    for column in ("language", "split"):
        lacking = [record for record, row in whole if not getattr(row, column)]
        if 0 < len(lacking) < len(whole):
            raise lacking[0].error(f"no {column}, though other rows have one. Add it.")
    if empty := [record for record, row in zip(found, rows, strict=True) if not row.is_whole]:
        spelt = sorted({str(r.value(label_key) or "").strip() for r in empty} & _GAPS - {""})
        warn(
            f"{path}: left out {len(empty):,} of {len(rows):,} rows for an empty text or label, "
            f"the first at line {empty[0].line}."
            + (f" {spelt} count as empty; rename any that is a real label." if spelt else "")
        )


def _conll_rows(path: str, label_key: str, encoding: str) -> Iterator[Row]:
    """Yield each sentence. The tag is in the last column or, in CoNLL-U, the universal one."""
    if label_key and not label_key.isdecimal():
        raise InputError(
            f"{path}: CoNLL has no header. Set label_key to a column's number, from 1."
        )
    sized = ((line, f"{path}, line {line[0]}", len(line[1])) for line in text_lines(path, encoding))
    width = 0
    for _, block in groupby(_within_limits(sized), key=lambda line: bool(line[1].strip())):
        tagged, name = [], ""
        for number, line in block:
            cells = re.split(r"\s*\t\s*" if "\t" in line.strip() else " +", line.strip())
            if not cells[0] or cells[0] == "-DOCSTART-":
                continue
            # Hashtags are words, and so is a lone # in a line of the usual columns.
            remark = len(cells) != width if line.startswith("# ") else len(cells) == 1
            if line.startswith("#") and not tagged and (remark or " = " in line):
                found = re.match(
                    r"# sent_id = (.*\D.*)", line.strip()
                )  # Mere numbers pair nothing.
                name = found[1] if found else name
                continue
            width = width or max(2, len(cells))
            if len(cells) != width or int(label_key or 1) not in range(1, width + 1):
                raise InputError(
                    f"{path}, line {number}: {len(cells)} columns, where {width} are expected. "
                    "Give each word a line with its tag, and label_key a column that is there."
                )
            universal = width >= 8 and cells[0][0].isdecimal()
            # A multiword token (1-2) is tagged by its words, and an empty node (1.1) is no word.
            if not universal or cells[0].isdecimal():
                column = int(label_key or (4 if universal else width)) - 1
                tagged.append((number, cells[universal], cells[column]))
        if tagged:
            numbers, words, tags = zip(*tagged, strict=True)
            yield Row(_joined(words), _joined(tags), "", "", name, path, numbers[0], ())
    if not width:
        raise InputError(f"{path}: holds no example. Give each word a line with its tag.")


def label_form(label: str) -> str:
    """Return what is the same in all spellings of a label: `Sport` and `sport`, `1` and `1.0`."""
    form = "".join(
        c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c) != "Cf"
    )
    form = " ".join(form.casefold().split())
    whole = form.removesuffix(".0")
    return str(int(whole)) if whole.removeprefix("-").isdecimal() and len(whole) < 20 else form
