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
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from nawah_lib.corpus.options import MIB
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import explain_disk_errors, is_remote
from nawah_lib.runs.remote import retrying

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD = 1 << 16  # A file's encoding and format are told from this many bytes.
MAX_EXPANSION = 200  # Text unpacks to 3 to 10 times its size, and one repeated byte to 1,000.
FREE_BYTES = 64 * MIB  # So much may be unpacked at any ratio.

_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # zstd --long
# Compression is told by the first bytes, since files get renamed and servers decompress.
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda f: zstd.ZstdFile(f, options=_LONG_WINDOW),
}
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
# What lies beside the data in a downloaded folder.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|_success|_(common_)?metadata"
    r"|thumbs\.db|desktop\.ini|(md5|sha\d*)sums(\.txt)?|.*\.(crc|md5|sha\d+)"
    r"|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",  # `Dataset.map` leaves these in a saved folder.
    re.IGNORECASE,
)


class CutFileError(Exception):
    """The rest of a file cannot be decoded. All that came before it has been given."""


class _RemoteFile(io.RawIOBase):
    """A remote file that opens its connection again, where it was, when a read fails."""

    def __init__(self, address: str, read_ahead: bool) -> None:
        import fsspec

        self._address, self._position = address, 0
        self._file: Any = None
        self._caching = {} if read_ahead else {"cache_type": "none"}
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
                self._file = self._system.open(self._path, **self._caching)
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


class _Allowance:
    """How much more a stored file may unpack to, with all the archives inside it."""

    def __init__(self, location: str) -> None:
        self._location, self._left = location, FREE_BYTES

    def earn(self, packed: int) -> None:
        self._left = min(self._left + MAX_EXPANSION * packed, FREE_BYTES)

    def spend(self, unpacked: int) -> None:
        self._left -= unpacked
        refuse_bomb(self._location, 0, FREE_BYTES - self._left)


def refuse_bomb(location: str, packed: int, unpacked: int) -> None:
    """Raise InputError if so few bytes cannot hold so much text."""
    if unpacked > FREE_BYTES + MAX_EXPANSION * packed:
        raise InputError(
            f"{location}: it unpacks to more than {MAX_EXPANSION} times its size, which is the "
            "limit, and which no ordinary text does. If it is sound, save its text uncompressed."
        )


class _StoredFile(io.BufferedReader):
    """A file whose every byte read adds to an allowance."""

    def __init__(self, raw: Any, allowance: _Allowance) -> None:
        super().__init__(raw, HEAD)
        self._allowance = allowance

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._allowance.earn(len(data))
        return data

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        self._allowance.earn(len(data))
        return data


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
        raise CutFileError(
            f"the archive is cut short or damaged ({error}). Copy or download it again."
        ) from None


def _unpack(opener: Callable[[], Any], allowance: _Allowance | None) -> Iterator[bytes]:
    with _archive_errors(), opener() as file:
        # `read` would lose what it had decoded when it met the damage.
        while part := file.read1(HEAD):
            if allowance:
                allowance.spend(len(part))
            yield part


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
    except CutFileError:
        yield b"".join(held)
        raise
    yield b"".join(held)


