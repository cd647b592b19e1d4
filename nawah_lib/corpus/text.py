"""Any local or remote file as bytes, decompressed, and as UTF-8 lines.

A line ends at LF, CRLF or CR, and at nothing else: U+2028 and form feeds are text.
"""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nawah_lib.corpus.options import MIB, Fault, ReadOptions, too_large, with_encoding
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import is_remote
from nawah_lib.runs.remote import retrying

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # zstd --long
# Compression is told by the first bytes, since files get renamed and servers decompress.
_ARCHIVES: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda f: zstd.ZstdFile(f, options=_LONG_WINDOW),
}


class CutFileError(Exception):
    """The rest of a file cannot be decoded. All that came before it has been given."""


class _RemoteFile(io.RawIOBase):
    """A remote file that opens its connection again, where it was, when a read fails."""

    def __init__(self, address: str) -> None:
        import fsspec

        self._address, self._position = address, 0
        self._file: Any = None
        self._system, self._path = retrying(address, lambda: fsspec.core.url_to_fs(address))
        self._size = retrying(address, lambda: self._system.size(self._path))
        is_web = address.startswith(("http://", "https://"))
        self._ranges = not is_web or retrying(address, self._serves_ranges)

    def _serves_ranges(self) -> bool:
        if not self._size:
            return False
        with self._system.open(self._path, size=self._size, cache_type="none") as file:
            try:
                file.seek(1)
                return len(file.read(1)) == 1
            except ValueError:
                return False

    def _read(self, count: int) -> bytes:
        try:
            if self._file is None and self._ranges:
                self._file = self._system.open(self._path)
            elif self._file is None:
                self._file = self._system.open(self._path, block_size=0)
                left = self._position
                while left and (skipped := self._file.read(min(left, MIB))):
                    left -= len(skipped)
            if self._ranges:
                self._file.seek(self._position)
            data = self._file.read(count)
            if not data and self._position < (self._size or 0):
                raise ConnectionError(f"it ended at byte {self._position:,} of {self._size:,}")
            return data
        except Exception:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):
                file.close()

    def readinto(self, buffer: Any) -> int:
        try:
            data = retrying(self._address, lambda: self._read(len(buffer)))
        except FileNotFoundError:  # As an OSError it would pass for a damaged archive.
            raise InputError(
                f"{self._address}: it vanished while it was read. Run again."
            ) from None
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def seekable(self) -> bool:
        return self._ranges

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._disconnect()
        super().close()


@contextmanager
def open_stored(location: str) -> Iterator[io.BufferedReader]:
    """Open a path or an fsspec address. A server that gives no ranges makes it unseekable."""
    if not is_remote(location) and Path(location).is_fifo():
        raise InputError(f"{location}: a pipe can be read only once. Save its text to a file.")
    try:
        raw: Any = _RemoteFile(location) if is_remote(location) else io.FileIO(Path(location))
    except OSError as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else error.strerror
        raise InputError(f"{location}: {cause}. Check the path.") from None
    with io.BufferedReader(raw, 1 << 16) as file:
        yield file


def decompressor(head: bytes) -> Callable[[BinaryIO], Any] | None:
    """Return what opens an archive that starts with `head`, or None if it is no archive."""
    return next((opener for magic, opener in _ARCHIVES.items() if re.match(magic, head)), None)


def content(file: io.BufferedReader, size: int = MIB) -> Iterator[bytes]:
    """Yield a file's decompressed bytes, `size` at a time. A bad archive raises CutFileError."""
    opener = decompressor(file.peek(16))
    if opener is None:
        yield from iter(lambda: file.read(size), b"")
        return
    chunk = bytearray()
    try:
        with opener(file) as archive:
            # `read` would lose what it had decoded when it met the damage.
            while part := archive.read1(size - len(chunk)):
                chunk += part
                if len(chunk) == size:
                    yield bytes(chunk)
                    chunk.clear()
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        yield bytes(chunk)
        raise CutFileError(
            f"the archive is cut short or damaged ({error}). Copy or download it again."
        ) from None
    yield bytes(chunk)


