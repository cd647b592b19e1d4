"""Read the rows of one file: a task's labelled examples, or the texts that are to be labelled."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from nawah_lib.corpus.fields import field_names
from nawah_lib.corpus.formats import FORMATS, extension
from nawah_lib.corpus.options import ReadOptions, Verbatim
from nawah_lib.corpus.read import Record, choose_field, records
from nawah_lib.corpus.streams import open_source
from nawah_lib.corpus.text import preview, text_lines
from nawah_lib.evaluate.conll import read_conll
from nawah_lib.evaluate.files import CONLL, SPLITS, language_code
from nawah_lib.evaluate.kinds import PAIR
from nawah_lib.evaluate.options import GAP_WORDS, TaskOptions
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
_WORD_KEYS = ("tokens", "words", "token", "word")
_TASK_KEYS = [*HEADER_KEYS, *_WORD_KEYS]
_TAG_KEYS = ("ner_tags", "tags", "labels", "label", "upos", "pos_tags")
_LANGUAGE_KEYS = ("language", "lang", "اللغة")
_ID_KEYS = ("id", "index_id", "idx", "index", "uid", "guid", "المعرف")
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": None}
_SENTENCE_ID = re.compile(r"sent(ence)?[ _-]*(#|id|idx|no|num|number)?", re.IGNORECASE)
# Layouts that are not read, and how a file of each starts
_OTHER_LAYOUTS = {
    "fastText's format, with __label__ on each line": r"\A(.*\s)?__label__\S",
    "Rasa's training data": r'(?m)^nlu:\s*$|^## intent:|\A\{\s*"rasa_nlu_data"',
}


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


def read_rows(path: str, options: TaskOptions | None = None, is_test: bool = False) -> list[Row]:
    """Return all of a file's rows, and warn of those left out. A test may have no labels."""
    options = options or TaskOptions()
    auto = options.file_format == "auto"
    if options.file_format == "conll" or (auto and re.fullmatch(CONLL, extension(path)[1:])):
        return _conll_rows(path, options)
    if auto:
        _refuse_other_layouts(path, options.for_tables())
    try:
        found = read_table(path, [options.text_key] if options.text_key else _TASK_KEYS, options)
    except InputError:
        if auto and extension(path) == ".txt" and not options.text_key:
            with suppress(InputError):  # CoNLL is often named .txt, and has no header.
                tagged = _conll_rows(path, options)
                if sum(" " in row.text and "\xa0" not in row.text for row in tagged) > 2:
                    return tagged
        raise
    return _table_rows(path, found, options, is_test)


def unlabelled_rows(
    path: str, text_key: str = "", encoding: str = "auto", file_format: str = "auto"
) -> Iterator[Record]:
    """Stream every row or line of a file as it is written, blank ones too, to be labelled."""
    named = {"text_key": text_key} if text_key else {}
    options = Verbatim(encoding=encoding, file_format=file_format, **named)
    if file_format == "auto":
        _refuse_other_layouts(path, options)
    table = bool(text_key) and file_format == "auto" and FORMATS.get(extension(path)) == "text"
    keys = {"text": [text_key] if text_key else HEADER_KEYS}
    stream = records(path, options, keys=keys, plain=not table)
    if (first := next(stream, None)) is None:
        raise InputError(f"{path}: holds no row. Give it texts, below a header if it is a table.")
    return chain([first], stream)


def _refuse_other_layouts(path: str, options: ReadOptions) -> None:
    if FORMATS.get(extension(path), "text") not in ("text", "json"):
        return
    with open_source(path, read_ahead=False) as source:
        head = preview(source, options)
    for layout, pattern in _OTHER_LAYOUTS.items():
        if re.search(pattern, head):
            raise InputError(
                f"{path}: it is in {layout}, which is not read. Save it as a table with the "
                "columns text and label."
            )


def read_table(path: str, keys: Sequence[str], options: TaskOptions) -> list[Record]:
    """Return the records of a file that is within the limits. Its header names one of `keys`."""
    read = records(path, options.for_tables(), keys={"text": keys})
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


