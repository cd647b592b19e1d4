"""Bytes as numbered lines of text, in the encoding that is declared.

A line ends at LF, CRLF or CR, and at nothing else: U+2028 and form feeds are text.
"""

import codecs
import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from nawah_lib.corpus.options import (
    MIB,
    Fault,
    ReadOptions,
    UnreadableError,
    too_large,
    with_encoding,
)
from nawah_lib.corpus.streams import Source, open_source

MAX_BLANK_LINES = 1 << 21  # In a row. A spreadsheet may export a million.
_CONTROLS = bytes([*range(9), *range(14, 27)])  # A twelfth of random bytes, and no part of text
_PADDING = b"\0\x1a"  # What DOS, and a crash, leave at the end of a file
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # It starts like UTF-16's, so it comes first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

Line = tuple[int, str]
"""A line's number from 1, and its text without the line end."""


def encoding_of(head: bytes, options: ReadOptions) -> str:
    """Name the codec of a file: that of its byte-order mark, or the one given, or UTF-8."""
    given = "utf-8" if options.encoding in ("auto", "") else codecs.lookup(options.encoding).name
    # Without a mark Python's own utf-16 refuses to choose an end, and Windows writes this one.
    given = {"utf-16": "utf-16-le", "utf-32": "utf-32-le", "utf-8-sig": "utf-8"}.get(given, given)
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), given)


def not_text(line: int, found: str, fatal: bool = True) -> Fault:
    """Return the one fault of bytes that do not decode, or that hold control bytes."""
    cause = (
        f"{found}. If the file is text, it may be in windows-1256, or in UTF-16 with no byte-order "
        "mark. Save it as UTF-8."
    )
    advice = "Or set encoding to the one that it has, such as windows-1256 or utf-16."
    return Fault(
        "bad_encoding" if fatal else "broken", line, cause, "line", "encoding", advice, fatal
    )


def _undecodable(error: UnicodeDecodeError, line: int, codec: str) -> UnreadableError:
    """`line` is that of the first byte which the codec was given."""
    line += error.object[: error.start].count(b"\n")
    found = f"the byte {error.object[error.start]:#04x} is not {codec.upper()}"
    return UnreadableError(not_text(line, found))


def decode(data: bytes, line: int, codec: str = "utf-8") -> str:
    """Decode bytes that start on `line`. No `on_error` skips a failure: all Arabic might go."""
    try:
        return data.decode(codec)
    except UnicodeDecodeError as error:
        raise _undecodable(error, line, codec) from None


def decoded(parts: Iterable[bytes], codec: str) -> Iterator[str]:
    """Do as `decode` for a stream, whose characters may straddle its parts."""
    line = 1
    try:
        for text in codecs.iterdecode(parts, codec):
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        raise _undecodable(error, line, codec) from None


def _count_controls(data: bytes) -> int:
    return len(data) - len(data.translate(None, _CONTROLS))


def refuse_binary(data: bytes, line: int) -> None:
    """Raise UnreadableError if control bytes are more than a stray few."""
    data = data.rstrip(_PADDING) or data
    if _count_controls(data) > 4 + len(data) / 50:
        raise UnreadableError(not_text(line, "it holds control bytes, as binary data does"))


def first_text(source: Source, options: ReadOptions) -> str:
    """Return the start of a text file, to look at. What is plainly not such text is refused."""
    codec = encoding_of(source.head, options)
    head = source.head.decode(codec, "replace").removeprefix("\ufeff")
    top = b"".join(head.encode().splitlines()[:1]).rstrip(_PADDING)
    if _count_controls(top) or (head and not head.strip("\0")):
        raise UnreadableError(not_text(1, "it holds control bytes, as binary data does"))
    # Older encodings give every byte a meaning, so they would garble UTF-8 with no error.
    as_utf8 = source.head.decode(errors="replace").removesuffix("\ufffd")
    if codec != "utf-8" and not as_utf8.isascii() and "\ufffd" not in as_utf8:
        cause = (
            f"it is valid UTF-8, but encoding is {options.encoding}. Set encoding to auto or, if "
            "the files differ, save them all as UTF-8."
        )
        raise UnreadableError(Fault("bad_encoding", 0, cause, fatal=True))
    return head


