"""The bytes of a local or remote file: as they are stored, or decompressed."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from nawah_lib.corpus.options import MIB
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.paths import is_remote
from nawah_lib.runs.retry import retrying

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