class _Columns(NamedTuple):
    """Where a table has each part of an example."""

    texts: tuple[str, ...]  # One, a pair, or none if `words` are tagged
    words: str
    labels: list[str]  # One, or a column of 0 and 1 for each label
    language: list[str]
    split: list[str]
    id: list[str]


def _table_rows(path: str, found: list[Record], options: TaskOptions, is_test: bool) -> list[Row]:
    if not (columns := _columns(path, found, options, is_test)):
        warn(f"{path}: this test has no labels, so it is left out.")
        return []
    first, label = (*columns.texts, columns.words)[0], columns.labels[0]
    top = [str(found[0].value(key)).strip().casefold() for key in (first, label)]
    if first.isdecimal() and top[0] in HEADER_KEYS and top[1] in _PAIR_LABEL_KEYS:
        raise found[0].error("this row is a header. Set text_key and label_key to its names.")
    gaps = options.gap_words
    # Where flags are 1 or nothing, an empty cell is a 0.
    flags = columns.labels if len(columns.labels) > 1 else []
    zeros = any(_flag(record, key) is False for key in flags for record in found)
    rows = [_row(record, columns, gaps, zeros) for record in found]
    for record, row in zip(found, rows, strict=True):
        if options.gaps == "auto" and row.label in GAP_WORDS and row.columns and row.text:
            words = ",".join(sorted({one.label for one in rows} & GAP_WORDS))
            raise record.error(
                f"{row.label!r} may be a label or an empty cell. Set gaps to {words} to leave such "
                "rows out, or to empty if only an empty cell is a gap."
            )
    _check_rows(path, found, rows, label)
    return rows


def _columns(
    path: str, found: Sequence[Record], options: TaskOptions, is_test: bool
) -> _Columns | None:
    """Choose the columns, and refuse where several could be meant. None for an unlabelled test."""
    text_key, label_key = options.text_key, options.label_key
    if not (words := _word_column(found, text_key, label_key)):
        _refuse_word_per_row(path, found, text_key)
    texts = () if words else text_columns(path, found, text_key, options.pair_key)
    read, usual = texts or (words,), (_TAG_KEYS, _LABEL_KEYS, _PAIR_LABEL_KEYS)[len(texts)]
    keys = [label_key] if label_key else usual
    if not (labels := _flag_columns(found, read, label_key, keys)):
        if is_test and all(record.value(*keys) in (None, "") for record in found):
            return None
        labels = [choose_field(path, found, "label", label_key, usual)]
    if labels[0].casefold() in map(str.casefold, read):
        raise InputError(f"{path}: {labels[0]!r} cannot be both text and label. Set label_key.")
    candidates = [] if words or text_key or options.pair_key else prose_columns(found)
    if unread := [key for key in candidates if key not in (*read, *labels)]:
        raise InputError(
            f"{path}: {unread} hold text, as well as {list(read)}. Set text_key to the one "
            "column to read, and pair_key to a second if the task is of pairs."
        )
    # Where the task is to name the language, that column does not divide it.
    present = {key.strip().casefold() for record in found for key in record.fields}
    present -= {label.strip().casefold() for label in labels}
    others = (
        [key for key in own if key in present] for own in (_LANGUAGE_KEYS, ["split"], _ID_KEYS)
    )
    return _Columns(texts, words, labels, *others)


def _flag(record: Record, key: str) -> bool | str | None:
    """Return True or False for a flag, None for an empty cell, and any other cell as it is."""
    cell = "" if (value := record.value(key)) is None else str(value).strip().lower()
    return _FLAGS.get(cell, cell)


def _flag_columns(
    found: Sequence[Record], texts: Sequence[str], label_key: str, label_keys: Sequence[str]
) -> list[str]:
    """Name the columns of 0 and 1 that stand for a label each: those given, or all the others."""
    if any(record.key(*label_keys) for record in found):
        return []
    others = {*_LANGUAGE_KEYS, *_ID_KEYS, "split", "", "unnamed: 0", *map(str.casefold, texts)}
    unnamed = [key for key in found[0].fields if key.strip().casefold() not in others]
    keys = [found[0].key(key) or "" for key in label_key.split(",")] if label_key else unnamed
    if len(keys) < 2 or not all(keys):
        return []
    cells = [(record, key) for record in found for key in keys]
    odd = next((cell for cell in cells if isinstance(_flag(*cell), str)), None)
    if odd and label_key:
        raise odd[0].error(f"{odd[1]!r} must be 0 or 1, since label_key names several columns.")
    return [] if odd or not any(_flag(*cell) for cell in cells) else keys