HEAD = 1 << 16  # A file's encoding and format are told from this many bytes.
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
    location: str, options: ReadOptions, start: int = 0, stop: int | None = None
) -> Iterator[bytes]:
    """Yield a file with LF line ends, in chunks that are no larger than a document may be.

    A range of bytes is for an uncompressed file that is not UTF-16 or UTF-32.
    """
    size = min(2 * MIB, options.max_document_bytes)
    with open_stored(location) as file:
        stored = content(file) if stop is None else whole_lines(file, start, stop)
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
    number, begun, overlong = 1, bytearray(), False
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
            count = 1 + int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            yield number, count, block
            number, begun, overlong = number + count, bytearray(chunk[last + 1 :]), False
    except CutFileError as error:
        yield Fault("cut_file", number, str(error))
        return
    if begun:
        yield number, 1, bytes(begun)


def decode(data: bytes, line: int, encoding: str) -> str | Fault:
    """Decode a line. Valid UTF-8 is UTF-8, so one setting serves a mix of old and new files."""
    try:
        return data.decode().removeprefix("\ufeff")  # Files joined by `cat` keep their marks.
    except UnicodeDecodeError as error:
        bad = error.object[error.start]
    if encoding not in ("auto", "") and not _is_wide(encoding):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            pass
    if looks_like_windows_1256(data):
        return windows_1256(line)
    return Fault(
        "bad_encoding",
        line,
        f"the byte {bad:#04x} is not UTF-8. Save the file as UTF-8.",
        parameter="encoding",
        advice="Or set encoding to the one that it has, such as windows-1256 (Arabic) or "
        "windows-1252 (Western European).",
    )


def windows_1256(line: int) -> Fault:
    """Return the fault of a line in Arabic's older encoding."""
    return Fault(
        "bad_encoding",
        line,
        "the text is not UTF-8, and looks like Arabic in Windows-1256. Save the file as UTF-8.",
        parameter="encoding",
        advice="Set encoding to windows-1256 to read it as it is.",
    )


def looks_like_windows_1256(data: bytes) -> bool:
    """Whether the bytes that are not UTF-8 make Arabic words, and outweigh those that are."""
    sample = data[:HEAD]
    valid = sample.decode(errors="ignore")
    in_words = sum(map(len, re.findall(rb"[\xc1-\xdf\xe1\xe3-\xe6\xec\xed]{3,}", sample)))
    return in_words > len(valid.encode()) - len(valid)


def lines(
    location: str,
    options: ReadOptions,
    start: int = 0,
    stop: int | None = None,
    quoted: bool = False,
) -> Iterator[tuple[int, str] | Fault]:
    """Yield a file's numbered lines without their ends, and a fault for each unreadable one."""
    for block in blocks(chunks(location, options, start, stop), options.max_document_bytes, quoted):
        if isinstance(block, Fault):
            yield block
            continue
        for number, data in enumerate(block[2].split(b"\n"), block[0]):
            text = decode(data, number, options.encoding)
            yield text if isinstance(text, Fault) else (number, text)


def lines_before(location: str, start: int) -> int:
    """Count the lines that begin before the byte `start`."""
    with open_stored(location) as file:
        return sum(chunk.count(b"\n") for chunk in unix_lines(whole_lines(file, 0, start)))


def text_lines(
    path: str | os.PathLike[str], encoding: str | None = None
) -> Iterator[tuple[int, str]]:
    """Yield (number from 1, line without its end) for every line of a file, blank ones too.

    The file may be compressed or remote. What cannot be decoded raises InputError, which advises
    `encoding` only if the caller passed one.
    """
    location, options = os.fspath(path), with_encoding(encoding)
    for line in lines(location, options):
        if isinstance(line, Fault):
            raise line.refusal(location, options)
        yield line
