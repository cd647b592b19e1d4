"""Read CoNLL: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from nawah_lib.corpus.fields import Keys
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.streams import open_source
from nawah_lib.corpus.tables import names_key
from nawah_lib.corpus.text import Line, first_lines
from nawah_lib.runs.errors import InputError

CONLL = (".conll", ".conllu", ".iob", ".iob2", ".bio")


class Sentence(NamedTuple):
    """A tagged sentence. Its id is empty unless a comment gives one."""

    line: int
    id: str
    words: list[str]
    tags: list[str]


def starts_as_conll(path: str, options: ReadOptions, keys: Keys) -> bool:
    """Whether a file opens with several tagged sentences, and no header that names a key."""
    with open_source(path) as source:
        lines = first_lines(source, options)
    try:
        tables = [table for _, _, table in _blocks(path, lines)]
    except InputError:
        return False
    sentences = sum(len(own) > 1 and all(" " not in row[0] for row in own) for own in tables)
    return sentences > 2 and not names_key(tables[0][0], keys)


def read_conll(
    path: str, lines: Iterable[Line], text_key: str = "", label_key: str = ""
) -> list[Sentence]:
    """Return the sentences in a file's lines. The keys number the words' and the tags' columns."""
    blocks = list(_blocks(path, lines))
    table = [cells for _, _, own in blocks for cells in own]
    if not table:
        raise InputError(f"{path}: holds no example. Give each word a line with its tag.")
    numbered = len(table[0]) > 2 and all(re.fullmatch(r"\d+([-.]\d+)?", one[0]) for one in table)
    sentences, columns = [], _columns(path, table, numbered, text_key, label_key)
    for line, name, own in blocks:
        # A multiword token (1-2) is tagged by its words, and an empty node (1.1) is no word.
        kept = [cells for cells in own if not numbered or cells[0].isdecimal()]
        words, tags = ([cells[column - 1] for cells in kept] for column in columns)
        sentences.append(Sentence(line, name, words, tags))
    return sentences


def _columns(
    path: str, table: Sequence[list[str]], numbered: bool, text_key: str, label_key: str
) -> tuple[int, int]:
    """Return the columns of the words and of the tags, from 1."""
    values = {n: set(column) for n, column in enumerate(zip(*table, strict=True), 1)}
    first, last = 1 + numbered, len(values)
    advice = f"Set text_key and label_key to the columns of the words and the tags, 1 to {last}."
    if numbered:
        # CoNLL-U has its universal tag fourth, and numbered files of entities have theirs third.
        last = 4 if last >= 8 else 3 if "O" in values[3] else last
    # A text_key that is a name is meant for the tables among a run's files.
    words, tags = text_key if text_key.isdecimal() else "", label_key
    if not {words, tags} <= {"", *map(str, values)} or words == tags != "":
        raise InputError(f"{path}: CoNLL has no header, and two columns are read. {advice}")
    if words or tags:
        is_reversed = words == str(last) or tags == str(first)
    else:
        is_reversed = all(re.fullmatch("O|[BIESLU]-.+", cell) for cell in values[first])
        if not is_reversed and 2 * len(values[first]) < len(values[last]):
            raise InputError(f"{path}: its tags may come before its words. {advice}")
    first, last = (last, first) if is_reversed else (first, last)
    return int(words or first), int(tags or last)


def _blocks(path: str, lines: Iterable[Line]) -> Iterator[tuple[int, str, list[list[str]]]]:
    """Yield each sentence's first line, its id and its lines' cells."""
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