def _refuse_word_per_row(path: str, found: Sequence[Record], text_key: str) -> None:
    """Refuse single words that have a sentence's number, or the tags of entities, beside them."""
    key, top = found[0].key(*([text_key] if text_key else [*_WORD_KEYS, *TEXT_KEYS])), found[:1000]
    if not key or sum(len(str(record.value(key)).split()) > 1 for record in top) > len(top) / 20:
        return
    for name in found[0].fields.keys() - {key}:
        cells = Counter(str(record.fields.get(name)).strip() for record in top)
        tags = "O" in cells and (2 * cells["O"] > len(top) or any(c[:2] == "B-" for c in cells))
        if tags or (_SENTENCE_ID.fullmatch(name.strip()) and 2 * len(cells) <= len(top)):
            raise InputError(
                f"{path}: it has one word per row, with its tag, which is a layout that is not "
                "read as a table. Save it as CoNLL, with a blank line after each sentence, and "
                "name it .conll or set file_format to conll."
            )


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


def _row(record: Record, columns: _Columns, gaps: set[str], zeros: bool) -> Row:
    def cell(*keys: str) -> str:
        return "" if (text := record.text(*keys).strip()) in gaps else composed(text)

    key = columns.labels[0]
    value = record.value(key)
    listed = value if isinstance(value, list) else [value]
    if any(isinstance(one, dict | list) for one in listed):
        raise record.error(f"{key!r} holds nested values. Give a label or a list of them.")
    listed = [str(one) for one in listed if one is not None]
    if columns.words:
        tokens = record.value(columns.words)
        if not isinstance(tokens, list) or len(tokens) != len(listed):
            raise record.error(f"{columns.words!r} and {key!r} differ in length. Tag each word.")
        text, label = _joined(tokens), _joined(listed)
    else:
        sides = [cell(side).replace(PAIR, " ") for side in columns.texts]
        text = PAIR.join(sides) if all(sides) else ""
        label = json.dumps(listed) if isinstance(value, list) else cell(key)
    if columns.labels[1:]:
        flags = {name: _flag(record, name) for name in columns.labels}
        raised = [name for name, flag in flags.items() if flag]
        label = "" if zeros and None in flags.values() else json.dumps(raised)
    language, split = cell(*columns.language), cell(*columns.split)
    if text and label and split and split.lower() not in SPLITS:
        raise record.error(f"the split is {split[:40]!r}. Use train, dev or test.")
    name = "" if (name := record.value(*columns.id)) is None else loose_form(str(name))
    where = (language_code(language), SPLITS.get(split.lower(), ""), name)
    return Row(text, label, *where, record.file, record.line, columns.texts)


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
        warn(
            f"{path}: left out {len(empty):,} of {len(rows):,} rows for an empty text or label, "
            f"the first at line {empty[0].line}."
        )


def _conll_rows(path: str, options: TaskOptions) -> list[Row]:
    lines = text_lines(path, options.encoding)
    limited = _within_limits(lines, lambda one: (f"{path}, line {one[0]}", one))
    return [
        Row(_joined(one.words), _joined(one.tags), "", "", one.id, path, one.line, ())
        for one in read_conll(path, limited, options.label_key)
    ]


def label_form(label: str) -> str:
    """Return a label as it is written, less what cannot be seen. `1.0` is `1`."""
    visible = "".join(c for c in composed(label) if unicodedata.category(c) != "Cf")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(visible.split()))


def loose_form(label: str) -> str:
    """Return what is the same in `IT` and `it`, and in `007` and `7`."""
    form = label_form(unicodedata.normalize("NFKC", label)).casefold()
    return str(int(form)) if form.removeprefix("-").isdecimal() and len(form) < 20 else form
