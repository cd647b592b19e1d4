"""A file at an fsspec address, read so that a dropped connection loses nothing."""

import io
from contextlib import suppress
from typing import Any

from nawah_lib.corpus.options import MIB
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.remote import retrying


class RemoteFile(io.RawIOBase):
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
