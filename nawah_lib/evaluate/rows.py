"""Read the rows of one file: a task's labelled examples, or the texts that are to be labelled."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import regex

from nawah_lib.corpus.conll import CONLL, read_conll, starts_as_conll
from nawah_lib.corpus.fields import SPLITS, field_names
from nawah_lib.corpus.formats import FORMATS, extension
from nawah_lib.corpus.options import ReadOptions, Verbatim
from nawah_lib.corpus.read import Record, choose_field, records
from nawah_lib.corpus.streams import open_source
from nawah_lib.corpus.text import preview, text_lines
from nawah_lib.evaluate.files import language_code
from nawah_lib.evaluate.kinds import PAIR
from nawah_lib.evaluate.options import GAP_WORDS, TaskOptions
from nawah_lib.runs.errors import InputError, warn

MAX_ROWS = 2_000_000  # Of one file, which is held in memory
MAX_CHARACTERS = 2**30
MAX_LABELS = 10_000

# In each list the first name settles the matter; two of the others in one file are ambiguous.
TEXT_KEYS = (
    *("text", "sentence", "content", "review", "tweet", "document", "passage", "body"),
    *("comment", "message", "utterance", "النص", "نص"),
)
_LABEL_KEYS = (
    *("label", "labels", "category", "topic", "class", "sentiment", "polarity", "intent"),
    *("target", "dialect", "التصنيف", "تصنيف", "الموضوع", "الفئة", "فئة"),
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
_TAG_KEYS = ("ner_tags", "tags", "labels", "label", "upos", "pos_tags")
_LANGUAGE_KEYS = ("language", "lang", "اللغة")
_ID_KEYS = ("id", "index_id", "idx", "index", "uid", "guid", "المعرف")
_FLAGS: dict[str, bool | None] = {"1": True, "1.0": True, "true": True, "": None}
_FLAGS |= {"0": False, "0.0": False, "false": False}
_SENTENCE_ID = re.compile(r"sent(ence)?[ _-]*(#|id|idx|no|num|number)?", re.IGNORECASE)
# Layouts that are not read, and how a file of each starts
_OTHER_LAYOUTS = {
    "fastText's format": r"\A(.*\s)?__label__\S",
    "Rasa's format": r'(?m)^nlu:\s*$|^## intent:|\A\{\s*"rasa_nlu_data"',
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
    group: str = ""  # Its cell in the column `group_key`

    @property
    def is_whole(self) -> bool:
        """Whether the row is an example. The others only keep the places of those after them."""
        return bool(self.text and self.label)


def read_rows(path: str, options: TaskOptions | None = None, is_test: bool = False) -> list[Row]:
    """Return all of a file's rows, and warn of those left out. A test may have no labels."""
    options = options or TaskOptions()
    keys = [options.text_key] if options.text_key else [*HEADER_KEYS, *_WORD_KEYS]
    suffix = extension(path) if options.file_format == "auto" else f".{options.file_format}"
    may_be_conll = suffix == ".txt" and not options.text_key  # CoNLL is often named so.
    reading = options.for_tables()
    if suffix in CONLL or (may_be_conll and starts_as_conll(path, reading, {"text": keys})):
        return _conll_rows(path, options)
    _refuse_other_layouts(path, reading)
    rows = table_rows(path, read_table(path, keys, options, labelled=True), options, is_test)
    if empty := [row.line for row in rows if not row.is_whole]:
        count = f"{len(empty):,} of {len(rows):,} rows"
        warn(f"{path}: left out {count} for an empty text or label, the first at line {empty[0]}.")
    if len(empty) == len(rows) and not is_test:
        raise InputError(f"{path}: no row has both a text and a label. Check label_key.")
    for column in ("language", "split"):
        given = {bool(getattr(row, column)): row.line for row in reversed(rows) if row.is_whole}
        if len(given) > 1:
            raise InputError(f"{path}, line {given[False]}: no {column}, unlike others. Add it.")
    return rows


def unlabelled_rows(
    path: str, text_key: str = "", encoding: str = "auto", file_format: str = "auto"
) -> Iterator[Record]:
    """Stream every row or line of a file as it is written, blank ones too, to be labelled."""
    options = Verbatim.of(encoding=encoding, file_format=file_format, text_key=text_key)
    _refuse_other_layouts(path, options)
    keys = {"text": [text_key] if text_key else HEADER_KEYS}
    stream = records(path, options, keys=keys, plain=not text_key)
    if (first := next(stream, None)) is None:
        raise InputError(f"{path}: holds no row. Give it texts, below a header if it is a table.")
    return chain([first], stream)


