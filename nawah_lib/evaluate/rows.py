"""Read the rows of one task file: a table, or CoNLL's word on each line."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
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
    *("target", "dialect", "التصنيف", "تصنيف", "الموضوع"),
    *(unicodedata.normalize(form, key) for key in ("الفئة", "فئة") for form in ("NFC", "NFD")),
)
_PAIR_LABEL_KEYS = (*_LABEL_KEYS, "gold_label", "is_duplicate")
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
        return _conll_rows(path, label_key, encoding)
    firsts = [text_key] if text_key else HEADER_KEYS
    try:
        found = read_table(path, firsts, encoding)
    except InputError:
        with suppress(InputError):  # CoNLL is often named .txt, and then has no header.
            tagged = _conll_rows(path, label_key, encoding) if path.endswith(".txt") else []
            if sum(" " in row.text and "\xa0" not in row.text for row in tagged) > 2:
                return tagged
        raise
    words = _word_column(found, text_key, label_key)
    columns = () if words else text_columns(path, found, text_key, pair_key)
    usual = (_TAG_KEYS, _LABEL_KEYS, _PAIR_LABEL_KEYS)[len(columns)]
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
    rows = [_row(record, columns, words, label_key, *others) for record in found]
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
    read = records(path, encoding=encoding, keys={"text": keys})
    found = list(_within_limits(read, lambda record: (record.place, record.fields.values())))
    if len({record.file for record in found}) > 1:
        raise InputError(
            f"{path}: it holds several files, whose names may give their splits and "
            "languages. Unpack it, and name the folder."
        )
    if not found:
        raise InputError(f"{path}: holds no example. Give it a header and some rows.")
    return found


def _within_limits(items: Iterable[Item], open_up: Callable[[Item], Any]) -> Iterator[Item]:
    """Yield rows, of which `open_up` gives the place and the cells, until there are too many."""
    characters = 0
    for count, item in enumerate(items, 1):
        place, cells = open_up(item)
        characters += sum(len(cell) for cell in cells if isinstance(cell, str))
        if count > MAX_ROWS or characters > MAX_CHARACTERS:
            raise InputError(
                f"{place}: a task file may have {MAX_ROWS:,} rows and {MAX_CHARACTERS:,} "
                "characters, and this one has more. Score on a sample of it."
            )
        yield item


def _word_column(found: Sequence[Record], text_key: str, label_key: str) -> str:
    """Name the column that lists a sentence's words, unless the whole text has a label."""
    labelled = not isinstance(found[0].value(*_LABEL_KEYS), list | None)
    if labelled and found[0].key(*TEXT_KEYS) and not label_key:
        return ""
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


def composed(text: str) -> str:
    """Join letters to the marks that NFD parts from them. Other text keeps its marks' order."""
    return min(text, unicodedata.normalize("NFC", text), key=len)


def _cell(record: Record, *keys: str) -> str:
    return "" if (cell := record.text(*keys).strip()) in _GAPS else composed(cell)


def _row(
    record: Record,
    columns: tuple[str, ...],
    words: str,
    label_key: str,
    language_keys: Sequence[str],
    split_keys: Sequence[str],
    id_keys: Sequence[str],
) -> Row:
    value = record.value(label_key)
    listed = value if isinstance(value, list) else [value]
    if any(isinstance(one, dict | list) for one in listed):
        raise record.error(f"{label_key!r} holds nested values. Give a label or a list of them.")
    listed = [str(one) for one in listed if one is not None]
    if words:
        tokens = record.value(words)
        if not isinstance(tokens, list) or len(tokens) != len(listed):
            raise record.error(f"{words!r} and {label_key!r} differ in length. Tag each word.")
        text, label = _joined(tokens), _joined(listed)
    else:
        sides = [_cell(record, key).replace(PAIR, " ") for key in columns]
        text = PAIR.join(sides) if all(sides) else ""
        label = json.dumps(listed) if isinstance(value, list) else _cell(record, label_key)
    language, split = _cell(record, *language_keys), _cell(record, *split_keys)
    if text and label and split and split.lower() not in SPLITS:
        raise record.error(f"the split is {split[:40]!r}. Use train, dev or test.")
    name = "" if (name := record.value(*id_keys)) is None else label_form(str(name))
    where = (language_code(language), SPLITS.get(split.lower(), ""), name)
    return Row(text, label, *where, record.file, record.line, columns)


def _joined(words: Iterable[Any]) -> str:
    """Join words by spaces. A space inside one becomes a no-break space, so it stays one word."""
    return composed(" ".join("\xa0".join(str(word).split()) or "\xa0" for word in words))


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


def _conll_rows(path: str, label_key: str, encoding: str) -> list[Row]:
    """Return the sentences of a file that has a word and its tags on each line."""
    sentences = list(_sentences(path, encoding))
    table = [cells for _, _, own in sentences for cells in own]
    if not table:
        raise InputError(f"{path}: holds no example. Give each word a line with its tag.")
    column = width = len(table[0])
    if numbered := width > 2 and all(re.fullmatch(r"\d+([-.]\d+)?", one[0]) for one in table):
        # CoNLL-U has its universal tag fourth, and numbered files of entities have theirs third.
        column = 4 if width >= 8 else 3 if any(cells[2] == "O" for cells in table) else width
    if label_key and label_key not in map(str, range(1, width + 1)):
        raise InputError(f"{path}: CoNLL has no header. Set label_key to a number, 1 to {width}.")
    rows, column = [], int(label_key or column) - 1
    for line, name, own in sentences:
        # A multiword token (1-2) is tagged by its words, and an empty node (1.1) is no word.
        words = [cells for cells in own if not numbered or cells[0].isdecimal()]
        text, tags = (_joined(cells[i] for cells in words) for i in (numbered, column))
        rows.append(Row(text, tags, "", "", name, path, line, ()))
    return rows


def _sentences(path: str, encoding: str) -> Iterator[tuple[int, str, list[list[str]]]]:
    """Yield each sentence's first line, its id and its lines' cells."""
    lines = _within_limits(text_lines(path, encoding), lambda one: (f"{path}, line {one[0]}", one))
    width = 0
    for _, block in groupby(lines, key=lambda line: bool(line[1].strip())):
        table: list[list[str]] = []
        first, name = 0, ""
        for number, line in block:
            cells = re.split(r"\s*\t\s*" if "\t" in line.strip() else " +", line.strip())
            # Hashtags are words, and so is a lone # in a line of the usual columns.
            remark = len(cells) != width if line.startswith("# ") else len(cells) == 1
            if line.startswith("#") and not table and (remark or " = " in line):
                # An id that is a mere number pairs nothing.
                name = "".join(re.findall(r"# sent_id = (.*\D.*)", line.strip())) or name
            elif cells[0] not in ("", "-DOCSTART-"):
                width, first = width or max(2, len(cells)), first or number
                if len(cells) != width:
                    raise InputError(
                        f"{path}, line {number}: {len(cells)} columns, where {width} are "
                        "expected. Give each word a line with its tag."
                    )
                table.append(cells)
        if table:
            yield first, name, table


def label_form(label: str) -> str:
    """Return what is the same in all spellings of a label: `Sport` and `sport`, `1` and `1.0`."""
    form = "".join(
        c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c) != "Cf"
    )
    form = " ".join(form.casefold().split())
    whole = form.removesuffix(".0")
    return str(int(whole)) if whole.removeprefix("-").isdecimal() and len(whole) < 20 else form
