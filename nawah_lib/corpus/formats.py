"""Records from JSON Lines, JSON arrays, CSV, TSV and xlsx."""

import csv
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

from nawah_lib.corpus.options import (
    Fault,
    Keys,
    ReadOptions,
    Verbatim,
    field_names,
    find_key,
    find_path,
    missing_field,
    too_large,
    value_at,
)
from nawah_lib.corpus.streams import CutFileError, Source
from nawah_lib.corpus.text import blocks, chunks, decode, lines
from nawah_lib.runs.errors import InputError

_BLANK = re.compile(r"[\s\ufeff\u200b-\u200f\x00\x1a]*")  # What an editor shows as a blank line
_STRING_BODY = re.compile(rb'(?:[^"\\\n]++|\\.)*+')
_MARK = re.compile(rb'["\[\]{}]')
_VALUE = re.compile(rb"[^\s,]")

Numbered = tuple[int, Any]
"""The line on which a record begins, and its value."""


def parse(data: bytes, line: int, encoding: str) -> Numbered | Fault | None:
    """Parse one record that begins on `line`; a blank one gives None."""
    text = decode(data, line, encoding)
    if isinstance(text, Fault):
        return text
    try:
        return line, json.loads(text, strict=False)  # A raw tab in a string has one meaning.
    except json.JSONDecodeError as error:
        if _BLANK.fullmatch(text):
            return None
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        line += error.lineno - 1
    except (RecursionError, ValueError):
        cause = "nested too deeply, or a number too long"
    return Fault("broken", line, f"not valid JSON ({cause}). Mend or delete it.")


def as_text(value: Any, key: str, line: int) -> str | Fault:
    """Return a string as it is, nothing as "", and a list of paragraphs with one on each line."""
    if isinstance(value, list) and all(isinstance(part, str | None) for part in value):
        return "\n".join(part for part in value if part is not None)
    if isinstance(value, str | None):
        return value or ""
    found = json.dumps(value, default=str, ensure_ascii=False)[:40]
    cause = f"{key!r} must be text, but found {found}. Check that it is the right field."
    return Fault("broken", line, cause.encode(errors="backslashreplace").decode())


def as_utf8(text: str, line: int) -> bytes | Fault:
    """Encode a text. JSON can spell half of a surrogate pair, which no tokenizer accepts."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        return Fault(
            "bad_encoding",
            line,
            f"the text holds a lone surrogate, \\u{ord(text[error.start]):04x}: half of a "
            "character. Mend or delete it.",
        )


def text_of(record: Numbered, key: str) -> bytes | Fault:
    """Return a record's text: its field `key`, or itself if it is a string."""
    line, value = record
    if isinstance(value, dict):
        if not (path := find_path(value, key)):
            return missing_field(line, {"text": [key]}, field_names(value))
        value = value_at(value, path)
    elif not isinstance(value, str):
        found = f"{key!r} must be text, but the record is {json.dumps(value)[:40]}."
        return Fault("broken", line, f"{found} Make it an object or a string.")
    text = as_text(value, key, line)
    return text if isinstance(text, Fault) else as_utf8(text, line)


def _parse_block(first: int, block: bytes, encoding: str) -> Iterator[Numbered | Fault]:
    for line, data in enumerate(block.split(b"\n"), first):
        if data and (record := parse(data, line, encoding)):
            yield record


def line_records(source: Source, options: ReadOptions) -> Iterator[Numbered | Fault]:
    """Yield the records of a JSON Lines file."""
    for block in blocks(chunks(source, options), options.max_document_bytes):
        if isinstance(block, Fault):
            yield block
        else:
            yield from _parse_block(block[0], block[2], options.encoding)


