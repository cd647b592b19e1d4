"""Any local or remote file, and each member of an archive, as decompressed bytes."""

import bz2
import gzip
import io
import lzma
import re
import stat
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from nawah_lib.corpus.download import RemoteFile
from nawah_lib.corpus.options import MIB, UnreadableError, truncated
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import explain_disk_errors, is_remote
from nawah_lib.runs.remote import pinned

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD = 1 << 16  # So many of a file's first bytes can be looked at before it is read.
MAX_EXPANSION = 200  # Text unpacks to 3 to 10 times its size, and one repeated byte to 1,000.
FREE_BYTES = 64 * MIB  # So much may be unpacked at any ratio.

_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # zstd --long
# A compressed stream declares itself in its first bytes. Its name will not do, since servers and
# browsers decompress a file and leave it called .gz.
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda f: zstd.ZstdFile(f, options=_LONG_WINDOW),
}
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def refuse_bomb(location: str, packed: int, unpacked: int) -> None:
    """Raise InputError if so few bytes cannot hold so much text."""
    if unpacked > FREE_BYTES + MAX_EXPANSION * packed:
        raise InputError(
            f"{location}: it unpacks to more than {MAX_EXPANSION} times its size, which is the "
            "limit, and which no ordinary text does. If it is sound, save its text uncompressed."
        )


