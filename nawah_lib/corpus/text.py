"""Bytes as UTF-8 lines, whatever their encoding, and telling text from binary data.

A line ends at LF, CRLF or CR, and at nothing else: U+2028 and form feeds are text.
"""

import codecs
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from nawah_lib.corpus.options import MIB, Fault, ReadOptions, too_large, with_encoding
from nawah_lib.corpus.streams import HEAD, CutFileError, Source, open_source

MAX_BLANK_LINES = 1 << 21  # In a row. A spreadsheet may export a million.
_CONTROLS = bytes([*range(9), *range(14, 26)])  # A twelfth of random bytes, and no part of text
_PADDING = "\0\x1a"  # What DOS, and a crash, leave at the end of a file
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # It starts like UTF-16's, so it comes first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def wide_encoding(head: bytes, encoding: str) -> str | None:
    """Return the UTF-16 or UTF-32 codec of a file that starts with `head`, if it has one."""
    if marked := next((name for bom, name in _BOMS.items() if head.startswith(bom)), None):
        return marked
    # Unmarked UTF-16 Arabic is valid UTF-8, so no error would tell: every other byte is 0 or 6.
    low = np.frombuffer(head[: min(len(head), 4096) // 4 * 4], np.uint8).reshape(-1, 4) < 9
    shape = "".join("0" if 2 * count > len(low) else "x" for count in low.sum(axis=0))
    guess = {"x0x0": "utf-16-le", "0x0x": "utf-16-be", "x000": "utf-32-le", "000x": "utf-32-be"}
    if shape in guess:
        return guess[shape]
    if _is_wide(encoding) and "\ufffd" in head.decode(errors="replace")[:-1]:
        name = codecs.lookup(encoding).name
        return name if name.endswith("e") else f"{name}-le"
    return None


def _is_wide(encoding: str) -> bool:
    return encoding not in ("auto", "") and b"\0" in "a".encode(encoding)


def narrow(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """Drop the byte-order mark, and turn UTF-16 and UTF-32 into UTF-8."""
    head = next(chunks, b"")
    codec = wide_encoding(head, encoding)
    if codec is None:
        yield head.removeprefix(codecs.BOM_UTF8)
        yield from chunks
        return
    # Half a surrogate pair passes, to be refused with the number of its line.
    decoder = codecs.getincrementaldecoder(codec)("surrogatepass")
    try:
        for chunk in chain([head], chunks):
            yield decoder.decode(chunk).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
    except UnicodeError:
        raise CutFileError(
            f"the {codec.upper()} text is cut short or damaged. Copy or save it again."
        ) from None


def unix_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Turn every line end into LF."""
    after_return = False
    for chunk in filter(None, chunks):
        text = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = chunk.endswith(b"\r")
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
    """Yield a file with LF line ends, in chunks that are no larger than a document may be.

    A range of bytes is for an uncompressed file that is not UTF-16 or UTF-32.
    """
    size = min(2 * MIB, options.max_document_bytes)
    stored = source.content() if stop is None else whole_lines(source.file, start, stop)
    for chunk in unix_lines(stored if start else narrow(stored, options.encoding)):
        for at in range(0, len(chunk), size):
            yield chunk[at : at + size]


def blocks(
    source: Iterator[bytes], limit: int, quoted: bool = False
) -> Iterator[tuple[int, int, bytes] | Fault]:
    """Yield runs of whole lines, as (first line's number, lines, bytes with no final LF).

    A line longer than `limit` gives a fault as soon as it is, and the rest is never kept.
    A blank line then stands in for it or, if it is `quoted` and opens or closes a cell, one quote.
    """
    number, begun, overlong, blank = 1, bytearray(), False, 0
    try:
        for chunk in source:
            first, last = chunk.find(b"\n"), chunk.rfind(b"\n")
            if not overlong and len(begun) + (len(chunk) if first < 0 else first) > limit:
                overlong = True
                yield too_large(number, limit)
            if overlong:
                quotes = begun.count(b'"') + chunk.count(b'"', 0, None if first < 0 else first)
                begun = bytearray(b'"' * (quoted and quotes % 2))
            if first < 0:
                begun += b"" if overlong else chunk
                continue
            block = b"".join([begun, memoryview(chunk)[first if overlong else 0 : last]])
            count = int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
            begun, overlong = bytearray(chunk[last + 1 :]), False
            if (blank := blank + count if block.isspace() else 0) > MAX_BLANK_LINES:
                cause = f"over {MAX_BLANK_LINES:,} blank lines in a row, the limit. Delete them."
                yield Fault("broken", number + count - blank, cause, fatal=True)
                return
            yield number, count, block
            number += count
    except CutFileError as error:
        yield Fault("cut_file", number, str(error))
        return
    if begun:
        yield number, 1, bytes(begun)


def is_binary(data: bytes, share: float = 0.02) -> bool:
    """Whether control bytes are more than `share` of some data, and more than a stray few."""
    return len(data) - len(data.translate(None, _CONTROLS)) > 4 + share * len(data)


def is_wide_binary(head: bytes, codec: str) -> bool:
    """Whether data gives non-characters as UTF-16 or UTF-32, in which all bytes mean something."""
    sample = head[:8192].decode(codec, "replace")
    odd = [c for c in sample if c == "\ufffd" or unicodedata.category(c) in ("Cc", "Cn", "Co")]
    return sum(not c.isspace() for c in odd) > 4 + len(sample) / 50


def looks_like_windows_1256(data: bytes) -> bool:
    """Whether the bytes that are not UTF-8 make Arabic words, and outweigh those that are."""
    sample = data[:HEAD]
    valid = sample.decode(errors="ignore")
    in_words = sum(map(len, re.findall(rb"[\xc1-\xdf\xe1\xe3-\xe6\xec\xed]{3,}", sample)))
    return in_words > len(valid.encode()) - len(valid)


def _binary(line: int, fatal: bool = False) -> Fault:
    return Fault("broken", line, "binary data, not text. Leave it out.", fatal=fatal)


def decode(data: bytes, line: int, encoding: str) -> str | Fault:
    """Decode a line. Valid UTF-8 is UTF-8, so one setting serves a mix of old and new files."""
    try:
        return data.decode().removeprefix("\ufeff")  # Files joined by `cat` keep their marks.
    except UnicodeDecodeError as error:
        bad = error.object[error.start]
    # Most older encodings give every byte a meaning, so they would accept anything.
    if b"\0" in data.rstrip(b"\0") or is_binary(data):
        return _binary(line)
    if encoding not in ("auto", "") and not _is_wide(encoding):
        with suppress(UnicodeError):
            return data.decode(encoding)
    if arabic := looks_like_windows_1256(data):
        cause = "the text is not UTF-8, and looks like Arabic in Windows-1256."
        advice = "Set encoding to windows-1256 to read it as it is."
    else:
        cause = f"the byte {bad:#04x} is not UTF-8."
        advice = (
            "Or set encoding to the one that it has, such as windows-1256 (Arabic) or "
            "windows-1252 (Western European)."
        )
    fault = Fault("bad_encoding", line, f"{cause} Save the file as UTF-8.", "line", "encoding")
    # Skipping would drop all of such a file's Arabic, so it is refused whatever `on_error` is.
    return replace(fault, advice=advice, fatal=arabic)


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def decode_block(first: int, block: bytes, encoding: str) -> Iterator[tuple[int, str] | Fault]:
    """Yield the lines of a block, numbered from `first`, and a fault for each unreadable one."""
    parts = block.split(b"\n")
    controls = b"\x1a" in block or bool(np.frombuffer(block, np.uint8).min(initial=9) < 9)
    if controls:
        # Some pieces of binary data would pass for lines, so it is judged as a whole.
        odd = {n: data for n, data in enumerate(parts, first) if not _is_utf8(data)}
        if len(odd) > 1 and is_binary(b"".join(odd.values()).rstrip(b"\0")):
            yield _binary(min(odd), fatal=True)
            return
    parts.reverse()
    for number in range(first, first + len(parts)):
        data = parts.pop()
        text = decode(data, number, encoding) if data else ""
        if controls and isinstance(text, str):
            text = _binary(number) if is_binary(data.rstrip(b"\0"), 0.25) else text.rstrip(_PADDING)
        del data  # A line may have 500 MB, and this frame outlives the reader's work on it.
        yield text if isinstance(text, Fault) else (number, text)


def lines(
    source: Source,
    options: ReadOptions,
    start: int = 0,
    stop: int | None = None,
    quoted: bool = False,
) -> Iterator[tuple[int, str] | Fault]:
    """Yield a file's numbered lines without their ends, and a fault for each unreadable one."""
    for block in blocks(chunks(source, options, start, stop), options.max_document_bytes, quoted):
        if isinstance(block, Fault):
            yield block
        else:
            yield from decode_block(block[0], block[2], options.encoding)


def lines_before(location: str, start: int) -> int:
    """Count the lines that begin before the byte `start`."""
    with open_source(location) as source:
        return sum(chunk.count(b"\n") for chunk in unix_lines(whole_lines(source.file, 0, start)))


def text_lines(
    path: str | os.PathLike[str], encoding: str | None = None
) -> Iterator[tuple[int, str]]:
    """Yield (number from 1, line without its end) for every line of a file, blank ones too.

    The file may be compressed or remote. What cannot be decoded raises InputError, which advises
    `encoding` only if the caller passed one.
    """
    options = with_encoding(encoding)
    with open_source(os.fspath(path)) as source:
        for line in lines(source, options):
            if isinstance(line, Fault):
                raise line.refusal(source.name, options)
            yield line