def line_texts(
    source: Source, options: ReadOptions, start: int = 0, stop: int | None = None
) -> Iterator[bytes | Fault]:
    """Yield the texts of a JSON Lines file, or of the lines that begin in a range of it."""
    for block in blocks(chunks(source, options, start, stop), options.max_document_bytes):
        if isinstance(block, Fault):
            yield block
        elif texts := _clean_texts(block[2], block[1], options.text_key):
            yield from texts
        else:
            for record in _parse_block(block[0], block[2], options.encoding):
                yield record if isinstance(record, Fault) else text_of(record, options.text_key)


def _clean_texts(block: bytes, lines: int, key: str) -> list[bytes] | None:
    """Return the texts if each line plainly holds one, and None if any needs a closer look.

    Arrow's parser lets other threads run, and goes from UTF-8 to UTF-8 with no `str` between.
    """
    if len(block) < 1 << 14 or not block.startswith(b"{"):
        return None
    import pyarrow as pa
    import pyarrow.json

    try:
        column = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(
                explicit_schema=pa.schema([(key, pa.string())]), unexpected_field_behavior="ignore"
            ),
        )[0]
        column.validate(full=True)
    except pa.ArrowInvalid:
        return None
    if len(column) != lines or column.null_count:
        return None
    return [text for chunk in column.chunks for text in chunk.view(pa.binary()).to_pylist()]


class _Splitter:
    """Find where the values of an array, or of a run of objects, begin and end.

    Only brackets and strings are followed here. The JSON parser judges each value.
    """

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.buffer = bytearray()  # From the start of the open value, if that is being kept
        self.line = 1  # The line on which the buffer starts
        self.at = 0
        self.depth = 0
        self.in_string = self.in_array = self.closed = self.lost = False
        self.opening = b""  # The first value's first byte

    def _drop(self, count: int) -> None:
        self.line += self.buffer.count(b"\n", 0, count)
        del self.buffer[:count]
        self.at -= count

    def _begin(self) -> Iterator[Fault]:
        """Take the next byte that lies between values."""
        mark = bytes(self.buffer[:1])
        self.at = 1
        if mark == b"[" and not (self.in_array or self.opening or self.closed):
            self.in_array = True
        elif mark == b"]" and self.in_array:
            self.in_array, self.closed = False, True
        elif mark in b'{"' and mark == (self.opening or mark) and not self.closed:
            self.opening, self.lost = mark, False
            self.in_string, self.depth = mark == b'"', int(mark == b"{")
        elif not self.lost:
            self.lost = True
            found = self.buffer[:20].decode(errors="replace").split("\n")[0]
            cause = f"not valid JSON: a record was expected, but found {found!r}."
            yield Fault("broken", self.line, f"{cause} Mend or delete it.")

    def _advance(self) -> bool:
        """Pass the next string or bracket of the open value; False if it has not come yet."""
        if self.in_string:
            body = _STRING_BODY.match(self.buffer, self.at)
            self.at = body.end() if body else self.at
            if self.buffer[self.at : self.at + 2] in (b"", b"\\"):
                return False
            # No string spans lines. The value is broken, and the next line gets a fresh start.
            self.depth = self.depth if self.buffer[self.at] == ord('"') else 0
            self.in_string, self.at = False, self.at + 1
            return True
        mark = _MARK.search(self.buffer, self.at)
        self.at = mark.end() if mark else len(self.buffer)
        if mark:
            self.in_string = mark[0] == b'"'
            self.depth += (mark[0] in b"[{") - (mark[0] in b"]}")
        return bool(mark)

    def feed(self, chunk: bytes) -> Iterator[Numbered | Fault]:
        """Yield the values that end in `chunk`."""
        self.buffer += chunk
        while True:
            if not (self.depth or self.in_string):
                value = _VALUE.search(self.buffer, self.at)
                self._drop(value.start() if value else len(self.buffer))
                self.at = 0
                if not value:
                    return
                yield from self._begin()
                continue
            advanced = self._advance()
            if self.at > self.options.max_document_bytes and not self.lost:
                self.lost = True
                yield too_large(self.line, self.options.max_document_bytes)
            if self.lost:
                self._drop(self.at)
            elif not (self.depth or self.in_string):
                record = parse(bytes(self.buffer[: self.at]), self.line, self.options.encoding)
                self.lost = isinstance(record, Fault)
                yield from filter(None, [record])
            if not advanced:
                return