def unix_lines(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Turn every line end into LF."""
    after_return = False
    for part in filter(None, parts):
        text = part.removeprefix(b"\n") if after_return else part
        after_return = part.endswith(b"\r")
        yield text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def whole_lines(file: io.BufferedReader, start: int, stop: int) -> Iterator[bytes]:
    """Yield the bytes of the lines that begin in `start:stop`, so adjacent ranges tile a file."""
    position, last = max(start - 1, 0), b"" if start else b"\n"
    file.seek(position)
    while position < stop and not last.endswith(b"\n"):
        if not (last := file.readline(MIB)):
            return
        position += len(last)
    if position >= stop:
        return
    while position < stop and (last := file.read(min(MIB, stop - position))):
        position += len(last)
        yield last
    while last and not last.endswith(b"\n"):
        yield (last := file.readline(MIB))


def chunks(
    source: Source, options: ReadOptions, start: int = 0, stop: int | None = None
) -> Iterator[bytes]:
    """Yield a file, or a range of its lines, as UTF-8 with LF, in chunks no larger than a document.

    UTF-8 passes through unchecked: its readers decode it, and the fastest never makes a `str`.
    """
    size = min(2 * MIB, options.max_document_bytes)
    parts = source.content() if stop is None else whole_lines(source.file, start, stop)
    if (codec := encoding_of(source.head if stop is None else b"", options)) != "utf-8":
        parts = map(str.encode, decoded(parts, codec))
    for part in unix_lines(parts):
        for at in range(0, len(part), size):
            yield part[at : at + size]


def blocks(parts: Iterator[bytes], limit: int) -> Iterator[tuple[int, int, bytes] | Fault]:
    """Yield runs of whole lines, as (first line's number, lines, bytes with no final LF).

    A line longer than `limit` gives a fault as soon as it is, and then counts as blank.
    """
    number, begun, overlong, blank = 1, bytearray(), False, 0
    try:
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
                raise UnreadableError(Fault("broken", number + count - blank, cause, fatal=True))
            yield number, count, block
            number += count
    except UnreadableError as error:
        raise UnreadableError(replace(error.fault, line=error.fault.line or number)) from None
    try:
        begun.decode()
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            fault = not_text(number, "it ends inside a character, so it may be truncated")
            raise UnreadableError(replace(fault, reason="cut_file", fatal=False)) from None
    if begun:
        yield number, 1, bytes(begun)


def block_lines(first: int, block: bytes) -> Iterator[Line | Fault]:
    """Yield the lines of a block, numbered from `first`, and a fault for one with control bytes."""
    parts, controls = block.split(b"\n"), _count_controls(block)
    if controls:
        parts = [part.rstrip(_PADDING) for part in parts]
        # Some pieces of binary data would pass for lines, so it is judged as a whole.
        if len(odd := [n for n, part in enumerate(parts) if _count_controls(part)]) > 1:
            refuse_binary(b"".join(parts[odd[0] : odd[-1] + 1]), first + odd[0])
    parts.reverse()
    for number in range(first, first + len(parts)):
        if controls and _count_controls(parts[-1]):
            decode(parts.pop(), number)
            yield not_text(number, "the line holds a control byte", fatal=False)
        else:
            # Popping frees a long line's bytes. Files joined by `cat` keep their marks.
            yield number, decode(parts.pop(), number).removeprefix("\ufeff")


def lines(parts: Iterator[bytes], limit: int) -> Iterator[Line | Fault]:
    """Yield the numbered lines of `chunks`, and a fault for each unreadable one."""
    for block in blocks(parts, limit):
        if isinstance(block, Fault):
            yield block
        else:
            yield from block_lines(block[0], block[2])


def lines_before(location: str, start: int) -> int:
    """Count the lines that begin before the byte `start`."""
    with open_source(location) as source:
        return sum(part.count(b"\n") for part in unix_lines(whole_lines(source.file, 0, start)))


def text_lines(path: str | os.PathLike[str], encoding: str | None = None) -> Iterator[Line]:
    """Yield (number from 1, line without its end) for every line of a file, blank ones too.

    The file may be compressed or remote. What cannot be decoded raises InputError, which advises
    `encoding` only if the caller passed one.
    """
    options = with_encoding(encoding)
    with open_source(os.fspath(path)) as source:
        try:
            first_text(source, options)
            for line in lines(chunks(source, options), options.max_document_bytes):
                if isinstance(line, Fault):
                    raise UnreadableError(line)
                yield line
        except UnreadableError as error:
            raise error.fault.refusal(source.name, options) from None
