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
from pathlib import Path
from typing import Any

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
# By first bytes, since servers and browsers decompress a file and leave it called .gz.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(zstd.open, options=_LONG_WINDOW),
}
_DAMAGE = (
    *(EOFError, OSError, UnreadableError, zipfile.BadZipFile, tarfile.TarError),
    *(zlib.error, lzma.LZMAError, zstd.ZstdError),
)


def refuse_bomb(location: str, packed: int, unpacked: int) -> None:
    """Raise InputError if so few bytes cannot hold so much text."""
    if unpacked > FREE_BYTES + MAX_EXPANSION * packed:
        raise InputError(
            f"{location}: it unpacks to more than {MAX_EXPANSION} times its size, which is the "
            "limit, and which no ordinary text does. If it is sound, save its text uncompressed."
        )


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


class Source:
    """An open file, or a `member` of the open `archive`. Its content can be read once."""

    def __init__(self, location: str, file: Any, member: str = "", archive: Any = None) -> None:
        self.location, self.file, self.member = location, file, member
        self.name = f"{location}, {member}" if member else location  # For messages
        self.compressed = False  # It is known once `head` is.
        self._stored: Source = archive or self
        self._packed = self._unpacked = 0

    def _chunks(self, file: Any) -> Iterator[bytes]:
        """Yield a first chunk of `HEAD` bytes and then large ones, up to any damage."""
        stored, held, wanted = self._stored, [], HEAD
        try:
            while part := file.read1(wanted):  # `read` would lose what precedes the damage.
                if file is stored.file:
                    stored._packed += len(part)
                elif not isinstance(file, tarfile.ExFileObject):  # Those bytes were counted.
                    stored._unpacked += len(part)
                    refuse_bomb(self.location, stored._packed, stored._unpacked)
                held.append(part)
                if not (wanted := wanted - len(part)):
                    yield b"".join(held)
                    held, wanted = [], MIB
        except _DAMAGE:
            yield b"".join(held)
            raise truncated("file") from None
        yield b"".join(held)

    @cached_property
    def _content(self) -> tuple[bytes, Iterator[bytes]]:
        head = next(rest := self._chunks(self.file))
        for magic, decompressor in _DECOMPRESSORS.items():
            if re.match(magic, head):
                self.compressed = True
                rest = self._chunks(decompressor(io.BufferedReader(_Joined(chain([head], rest)))))
                return next(rest), rest
        return head, rest

    @property
    def head(self) -> bytes:
        """The content's first bytes. Looking at them does not use them up."""
        return self._content[0]

    def content(self) -> Iterator[bytes]:
        """Return the decompressed bytes in chunks. Damage raises UnreadableError where it lies."""
        return chain([self.head], self._content[1])

    def stream(self) -> io.BufferedReader:
        """Return the content as a file that cannot seek."""
        return io.BufferedReader(_Joined(self.content()), HEAD)

    @property
    def random_access(self) -> bool:
        """Whether any part of the content can be read without the rest."""
        return bool(self.head) and not (self.compressed or self.member) and self.file.seekable()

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
            yield copy

    def members(self, kind: str) -> Iterator["Source"]:
        """Yield a zip archive's files by name, or a tar archive's as stored, but no hidden one."""
        try:
            for name, file in self._zip_members() if kind == "zip" else self._tar_members():
                if re.search(r"(^|/)(\.[^./]|__MACOSX/)", name):
                    continue
                if file is None:
                    cause = "it is a link, or is encrypted or packed in a way that is not read"
                    raise InputError(f"{self.name}, {name}: {cause}. Unpack the archive.")
                yield Source(self.location, file, name.removeprefix("./"), self)
        except _DAMAGE:
            raise truncated("archive") from None

    def _zip_members(self) -> Iterator[tuple[str, Any]]:
        with self.seekable() as file, zipfile.ZipFile(file) as archive:
            self._packed = file.seek(0, io.SEEK_END) if self.random_access else self._packed
            for info in sorted(archive.infolist(), key=lambda info: info.filename):
                refuse_bomb(self.name, info.compress_size, info.file_size)
                try:
                    member = None if stat.S_ISLNK(info.external_attr >> 16) else archive.open(info)
                except RuntimeError:
                    member = None
                if not info.is_dir():
                    yield info.filename.replace("\\", "/"), member

    def _tar_members(self) -> Iterator[tuple[str, Any]]:
        with tarfile.open(fileobj=self.stream(), mode="r|", errors="replace") as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep millions.
                if not info.isdir():
                    plain = info.isfile() and not info.issparse()
                    yield info.name, archive.extractfile(info) if plain else None
            # tarfile takes a missing or damaged header for the end, which is truly all zeros.
            rest = iter(partial(archive.fileobj.read, tarfile.BLOCKSIZE), b"")
            if any(any(block) for block in chain([next(rest, b"missing")], rest)):
                raise EOFError


@contextmanager
def open_source(location: str, read_ahead: bool = False) -> Iterator[Source]:
    """Open a path or an address. Without `read_ahead`, a server is asked only for what is read."""
    if not (remote := is_remote(location)) and Path(location).is_fifo():
        raise InputError(f"{location}: a pipe can be read only once. Save its text to a file.")
    try:
        raw = RemoteFile(pinned(location), read_ahead) if remote else io.FileIO(location)
    except OSError as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else error.strerror
        raise InputError(f"{location}: {cause}. Check the path.") from None
    with io.BufferedReader(raw, HEAD) as file:
        yield Source(location, file)