class _StoredFile(io.BufferedReader):
    """A file as it is stored. Each byte read from it lets more be unpacked, up to a reserve."""

    def __init__(self, raw: Any, location: str) -> None:
        super().__init__(raw, HEAD)
        self.location, self._owed = location, 0

    def _earn(self, packed: bytes) -> bytes:
        self._owed = max(self._owed - MAX_EXPANSION * len(packed), 0)
        return packed

    def spend(self, unpacked: bytes) -> bytes:
        self._owed += len(unpacked)
        refuse_bomb(self.location, 0, self._owed)
        return unpacked

    def read(self, size: int | None = -1) -> bytes:
        return self._earn(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._earn(super().read1(size))


class _Joined(io.RawIOBase):
    """Chunks as a file, for the libraries that read one."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count

    def readable(self) -> bool:
        return True


@contextmanager
def _archive_errors() -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, zipfile.BadZipFile, tarfile.TarError) as error:
        raise truncated(
            f"the archive is truncated or damaged ({error}). Copy or download it again."
        ) from None


def _unpack(opener: Callable[[], Any]) -> Iterator[bytes]:
    with _archive_errors(), opener() as file:
        # `read` would lose what it had decoded when it met the damage.
        yield from iter(partial(file.read1, HEAD), b"")


def _gather(parts: Iterator[bytes]) -> Iterator[bytes]:
    """Join parts into a first chunk of `HEAD` bytes or more, and then into large ones."""
    held: list[bytes] = []
    wanted = HEAD
    try:
        for part in parts:
            held.append(part)
            if (wanted := wanted - len(part)) <= 0:
                yield b"".join(held)
                held, wanted = [], MIB
    except UnreadableError:
        yield b"".join(held)
        raise
    yield b"".join(held)


class Source:
    """An open file, or a member of an archive. Its content can be read once."""

    def __init__(self, stored: _StoredFile, file: io.BufferedReader, member: str = "") -> None:
        self._stored, self.file, self.member, self.location = stored, file, member, stored.location
        self.name = f"{self.location}, {member}" if member else self.location  # For messages

    @cached_property
    def _decompressor(self) -> Callable[[BinaryIO], Any] | None:
        start = self.file.peek(16)
        return next((one for magic, one in _DECOMPRESSORS.items() if re.match(magic, start)), None)

    @property
    def random_access(self) -> bool:
        """Whether any part of the content can be read without the rest."""
        return self.file.seekable() and not self._decompressor

    @cached_property
    def _chunks(self) -> tuple[bytes, Iterator[bytes]]:
        parts: Iterator[bytes] = iter(partial(self.file.read1, MIB), b"")
        if self._decompressor:
            parts = map(self._stored.spend, _unpack(partial(self._decompressor, self.file)))
        rest = _gather(parts)
        return next(rest), rest

    @property
    def head(self) -> bytes:
        """The content's first bytes. Looking at them does not use them up."""
        return self._chunks[0][:HEAD]

    def content(self) -> Iterator[bytes]:
        """Return the decompressed bytes in chunks. Damage raises UnreadableError where it lies."""
        first, rest = self._chunks
        return chain([first], rest)

    def stream(self) -> io.BufferedReader:
        """Return the content as a file that cannot seek."""
        return io.BufferedReader(_Joined(self.content()), HEAD)

    @contextmanager
    def seekable(self) -> Iterator[Any]:
        """Yield the content as a file that can seek, for a format whose index is at its end."""
        if self.random_access:
            yield self.file
            return
        with tempfile.TemporaryFile() as copy:
            with explain_disk_errors(Path(tempfile.gettempdir())):
                copy.writelines(self.content())
                copy.flush()
            yield _StoredFile(io.FileIO(copy.fileno(), closefd=False), self.location)

    def members(self, kind: str) -> Iterator["Source"]:
        """Yield a zip archive's files by name, or a tar archive's as stored, but no hidden one."""
        for name, parts in self._zip_members() if kind == "zip" else self._tar_members():
            path = PurePosixPath(name.replace("\\", "/"))
            if not any(re.match(r"\.(?!\.$)|__MACOSX$", part) for part in path.parts):
                file: io.BufferedReader = io.BufferedReader(_Joined(parts), HEAD)
                yield Source(self._stored, file, str(path))

    def _refuse(self, member: str, what: str) -> Iterator[bytes]:
        """Stand for a member that cannot be read, which matters only if it is data."""
        raise InputError(f"{self.name}, {member}: it is {what}. Unpack it, and name the folder.")
        yield

    def _zip_members(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        with self.seekable() as file, _archive_errors(), zipfile.ZipFile(file) as archive:
            self._stored = file  # Where it is a temporary copy, the members are read from that.
            for info in sorted(archive.infolist(), key=lambda info: info.filename):
                refuse_bomb(self.name, info.compress_size, info.file_size)
                if stat.S_ISLNK(info.external_attr >> 16):
                    yield info.filename, self._refuse(info.filename, "a link")
                elif info.flag_bits & 1 or info.compress_type not in _ZIP_METHODS:
                    what = "encrypted, or packed by a method that Python lacks"
                    yield info.filename, self._refuse(info.filename, what)
                elif not info.is_dir():
                    parts = _unpack(partial(archive.open, info))
                    yield info.filename, map(file.spend, parts)

    def _tar_members(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        with (
            _archive_errors(),
            tarfile.open(fileobj=self.stream(), mode="r|", errors="replace") as archive,
        ):
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep millions.
                if info.isfile() and not info.issparse():
                    yield info.name, _unpack(partial(archive.extractfile, info))
                elif not info.isdir():
                    yield info.name, self._refuse(info.name, "a link or a special file")
            # tarfile takes a missing or damaged header for the end, which is truly all zeros.
            rest = iter(partial(archive.fileobj.read, tarfile.BLOCKSIZE), b"")
            if any(any(block) for block in chain([next(rest, b"missing")], rest)):
                raise EOFError("it does not end as a tar archive does")


@contextmanager
def open_source(location: str, read_ahead: bool = True) -> Iterator[Source]:
    """Open a path or an fsspec address. A server that gives no ranges makes it unseekable.

    Without `read_ahead`, a server is asked for no more than is read.
    """
    if not is_remote(location) and Path(location).is_fifo():
        raise InputError(f"{location}: a pipe can be read only once. Save its text to a file.")
    try:
        raw = (
            RemoteFile(pinned(location), read_ahead) if is_remote(location) else io.FileIO(location)
        )
    except OSError as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else error.strerror
        raise InputError(f"{location}: {cause}. Check the path.") from None
    with _StoredFile(raw, location) as file:
        yield Source(file, file)