class Source:
    """An open file, or a member of an archive. Its content can be read once."""

    def __init__(
        self, location: str, file: io.BufferedReader, allowance: _Allowance, member: str = ""
    ) -> None:
        self.location, self.file, self.member = location, file, member
        self.name = f"{location}, {member}" if member else location  # For messages
        self._allowance = allowance

    @cached_property
    def _decompressor(self) -> Callable[[BinaryIO], Any] | None:
        start = self.file.peek(16)
        return next((one for magic, one in _DECOMPRESSORS.items() if re.match(magic, start)), None)

    @property
    def random_access(self) -> bool:
        """Whether any part of the content can be read without the rest."""
        return self.file.seekable() and not self._decompressor

    def _parts(self) -> Iterator[bytes]:
        if self._decompressor:
            yield from _unpack(partial(self._decompressor, self.file), self._allowance)
        else:
            yield from iter(partial(self.file.read1, MIB), b"")

    @cached_property
    def _chunks(self) -> tuple[bytes, Iterator[bytes]]:
        rest = _gather(self._parts())
        return next(rest), rest

    @property
    def head(self) -> bytes:
        """The content's first bytes. Looking at them does not use them up."""
        return self._chunks[0][:HEAD]

    def content(self) -> Iterator[bytes]:
        """Return the decompressed bytes in chunks. Damage raises CutFileError where it lies."""
        first, rest = self._chunks
        return chain([first], rest)

    def stream(self) -> io.BufferedReader:
        """Return the content as a file that cannot seek."""
        return io.BufferedReader(_Joined(self.content()), HEAD)

    @contextmanager
    def seekable(self) -> Iterator[io.BufferedReader]:
        """Yield the content as a file that can seek, for a format whose index is at its end."""
        if self.random_access:
            yield self.file
            return
        with tempfile.TemporaryFile() as copy:
            with explain_disk_errors(Path(tempfile.gettempdir())):
                copy.writelines(self.content())
                copy.flush()
            yield _StoredFile(io.FileIO(copy.fileno(), closefd=False), self._allowance)

    def members(self, kind: str) -> Iterator["Source"]:
        """Yield the data files of a zip archive by name, or those of a tar archive as stored."""
        for name, parts in self._zip_members() if kind == "zip" else self._tar_members():
            path = PurePosixPath(name.replace("\\", "/"))
            if any(re.match(r"\.(?!\.$)|__MACOSX$", part) for part in path.parts):
                continue
            file: io.BufferedReader = io.BufferedReader(_Joined(parts), HEAD)
            label = f"{self.member}/{path}" if self.member else str(path)
            if is_data(path.name, member := Source(self.location, file, self._allowance, label)):
                yield member

    def _refuse(self, member: str, what: str) -> Iterator[bytes]:
        """Stand for a member that cannot be read, which matters only if it is data."""
        raise InputError(f"{self.name}, {member}: it is {what}. Unpack it, and name the folder.")
        yield

    def _zip_members(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        with self.seekable() as file, _archive_errors(), zipfile.ZipFile(file) as archive:
            for info in sorted(archive.infolist(), key=lambda info: info.filename):
                refuse_bomb(self.name, info.compress_size, info.file_size)
                if stat.S_ISLNK(info.external_attr >> 16):
                    yield info.filename, self._refuse(info.filename, "a link")
                elif info.flag_bits & 1 or info.compress_type not in _ZIP_METHODS:
                    what = "encrypted, or packed by a method that Python lacks"
                    yield info.filename, self._refuse(info.filename, what)
                elif not info.is_dir():
                    yield info.filename, _unpack(partial(archive.open, info), self._allowance)

    def _tar_members(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        with (
            _archive_errors(),
            tarfile.open(fileobj=self.stream(), mode="r|", errors="replace") as archive,
        ):
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep millions.
                if info.isfile() and not info.issparse():
                    yield info.name, _unpack(partial(archive.extractfile, info), None)
                elif not info.isdir():
                    yield info.name, self._refuse(info.name, "a link or a special file")
            # tarfile takes a missing or damaged header for the end, which is truly all zeros.
            rest = iter(partial(archive.fileobj.read, tarfile.BLOCKSIZE), b"")
            if any(any(block) for block in chain([next(rest, b"cut")], rest)):
                raise EOFError("it does not end as a tar archive does")


def is_data(name: str, source: Source | str) -> bool:
    """Tell data from the READMEs, checksums and indexes that come with it."""
    if name != "state.json":
        return not _NOT_DATA.fullmatch(name)
    with open_source(source) if isinstance(source, str) else nullcontext(source) as opened:
        return b'"_data_files"' not in opened.head  # As `save_to_disk` writes it


@contextmanager
def open_source(location: str, read_ahead: bool = True) -> Iterator[Source]:
    """Open a path or an fsspec address. A server that gives no ranges makes it unseekable.

    Without `read_ahead`, a server is asked for no more than is read.
    """
    if not is_remote(location) and Path(location).is_fifo():
        raise InputError(f"{location}: a pipe can be read only once. Save its text to a file.")
    try:
        raw = _RemoteFile(location, read_ahead) if is_remote(location) else io.FileIO(location)
    except OSError as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else error.strerror
        raise InputError(f"{location}: {cause}. Check the path.") from None
    allowance = _Allowance(location)
    with _StoredFile(raw, allowance) as file:
        yield Source(location, file, allowance)
