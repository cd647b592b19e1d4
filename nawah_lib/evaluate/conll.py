"""Read CoNLL: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from nawah_lib.runs.errors import InputError


class Sentence(NamedTuple):
    """A tagged sentence. Its id is empty unless a comment gives one."""

    line: int
    id: str
    words: list[str]
    tags: list[str]


def read_conll(path: str, lines: Iterable[tuple[int, str]], label_key: str) -> list[Sentence]:
    """Return the sentences in a file's numbered lines. `label_key` is the tags' column, from 1."""
    blocks = list(_blocks(path, lines))
    table = [cells for _, _, own in blocks for cells in own]
    if not table:
        raise InputError(f"{path}: holds no example. Give each word a line with its tag.")
    column = width = len(table[0])
    if numbered := width > 2 and all(re.fullmatch(r"\d+([-.]\d+)?", one[0]) for one in table):
        # CoNLL-U has its universal tag fourth, and numbered files of entities have theirs third.
        column = 4 if width >= 8 else 3 if any(cells[2] == "O" for cells in table) else width
    if label_key and label_key not in map(str, range(1, width + 1)):
        raise InputError(f"{path}: CoNLL has no header. Set label_key to a number, 1 to {width}.")
    sentences, column = [], int(label_key or column) - 1
    for line, name, own in blocks:
        # A multiword token (1-2) is tagged by its words, and an empty node (1.1) is no word.
        kept = [cells for cells in own if not numbered or cells[0].isdecimal()]
        words, tags = ([cells[i] for cells in kept] for i in (numbered, column))
        sentences.append(Sentence(line, name, words, tags))
    return sentences


def _blocks(
    path: str, lines: Iterable[tuple[int, str]]
) -> Iterator[tuple[int, str, list[list[str]]]]:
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
