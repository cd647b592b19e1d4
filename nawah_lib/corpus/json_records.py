"""Records from JSON Lines and JSON arrays, and the text in a record."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nawah_lib.corpus.fields import field_names, find_path, missing_field, value_at
from nawah_lib.corpus.options import Fault, ReadOptions, UnreadableError, too_large, truncated
from nawah_lib.corpus.text import block_lines, blocks, decoded

_BLANK = re.compile(r"[\s\ufeff\u200b-\u200f]*")  # What an editor shows as a blank line
_BETWEEN = re.compile(r"[\s\ufeff\0\x1a,]*")
_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string has one meaning.

Numbered = tuple[int, Any]
"""The line on which a record begins, and its value."""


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
        half = f"a lone surrogate, \\u{ord(text[error.start]):04x}: half of a character"
        return Fault("bad_encoding", line, f"the text holds {half}. Fix or delete it.")


def text_of(record: Numbered | Fault, key: str) -> bytes | Fault:
    """Return a record's text: its field `key`, or itself if it is a string."""
    if isinstance(record, Fault):
        return record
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


def _invalid(error: Exception, line: int) -> Fault:
    cause = "nested too deeply, or a number too long"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return Fault("broken", line, f"not valid JSON ({cause}). Fix or delete it.")


def _block_records(first: int, block: bytes) -> Iterator[Numbered | Fault]:
    for line in block_lines(first, block):
        if isinstance(line, Fault):
            yield line
        elif not _BLANK.fullmatch(line[1]):
            try:
                yield line[0], _DECODER.decode(line[1])
            except (RecursionError, ValueError) as error:
                yield _invalid(error, line[0])


def line_records(parts: Iterator[bytes], options: ReadOptions) -> Iterator[Numbered | Fault]:
    """Yield the records of JSON Lines."""
    for block in blocks(parts, options.max_document_bytes):
        yield from [block] if isinstance(block, Fault) else _block_records(block[0], block[2])


def line_texts(parts: Iterator[bytes], options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield the texts of JSON Lines, faster than `line_records` would."""
    for block in blocks(parts, options.max_document_bytes):
        if isinstance(block, Fault):
            yield block
        elif texts := _clean_texts(block[2], block[1], options.text_key):
            yield from texts
        else:
            yield from (text_of(one, options.text_key) for one in _block_records(*block[::2]))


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


class _Window:
    """The unread part of a stream of text, as far as it has been fetched."""

    def __init__(self, parts: Iterator[str]) -> None:
        self.parts, self.text, self.at, self.line = parts, "", 0, 1

    def advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def fetch(self) -> bool:
        """Double the window, so that a long record is parsed few times. False at the end."""
        held = [self.text[self.at :]]
        wanted = len(held[0])
        while wanted >= 0 and (part := next(self.parts, "")):
            held.append(part)
            wanted -= len(part)
        self.text, self.at = "".join(held), 0
        return len(held) > 1

    def peek(self) -> str:
        """Pass what lies between two values, and return the next character, if there is one."""
        while True:
            self.advance(_BETWEEN.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.fetch():
                return self.text[self.at : self.at + 1]

    def value(self, options: ReadOptions) -> Numbered | Fault:
        """Parse the next value. After one that is not JSON, nothing tells where the next starts."""
        line, limit = self.line, options.max_document_bytes
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
                break
            except (RecursionError, ValueError) as error:
                at_end = getattr(error, "pos", 0) > len(self.text) - 12
                if not (at_end or "Unterminated" in str(error)):
                    line += self.text.count("\n", self.at, getattr(error, "pos", 0))
                    fault = replace(_invalid(error, line), reason="cut_file")
                    raise UnreadableError(fault) from None
            if len(self.text) - self.at > options.buffer_bytes:
                raise UnreadableError(replace(too_large(line, limit), fatal=True))
            if not self.fetch():
                raise truncated(
                    "the JSON is truncated or not valid. Fix it, or save it again.", line
                )
        size = len(self.text[self.at : end].encode())
        self.advance(end)
        return too_large(line, limit) if size > limit else (line, value)


def array_records(parts: Iterator[bytes], options: ReadOptions) -> Iterator[Numbered | Fault]:
    """Yield the values of a JSON array, or values that follow one another, without loading all."""
    window, in_array = _Window(decoded(parts, "utf-8")), False
    while mark := window.peek():
        if mark == "[]"[in_array]:
            in_array = not in_array
            window.advance(window.at + 1)
        else:
            yield window.value(options)
    if in_array:
        raise truncated("the JSON is truncated: it never closes. Save it again.", window.line)
