"""A file at an fsspec address, whose failed reads are tried again."""

import io
from contextlib import suppress
from functools import partial
from typing import Any

from nawah_lib.corpus.options import MIB
from nawah_lib.runs.remote import retrying


class RemoteFile(io.RawIOBase):
    """Where a server gives no ranges, a dropped download starts again from its first byte."""

    def __init__(self, address: str, read_ahead: bool) -> None:
        import fsspec

        self._retry, self._position = partial(retrying, address), 0
        self._file: Any = None
        system, path = self._retry(lambda: fsspec.core.url_to_fs(address))
        self._size = self._retry(lambda: system.size(path)) or 0
        self._open = partial(system.open, path, cache_type="none")
        self._ranges = not address.startswith("http") or self._retry(self._serves_ranges)
        if read_ahead or not self._ranges:
            self._open = partial(system.open, path, block_size=None if self._ranges else 0)

    def _serves_ranges(self) -> bool:
        with suppress(ValueError), self._open() as file:
            return file.seek(1) == len(file.read(1))
        return False

    def _read(self, count: int) -> bytes:
        file, self._file = self._file or self._open(), None  # A failure forgets the connection.
        if self._ranges:
            file.seek(self._position)
        while file.tell() < self._position and file.read(min(self._position - file.tell(), MIB)):
            pass  # These bytes were read before.
        if not (data := file.read(count)) and self._position < self._size:
            raise ConnectionError(f"it ended at byte {self._position:,} of {self._size:,}")
        self._file, self._position = file, self._position + len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self._retry(lambda: self._read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def seekable(self) -> bool:
        return self._ranges

    def readable(self) -> bool:
        return True