def _refuse_other_layouts(path: str, options: ReadOptions) -> None:
    if options.file_format == "auto" and FORMATS.get(extension(path), "text") in ("text", "json"):
        with open_source(path) as source:
            for layout, pattern in _OTHER_LAYOUTS.items():
                if re.search(pattern, preview(source, options)):
                    raise InputError(f"{path}: it is in {layout}. Save it as a table instead.")


def read_table(
    path: str, keys: Sequence[str], options: TaskOptions, labelled: bool = False
) -> list[Record]:
    """Return the records of a file that is within the limits. Its header names one of `keys`."""
    stream = _within_limits(path, records(path, options.for_tables(), keys={"text": keys}))
    found = list(_with_few_labels(stream, options) if labelled else stream)
    if len({record.file for record in found}) > 1:
        raise InputError(f"{path}: it holds several files, whose names may matter. Unpack it.")
    if not found:
        raise InputError(f"{path}: holds no example. Give it a header and some rows.")
    return found


def _with_few_labels(found: Iterator[Record], options: TaskOptions) -> Iterator[Record]:
    """Yield records, until they are sure to have too many labels. The rest is then not read."""
    key, seen = "", set[str]()
    # A cell may list several labels, so only its first is counted.
    divider = re.compile(rf"[|;,#،؛]|^\[|{re.escape(options.label_separator)}")
    for record in found:
        key = key or record.key(*([options.label_key] if options.label_key else _LABEL_KEYS)) or ""
        seen.add(divider.split(str(record.fields.get(key)), 1)[0].strip().casefold())
        if len(seen) > MAX_LABELS:
            raise record.error(
                f"by this line {key!r} has over {MAX_LABELS:,} labels. A task needs 2 to "
                f"{MAX_LABELS:,}, each with several texts. Check label_key."
            )
        yield record


def _within_limits(path: str, items: Iterable[Any]) -> Iterator[Any]:
    """Yield records or numbered lines, until there are too many."""
    characters = 0
    for count, item in enumerate(items, 1):
        line, *cells = (item.line, *item.fields.values()) if isinstance(item, Record) else item
        characters += sum(len(cell) for cell in cells if isinstance(cell, str))
        if count > MAX_ROWS or characters > MAX_CHARACTERS:
            limit = f"{MAX_ROWS:,} rows and {MAX_CHARACTERS:,} characters"
            raise InputError(f"{path}, line {line}: a task file may have {limit}. Use a sample.")
        yield item


def table_rows(path: str, found: list[Record], options: TaskOptions, is_test: bool) -> list[Row]:
    """Choose the columns, refusing where several could be meant, and make each record a row."""
    text_key, label_key, gaps = options.text_key, options.label_key, options.gap_words
    if not (words := _word_column(found[0], text_key, label_key)):
        _refuse_word_per_row(path, found[:1000], text_key)
    some = _varied(found)
    texts = () if words else text_columns(path, some, text_key, options.pair_key)
    read, usual = texts or (words,), (_TAG_KEYS, _LABEL_KEYS, _PAIR_LABEL_KEYS)[len(texts)]
    group = _group_column(path, some, options.group_key, is_test)
    key, flags = _label_columns(path, found, usual, [*read, group], label_key, is_test)
    flagged = _flagged_labels(found, flags, gaps) if flags else []
    if key.casefold() in map(str.casefold, read):
        raise InputError(f"{path}: {key!r} cannot be both text and label. Set label_key.")
    top = [str(found[0].value(one)).strip().casefold() for one in (read[0], key)]
    if text_key.isdecimal() and top[0] in HEADER_KEYS and top[1] in _PAIR_LABEL_KEYS:
        raise found[0].error("this row is a header. Set text_key and label_key to its names.")
    candidates = [] if words or text_key or options.pair_key else prose_columns(found)
    if unread := [one for one in candidates if one not in (*read, key, group)]:
        raise InputError(
            f"{path}: {unread} hold text, as well as {list(read)}. Set text_key to the one "
            "column to read, and pair_key to a second if the task is of pairs."
        )
    # Where the task is to name the language, that column does not divide it.
    present = {x.strip().casefold() for record in some for x in record.fields if x != key}
    others = [[x for x in own if x in present] for own in (_LANGUAGE_KEYS, ["split"], _ID_KEYS)]
    rows = []
    for number, record in enumerate(found):
        label = flagged[number] if flagged else _label(record, key, words, gaps)
        # A text stays as it is written, since only the tokenizer gives it its normal form.
        cells = (record.text(side).replace(PAIR, " ") for side in texts)
        sides = ["" if cell.strip() in ("", *gaps) else cell for cell in cells]
        text = _joined(record.value(words)) if words else PAIR.join(sides) if all(sides) else ""
        language, split, name = (_cell(record, keys, gaps) for keys in others)
        if text and label and split and split.lower() not in SPLITS:
            raise record.error(f"the split is {split[:40]!r}. Use train, dev or test.")
        where = language_code(language), SPLITS.get(split.lower(), ""), loose_form(name)
        shared = label_form(_cell(record, [group], gaps)) if group else ""
        rows.append(Row(text, label, *where, record.file, record.line, texts, shared))
    doubtful = set() if words else options.doubtful_words
    if unsure := [row for row in rows if row.text and row.label in doubtful]:
        listed = ",".join(sorted({row.label for row in unsure} | gaps))
        raise InputError(
            f"{path}, line {unsure[0].line}: {unsure[0].label!r} may be a label or an empty cell. "
            f"Set gaps to the words that mean an empty cell, as in {listed!r}. If the others, or "
            "all, are labels, add the word empty, or give it alone."
        )
    return rows


