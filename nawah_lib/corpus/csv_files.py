"""Records from CSV and TSV, as spreadsheets and scripts write them."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import islice

from nawah_lib.corpus.faults import Fault, find_key, missing_text, too_large
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.text import lines
from nawah_lib.runs.errors import InputError

HEADER_LINES = 50  # Titles and notes may fill this many lines above the header.
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # In a table of one column, a comma is text.

Line = tuple[int, str] | Fault


class _Lines:
    """A file's lines, which can be put back when a quote turns out not to open a cell."""

    def __init__(self, source: Iterator[Line]) -> None:
        self.source = source
        self.ahead: deque[Line] = deque()
        self.in_cell = False  # Inside a quoted cell that is too large to keep

    def __iter__(self) -> Iterator[Line]:
        return self

    def __next__(self) -> Line:
        return self.ahead.popleft() if self.ahead else next(self.source)


def _cells(text: str, separator: str) -> list[str]:
    return next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])


def _header(source: _Lines, location: str, key: str, tabs: bool) -> tuple[list[str], str] | None:
    """Return the columns' names and the separator: those of the first line that names `key`."""
    widest: tuple[int, list[str]] = (0, [])
    for line in islice(source, HEADER_LINES):
        if isinstance(line, Fault):
            if widest[1] and line.reason != "bad_encoding":
                break
            raise InputError(line.describe(location))
        splits = [(_cells(line[1], mark), mark) for mark in _SEPARATORS]
        for cells, mark in sorted(splits, key=lambda split: -len(split[0])):
            if find_key(cells, key) is not None:
                alone = "\t" if tabs else _NO_SEPARATOR
                return [cell.strip() for cell in cells], mark if len(cells) > 1 else alone
            if line[1].strip() and len(widest[1]) < min(len(cells), 2):
                widest = line[0], cells
    if widest[1]:
        raise InputError(missing_text(widest[0], key, widest[1]).describe(location))
    return None


def _quoted_row(
    first: tuple[int, str], source: _Lines, separator: str, columns: int, limit: int
) -> list[str] | Fault:
    """Read a row that holds a quote, and so may go on over several lines."""
    taken: list[Line] = []
    size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        yield first[1] + "\n"
        for line in source:
            taken.append(line)
            if isinstance(line, tuple):
                size += len(line[1].encode()) + 1
                if size > limit:
                    return
                yield line[1] + "\n"
            elif line.reason != "bad_encoding":
                return

    row: list[str] | Fault
    try:
        row = next(csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        cause = f"a quote is not closed where its cell ends ({error}). Double the quotes in a cell."
        row = Fault("broken", first[0], cause)
    fault = next((line for line in taken if isinstance(line, Fault)), None)
    texts = [line[1] for line in (first, *taken) if isinstance(line, tuple)]
    # Many TSV files quote nothing, and their texts start with a quotation mark now and then.
    if separator == "\t" and first[1].count("\t") == columns - 1:
        rows_too = taken and columns > 1 and all(t.count("\t") == columns - 1 for t in texts)
        if rows_too or (isinstance(row, Fault) and (size <= limit or columns > 1) and not fault):
            source.ahead.extendleft(reversed(taken))
            return first[1].split("\t")
    if size > limit or (fault and fault.reason == "too_large"):
        source.in_cell = sum(text.count('"') for text in texts) % 2 == 1
        return too_large(first[0], limit)
    if isinstance(row, Fault) and not fault:
        source.ahead.extendleft(reversed(taken))
    return fault or row


def table_records(
    location: str, options: ReadOptions, tabs: bool = False
) -> Iterator[tuple[int, dict[str, str]] | Fault]:
    """Yield each row as a map from its header's names, with the line on which it begins."""
    csv.field_size_limit(2**31 - 1)  # The limit that counts is applied to lines, before parsing.
    source = _Lines(lines(location, options, quoted=True))
    if (header := _header(source, location, options.text_key, tabs)) is None:
        return
    names, separator = header
    named = max(place for place, name in enumerate(names, 1) if name)
    overlong = 0
    for line in source:
        if isinstance(line, Fault):
            if not source.in_cell or line.reason == "cut_file":
                yield line
            overlong = line.line
            continue
        # A TSV file may quote nothing, and then a plain row shows that no cell was open.
        plain = separator == "\t" and '"' not in line[1] and 0 < line[1].count("\t") == named - 1
        if line[0] == overlong or (source.in_cell and not plain):
            source.in_cell ^= line[1].count('"') % 2 == 1
            continue
        source.in_cell = False
        row: list[str] | Fault = line[1].split(separator)
        if '"' in line[1]:
            row = _quoted_row(line, source, separator, len(names), options.max_document_bytes)
        if isinstance(row, Fault):
            yield row
        elif not any(cell.strip() for cell in row):
            continue
        elif len(row) < named or any(cell.strip() for cell in row[len(names) :]):
            cause = (
                f"{len(row)} cells, but the header has {len(names)}. "
                "Mend the row: a cell that holds the separator or a line break needs quotes."
            )
            yield Fault("broken", line[0], cause)
        else:
            record: dict[str, str] = {}
            for name, cell in zip(names, row, strict=False):
                record.setdefault(name, cell.strip(" "))
            yield line[0], record