def array_records(source: Source, options: ReadOptions) -> Iterator[Numbered | Fault]:
    """Yield the objects or strings of a JSON array, or objects that follow one another."""
    splitter = _Splitter(options)
    try:
        for chunk in chunks(source, options):
            yield from splitter.feed(chunk)
        if splitter.in_array or splitter.depth or splitter.in_string:
            raise CutFileError("the JSON is cut short: it never closes. Copy or save it again.")
    except CutFileError as error:
        yield Fault("cut_file", splitter.line, str(error))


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


def _header(
    rest: _Lines, location: str, options: ReadOptions, keys: Keys, tabs: bool
) -> tuple[list[str], str] | Fault | None:
    """Return the columns' names and the separator: those of the first line that names a key."""
    widest: tuple[int, list[str]] = (0, [])
    fence = 0
    for line in islice(rest, HEADER_LINES):
        if isinstance(line, Fault):
            if widest[1] and line.reason != "bad_encoding" and not line.fatal:
                break
            if line.reason == "cut_file":
                return line
            raise InputError(line.describe(location, options))
        fence = line[0] if line[1].startswith("```") else fence
        splits = [(_cells(line[1], mark), mark) for mark in _SEPARATORS]
        for cells, mark in sorted(splits, key=lambda split: -len(split[0])):
            if any(find_key(cells, key) is not None for usual in keys.values() for key in usual):
                if fence and len(cells) == 1:  # The closing one would pass for a row.
                    cause = "the table lies in a Markdown fence. Delete both lines of backticks."
                    raise InputError(Fault("broken", fence, cause).describe(location))
                alone = "\t" if tabs else _NO_SEPARATOR
                return [cell.strip() for cell in cells], mark if len(cells) > 1 else alone
            if line[1].strip() and len(widest[1]) < min(len(cells), 2):
                widest = line[0], cells
    if widest[1]:
        raise InputError(missing_field(widest[0], keys, widest[1]).describe(location))
    return None


def _quoted_row(
    first: tuple[int, str], rest: _Lines, separator: str, columns: int, limit: int
) -> list[str] | Fault:
    """Read a row that holds a quote, and so may go on over several lines."""
    taken: list[Line] = []
    size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        yield first[1] + "\n"
        for line in rest:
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
        unclosed = isinstance(row, Fault) and (size <= limit or columns > 1) and not fault
        if rows_too or unclosed or (isinstance(row, list) and len(row) < columns):
            rest.ahead.extendleft(reversed(taken))
            return first[1].split("\t")
    if size > limit or (fault and fault.reason == "too_large"):
        rest.in_cell = sum(text.count('"') for text in texts) % 2 == 1
        return too_large(first[0], limit)
    if isinstance(row, Fault) and not fault:
        rest.ahead.extendleft(reversed(taken))
    return fault or row


def _distinct(names: Sequence[str]) -> list[str]:
    """Number the columns that repeat a name, as pandas does: `note`, `note.1`."""
    found: dict[str, None] = {}
    for name in names:
        numbered = (f"{name}.{number}" for number in count(1))
        free = next(one for one in numbered if one not in found and one not in names)
        found[free if name in found else name] = None
    return list(found)


