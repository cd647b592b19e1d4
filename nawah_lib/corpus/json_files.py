"""Records from JSON Lines, and from a JSON array that is never loaded whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nawah_lib.corpus.faults import Fault, find_key, missing_text, too_large
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.source import CutFileError
from nawah_lib.corpus.text import blocks, chunks, decode

_BLANK = re.compile(r"[\s\ufeff\u200b-\u200f\x00\x1a]*")  # What an editor shows as a blank line
_STRING_BODY = re.compile(rb'(?:[^"\\\n]++|\\.)*+')
_MARK = re.compile(rb'["\[\]{}]')
_VALUE = re.compile(rb"[^\s,]")

Record = tuple[int, Any]
"""The line on which a record begins, and its value."""


def parse(data: bytes, line: int, encoding: str) -> Record | Fault | None:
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


def text_of(record: Record, key: str) -> bytes | Fault:
    """Return a record's text: its field `key`, or itself if it is a string."""
    line, value = record
    if isinstance(value, dict):
        if (name := find_key(value, key)) is None:
            return missing_text(line, key, value)
        if (value := value[name]) is None:
            return b""
    if not isinstance(value, str):
        found = json.dumps(value)[:40]
        return Fault("broken", line, f"{key!r} must be text, but found {found}. Check text_key.")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        return Fault(
            "bad_encoding",
            line,
            f"the text holds a lone surrogate, \\u{ord(value[error.start]):04x}: half of a "
            "character. Mend or delete it.",
        )


def _parse_block(first: int, block: bytes, encoding: str) -> Iterator[Record | Fault]:
    for line, data in enumerate(block.split(b"\n"), first):
        if record := parse(data, line, encoding):
            yield record


def line_records(location: str, options: ReadOptions) -> Iterator[Record | Fault]:
    """Yield the records of a JSON Lines file."""
    for block in blocks(chunks(location, options), options.max_document_bytes):
        if isinstance(block, Fault):
            yield block
        else:
            yield from _parse_block(block[0], block[2], options.encoding)


def line_texts(
    location: str, options: ReadOptions, start: int = 0, stop: int | None = None
) -> Iterator[bytes | Fault]:
    """Yield the texts of a JSON Lines file, or of the lines that begin in a range of it."""
    for block in blocks(chunks(location, options, start, stop), options.max_document_bytes):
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

    def feed(self, chunk: bytes) -> Iterator[Record | Fault]:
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


def array_records(location: str, options: ReadOptions) -> Iterator[Record | Fault]:
    """Yield the objects or strings of a JSON array, or objects that follow one another."""
    splitter = _Splitter(options)
    try:
        for chunk in chunks(location, options):
            yield from splitter.feed(chunk)
        if splitter.in_array or splitter.depth or splitter.in_string:
            raise CutFileError("the JSON is cut short: it never closes. Copy or save it again.")
    except CutFileError as error:
        yield Fault("cut_file", splitter.line, str(error))
