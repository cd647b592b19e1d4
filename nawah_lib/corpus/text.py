"""Bytes as numbered lines of text, in the encoding that is declared.

A line ends at LF, CRLF or CR, and at nothing else: U+2028 and form feeds are text.
"""

import codecs
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nawah_lib.corpus.options import (
    MIB,
    Fault,
    GivenOptions,
    ReadOptions,
    UnreadableError,
    too_large,
)
from nawah_lib.corpus.streams import HEAD, Source, open_source
from nawah_lib.runs.files import LIBRARY

MAX_BLANK_LINES = 1 << 21  # In a row. A spreadsheet may export a million.
_CONTROLS = bytes([*range(9), *range(14, 27)])  # A twelfth of random bytes, and no part of text
_CLUSTER = re.compile(b"[%b](?:[^%b]{0,20}[%b]){3}" % ((_CONTROLS,) * 3))  # Four, close together
_MARKS: dict[bytes | tuple[bytes, ...], str] = {
    codecs.BOM_UTF8: "utf-8",
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",  # It starts like UTF-16's.
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}

Line = tuple[int, str]
"""A line's number from 1, and its text without the line end."""


def encoding_of(head: bytes, options: ReadOptions) -> str:
    """Name the codec of a file: that of its byte-order mark, or the one given, or UTF-8."""
    given = "utf-8" if options.encoding in ("auto", "") else codecs.lookup(options.encoding).name
    given = given.removesuffix("-sig")
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), given)


def preview(source: Source, options: ReadOptions) -> str:
    """Return the start of a file, only to tell its layout by."""
    return source.head.decode(encoding_of(source.head, options), "replace").lstrip("\ufeff \r\n")


def first_lines(source: Source, options: ReadOptions) -> list[Line]:
    """Return the whole lines of `preview`."""
    found = list(enumerate(re.split(r"\r\n?|\n", preview(source, options)), 1))
    return found[:-1] if len(source.head) == HEAD else found


def _not_text(line: int, found: str) -> Fault:
    others = "windows-1256 or UTF-16 (utf-16-le or utf-16-be), or be binary"
    return Fault("broken", line, f"{found}. It may be in {others}. Save it as UTF-8.", "encoding")


def decode(parts: Iterable[bytes], codec: str = "utf-8", line: int = 1) -> Iterator[str]:
    """Decode bytes that start on `line`. No `on_error` skips a failure: all Arabic might go."""
    try:
        for text in codecs.iterdecode(parts, codec):
            yield text
            line += text.count("\n")
    except UnicodeError as error:  # That of utf-16 without a byte-order mark has no place.
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        found = f"it is not {codec} ({getattr(error, 'reason', error)})"
        raise UnreadableError(_not_text(line, found)) from None


def decode_record(data: bytes, number: int, options: ReadOptions) -> str:
    """Decode a cell of a table, or a page of WET."""
    try:
        return "".join(decode([data], encoding_of(b"", options)))
    except UnreadableError as error:
        raise UnreadableError(replace(error.fault, line=number)) from None


def control_bytes(data: bytes, line: int) -> Fault | None:
    """Return the fault of a line with stray control bytes. A cluster is binary data, and raises."""
    if not _has_controls(data):
        return None
    fault = _not_text(line, "it holds control bytes")
    if _CLUSTER.search(data):
        raise UnreadableError(fault)
    return fault


def _has_controls(data: bytes) -> bool:
    return len(data.translate(None, _CONTROLS)) < len(data)


def whole_lines(file: io.BufferedReader, start: int, stop: int) -> Iterator[bytes]:
    """Yield the bytes of the lines that begin in `start:stop`, so adjacent ranges tile a file."""
    file.seek(max(start - 1, 0))
    while start and file.tell() < stop and file.readline(MIB)[-1:] not in b"\n":
        pass  # This line began in the range before.
    last = b""
    while file.tell() < stop and (last := file.read(min(MIB, stop - file.tell()))):
        yield last
    while last[-1:] not in b"\n":
        yield (last := file.readline(MIB))