def sheet_records(source: Source, options: ReadOptions, keys: Keys) -> Iterator[Numbered]:
    """Yield the rows of the one sheet of a workbook whose header names one of `keys`."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise InputError(f"{source.name}: xlsx needs `pip install python-calamine`.") from None
    try:
        with source.seekable() as file:
            book = CalamineWorkbook.from_filelike(file)
        cells = {name: book.get_sheet_by_name(name).to_python(False) for name in book.sheet_names}
    except CalamineError as error:
        raise InputError(
            f"{source.name}: cannot be read as xlsx ({error}). Save it again."
        ) from None
    headers: dict[str, int] = {}
    sheets: dict[str, list[list[str]]] = {}
    for name, own in cells.items():
        # A sheet holds every number as a float.
        sheets[name] = rows = [
            [str(c).removesuffix(".0") if type(c) is float else str(c) for c in r] for r in own
        ]
        for number, row in enumerate(rows[:HEADER_LINES], 1):
            if any(find_key(row, key) is not None for usual in keys.values() for key in usual):
                headers.setdefault(name, number)
    if not headers:
        first = next((row for rows in sheets.values() for row in rows if any(row)), [])
        raise InputError(missing_field(0, keys, first).describe(source.name))
    if len(headers) > 1:
        raise InputError(f"{source.name}: the sheets {list(headers)} all fit. Save each as a file.")
    ((name, start),) = headers.items()
    names = [cell.strip() for cell in sheets[name][start - 1]]
    if verbatim := isinstance(options, Verbatim):
        names = _distinct(names)
    for number, row in enumerate(sheets[name][start:], start + 1):
        if verbatim or any(row):
            yield number, dict(zip(names, row, strict=True))


def table_records(
    source: Source, options: ReadOptions, keys: Keys, tabs: bool, columns: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, str]] | Fault]:
    """Yield each row as a map from its header's names, with the line on which it begins.

    `columns` stand in for the header of a TSV file that has none.
    """
    csv.field_size_limit(2**31 - 1)  # The limit that counts is applied to lines, before parsing.
    rest = _Lines(lines(source, options, quoted=True))
    header = (list(columns), "\t") if columns else _header(rest, source.name, options, keys, tabs)
    if not isinstance(header, tuple):
        yield from filter(None, [header])
        return
    names, separator = header
    named = max(place for place, name in enumerate(names, 1) if name)
    overlong, verbatim = 0, isinstance(options, Verbatim)
    if verbatim:
        names = _distinct(names)
    for line in rest:
        if isinstance(line, Fault):
            if not rest.in_cell or line.reason == "cut_file" or line.fatal:
                yield line
            overlong = line.line
            continue
        if not line[1] and not verbatim:
            continue
        # A TSV file may quote nothing, and then a plain row shows that no cell was open.
        plain = separator == "\t" and '"' not in line[1] and 0 < line[1].count("\t") == named - 1
        if line[0] == overlong or (rest.in_cell and not plain):
            rest.in_cell ^= line[1].count('"') % 2 == 1
            continue
        rest.in_cell = False
        if columns:
            line = line[0], line[1].strip(" \t")  # Spreadsheets pad rows with tabs.
        row: list[str] | Fault = line[1].split(separator)
        if '"' in line[1]:
            row = _quoted_row(line, rest, separator, len(names), options.max_document_bytes)
            if columns and isinstance(row, list) and not "".join(row).strip():
                row = line[1].split(separator)  # A word may be nothing but quotation marks.
        if isinstance(row, Fault):
            yield row
        elif verbatim and named <= len(row) and not "".join(row[len(names) :]).strip():
            yield line[0], dict(zip(names, row, strict=False))
        elif [cell.strip() for cell in row] == names or not any(cell.strip() for cell in row):
            continue  # Files joined end to end repeat their header.
        elif len(row) < named or any(cell.strip() for cell in row[len(names) :]):
            cause = (
                f"{len(row)} cells, but the header has {len(names)}. "
                "Mend the row: a cell that holds the separator or a line break needs quotes."
            )
            if columns:
                cause = (
                    f"expected {' and '.join(columns)} with one tab between, but found "
                    f"{line[1][:60]!r}. Mend or delete it."
                )
            yield Fault("broken", line[0], cause)
        else:
            record: dict[str, str] = {}
            for name, cell in zip(names, row, strict=False):
                record.setdefault(name, cell.strip(" "))
            yield line[0], record