def _varied(found: Sequence[Record]) -> list[Record]:
    """Return some records with all the fields. To seek each usual name in all would be slow."""
    return [*found[:100], *{tuple(record.fields): record for record in found}.values()]


def _group_column(path: str, found: Sequence[Record], key: str, is_test: bool) -> str:
    """Name the column of `group_key`. A test from another source may have none."""
    if key and is_test and not any(record.key(key) for record in found):
        warn(f"{path}: has no column {key!r}, so its groups are not sought in training.")
        return ""
    return key and choose_field(path, found, "group", key)


def _cell(record: Record, keys: Sequence[str], gaps: set[str]) -> str:
    return "" if (text := record.text(*keys).strip()) in gaps else composed(text)


def _label(record: Record, key: str, words: str, gaps: set[str]) -> str:
    """Return a label, a list of them as JSON, or the tags of the column `words`."""
    if not isinstance(value := record.value(key), list) and not words:
        return _cell(record, [key], gaps)
    if not isinstance(value, list) or any(isinstance(one, dict | list) for one in value):
        raise record.error(f"{key!r} must be a flat list of labels. Fix it.")
    labels = [str(one) for one in value if one is not None]
    if words and not (isinstance(own := record.value(words), list) and len(own) == len(labels)):
        raise record.error(f"{words!r} and {key!r} differ in length. Tag each word.")
    return composed(_joined(labels)) if words else json.dumps(labels)


def _label_columns(
    path: str,
    found: Sequence[Record],
    usual: Sequence[str],
    texts: Sequence[str],
    label_key: str,
    is_test: bool,
) -> tuple[str, list[str]]:
    """Return the column of the labels, or else the columns of 0 and 1 that each stand for one."""
    some = _varied(found)
    listed = [found[0].key(key) or "" for key in label_key.split(",")]
    labelled = any(record.key(*([label_key] if label_key else usual)) for record in some)
    if not labelled and len(listed) > 1 and all(listed):
        return "", listed
    others = {*_LANGUAGE_KEYS, *_ID_KEYS, "split", "", "unnamed: 0", *map(str.casefold, texts)}
    unnamed = [key for key in found[0].fields if key.strip().casefold() not in others]
    values = {key: _flag_values(found, key) for key in ([] if label_key else unnamed)}
    flags = [key for key, own in values.items() if True in own]
    if not labelled and flags and len(values) > 1 and all(values.values()):
        return "", unnamed
    key = choose_field(path, some, "label", label_key, usual) if labelled or not is_test else ""
    flags = [one for one in flags if one != key]
    if key and len(flags) > 1 and key.strip().casefold() not in (usual[0], "label", "labels"):
        raise InputError(
            f"{path}: the labels could be in {key!r}, or in the columns of 0 and 1. Set label_key "
            f"to {key!r} or to {','.join(flags)!r}."
        )
    return key, []