def chunks(
    source: Source, options: ReadOptions, start: int = 0, stop: int | None = None
) -> Iterator[bytes]:
    """Yield a file, or a range of its lines, as UTF-8 with LF, in chunks no larger than a document.

    UTF-8 passes through unchecked: its readers decode it, and the fastest never makes a `str`.
    """
    size, after_return = min(2 * MIB, options.max_document_bytes), False
    parts = source.content() if stop is None else whole_lines(source.file, start, stop)
    codec = encoding_of(source.head if stop is None else b"", options)
    if codec != "utf-8" and not source.location.startswith(f"{LIBRARY}/"):  # The sample is UTF-8.
        parts = map(str.encode, decode(parts, codec))
    for part in filter(None, parts):
        data, after_return = part.removeprefix(b"\n") if after_return else part, part[-1:] == b"\r"
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield from (data[at : at + size] for at in range(0, len(data), size))


def blocks(parts: Iterator[bytes], limit: int) -> Iterator[tuple[int, int, bytes] | Fault]:
    """Yield runs of whole lines, as (first line's number, lines, bytes with no final LF).

    A line longer than `limit` gives a fault as soon as it is, and then counts as blank.
    """
    number, begun, overlong, blank = 1, bytearray(), False, 0
    for part in parts:
        first, last = part.find(b"\n"), part.rfind(b"\n")
        if not overlong and len(begun) + (len(part) if first < 0 else first) > limit:
            begun, overlong = bytearray(), True
            yield too_large(number, limit)
        if first < 0:
            begun += b"" if overlong else part
            continue
        block = b"".join([begun, memoryview(part)[first if overlong else 0 : last]])
        count = int(np.count_nonzero(np.frombuffer(part, np.uint8) == ord("\n")))
        begun, overlong = bytearray(part[last + 1 :]), False
        if (blank := blank + count if block.isspace() else 0) > MAX_BLANK_LINES:
            cause = f"over {MAX_BLANK_LINES:,} blank lines in a row, the limit. Delete them."
            raise UnreadableError(Fault("broken", number + count - blank, cause))
        yield number, count, block
        number += count
    with suppress(UnicodeDecodeError):  # Any other fault is found when the line is decoded.
        if codecs.utf_8_decode(begun, "strict", False)[1] < len(begun):
            found = "it ends inside a character, so it is truncated or is not utf-8"
            raise UnreadableError(replace(_not_text(number, found), reason="cut_file"))
    if begun:
        yield number, 1, bytes(begun)


def block_lines(block: tuple[int, int, bytes] | Fault) -> Iterator[Line | Fault]:
    """Yield the lines of one of `blocks`, and a fault for each that is unreadable."""
    if isinstance(block, Fault):
        yield block
        return
    first, _, data = block
    suspect = _has_controls(data)
    for number, line in enumerate("".join(decode([data], line=first)).split("\n"), first):
        # `cat` keeps each file's byte-order mark. DOS, and a crash, leave padding at the end.
        line = line.removeprefix("\ufeff").rstrip("\0\x1a")
        yield (suspect and control_bytes(line.encode(), number)) or (number, line)


def lines(parts: Iterator[bytes], limit: int) -> Iterator[Line | Fault]:
    """Yield the numbered lines of `chunks`."""
    return (line for block in blocks(parts, limit) for line in block_lines(block))


def text_lines(path: str | os.PathLike[str], encoding: str | None = None) -> Iterator[Line]:
    """Yield every line of a file, blank ones too. Errors advise `encoding` only if it is given."""
    options = GivenOptions.of(encoding=encoding)
    with open_source(os.fspath(path), read_ahead=True) as source:
        try:
            for line in lines(chunks(source, options), options.max_document_bytes):
                if isinstance(line, Fault):
                    raise UnreadableError(line)
                yield line
        except UnreadableError as error:
            raise error.fault.refusal(source.name, options) from None
