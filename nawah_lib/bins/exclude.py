"""The texts that must not reach the bins: every text in some files, as an index of overlap."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from nawah_lib.bins.overlap import Overlap
from nawah_lib.corpus.formats import HEADER_LINES
from nawah_lib.corpus.options import ReadOptions, with_encoding
from nawah_lib.corpus.read import records
from nawah_lib.corpus.spans import survey
from nawah_lib.runs.errors import InputError

# A shorter text, such as a label or "Thank you", occurs all over a corpus by chance. So it rules
# out only the documents that are its copies.
MIN_WORDS_INSIDE = 4
MAX_CHARACTERS = 100_000_000  # The index takes about 20 bytes for each.


def index_excluded(files: Sequence[str], encoding: str = "auto") -> Overlap:
    """Index every text in `files`, whichever field or column holds it."""
    texts: dict[str, None] = {}
    size = 0
    for file in files:
        text = ""
        for text in filter(str.strip, _file_texts(file, encoding)):
            texts[text] = None
            if (size := size + len(text)) > MAX_CHARACTERS:
                raise InputError(
                    f"{file}: with this file, exclude has more than the limit of "
                    f"{MAX_CHARACTERS:,} characters. Name only the text that is held out."
                )
        if not text:
            raise InputError(f"{file}: it holds no text to exclude. Check the file.")
    return Overlap(texts, inside=MIN_WORDS_INSIDE)


def _file_texts(file: str, encoding: str) -> Iterator[str]:
    keys = None
    if (kind := survey(file, with_encoding(encoding)).kind) in ("csv", "tsv"):
        # The reader finds a header by a column's name, and these may be any. A table may also
        # have no header, so its first row is text as well.
        keys = {"text": _header(file, encoding, kind)}
        yield from (name for name in keys["text"] if len(name.split()) > 1)
    for record in records(file, encoding=encoding, keys=keys, plain=True):
        yield from _strings(record.fields)


def _header(file: str, encoding: str, kind: str) -> list[str]:
    """Return the cells of a table's first row, below any title."""
    lines = records(file, ReadOptions(file_format="text", encoding=encoding), plain=True)
    rows = [
        re.split("\t" if kind == "tsv" or "\t" in text else "[,;|]", text)
        for text in (line.fields["text"] for line in islice(lines, HEADER_LINES))
        if not text.startswith("sep=")  # Excel's note of the separator
    ]
    has_columns = 2 * sum(len(row) > 1 for row in rows) > len(rows)
    header = next((row for row in rows if len(row) > 1 or not has_columns), [])
    return [cell.strip('" ') for cell in header]


def _strings(value: Any) -> Iterator[str]:
    """Yield the strings in a record, however deeply they lie."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _strings(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
        if len(value) > 1 and all(isinstance(item, str) and " " not in item for item in value):
            yield " ".join(value)  # A sentence as a list of words, as tagging tasks have it