def _flag_values(found: Sequence[Record], key: str) -> set[bool | None]:
    """Return what a column's cells mean, if nearly all are 0, 1 or a gap, and otherwise nothing."""
    cells = Counter(str(record.fields.get(key)).strip() for record in found)
    flags = [cell for cell in cells if cell.lower() in _FLAGS or cell in GAP_WORDS]
    is_flag = sum(cells[cell] for cell in flags) >= 0.9 * len(found)
    return {_FLAGS.get(cell.lower()) for cell in flags if is_flag}


def _flagged_labels(found: Sequence[Record], keys: Sequence[str], gaps: set[str]) -> list[str]:
    """Return each row's labels, from a column of 0 and 1 for each."""

    def flag(record: Record, key: str) -> bool | None:
        if (cell := _cell(record, [key], gaps)).lower() not in _FLAGS:
            raise record.error(
                f"{key!r} is {cell[:40]!r}, and must be 0 or 1. Fix it, add it to gaps if it means "
                "an empty cell, or set label_key to the columns of the labels."
            )
        return _FLAGS[cell.lower()]

    table = [[flag(record, key) for key in keys] for record in found]
    # An empty cell is a gap in a file that writes its zeros, and elsewhere is a zero.
    has_zeros = any(False in row for row in table)
    return [
        "" if has_zeros and None in row else json.dumps([*compress(keys, row)]) for row in table
    ]


def _refuse_word_per_row(path: str, top: Sequence[Record], text_key: str) -> None:
    """Refuse single words that have a sentence's number, or the tags of entities, beside them."""
    key = top[0].key(*([text_key] if text_key else [*_WORD_KEYS, *TEXT_KEYS]))
    if not key or sum(len(str(record.value(key)).split()) > 1 for record in top) > len(top) / 20:
        return
    for name in top[0].fields.keys() - {key}:
        cells = Counter(str(record.fields.get(name)).strip() for record in top)
        tags = "O" in cells and (2 * cells["O"] > len(top) or any(c[:2] == "B-" for c in cells))
        if tags or (_SENTENCE_ID.fullmatch(name.strip()) and 2 * len(cells) <= len(top)):
            raise InputError(f"{path}: one word per row is not read. Save the table as CoNLL.")


def _word_column(first: Record, text_key: str, label_key: str) -> str:
    """Name the column that lists a sentence's words, unless the whole text has a label."""
    labelled = not isinstance(first.value(*_LABEL_KEYS), list | None)
    if labelled and first.key(*TEXT_KEYS) and not label_key:
        return ""
    key = first.key(*([text_key] if text_key else _WORD_KEYS)) or ""
    words, tags = first.value(key), first.value(*([label_key] if label_key else _TAG_KEYS))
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
        words = [len(regex.findall(r"(?<!\S)\p{L}\p{M}*\p{L}", cell)) for cell in set(cells)]
        varied = sum(count > 1 for count in words) > len(cells) / 2 or max(words, default=0) > 7
        if varied or (cells and key.strip().casefold() in named):
            columns.append(key)
    return columns


def composed(text: str) -> str:
    """Join a label's letters to the marks that NFD parts from them, and reorder no others."""
    return min(text, unicodedata.normalize("NFC", text), key=len)


def _joined(words: Iterable[Any]) -> str:
    """Join words by spaces. A space inside one becomes a no-break space, so it stays one word."""
    return " ".join("\xa0".join(str(word).split()) or "\xa0" for word in words)


def _conll_rows(path: str, options: TaskOptions) -> list[Row]:
    if options.group_key:
        raise InputError(f"{path}: CoNLL has no column for group_key. Save the task as a table.")
    limited = _within_limits(path, text_lines(path, options.encoding))
    return [
        Row(_joined(one.words), composed(_joined(one.tags)), "", "", one.id, path, one.line, ())
        for one in read_conll(path, limited, options.text_key, options.label_key)
    ]


def label_form(label: str) -> str:
    """Return a label as it is written, less what cannot be seen. `1.0` is `1`."""
    visible = "".join(c for c in composed(label) if unicodedata.category(c) != "Cf")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(visible.split()))


def loose_form(label: str) -> str:
    """Return what is the same in `IT` and `it`, and in `007` and `7`."""
    form = label_form(unicodedata.normalize("NFKC", label)).casefold()
    return str(int(form)) if form.removeprefix("-").isdecimal() and len(form) < 20 else form
