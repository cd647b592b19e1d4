"""Fingerprints of content: the same bytes give the same value, wherever they lie."""

import errno
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from nawah_lib.runs.addresses import authorise, is_remote, redact
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path
from nawah_lib.runs.remote import request

BLOCK = 1 << 20
_MARKS = ("size", "blob_id", "ETag", "etag", "md5Hash", "Content-MD5", "Last-Modified", "mtime")
REMEMBER_FROM = 64 << 20  # Smaller files are hashed afresh every time.


def fingerprint_value(value: Any) -> str:
    """Fingerprint anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def fingerprint_file(location: str | os.PathLike[str], memo: Path | None = None) -> str:
    """Fingerprint all of a local file's bytes, or what its server says of a remote one.

    A large file's fingerprint is kept in the folder `memo` until the file is touched.
    """
    if is_remote(os.fspath(location)):
        return _fingerprint_remote(os.fspath(location))
    path = Path(location)
    try:
        if (note := _note(path, memo)) and note.exists():
            return note.read_text()
        digest = _hash_blocks(path, path.stat().st_size)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the file.") from None
    _write_note(note, digest)
    return digest


def remember(path: Path, digest: str, memo: Path | None) -> None:
    """Spare `fingerprint_file` reading a large file again that was only moved."""
    _write_note(_note(path, memo), digest)


def file_state(path: Path) -> list[int]:
    """Return numbers that change whenever a file is touched."""
    stat = path.stat()
    return [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _note(path: Path, memo: Path | None) -> Path | None:
    if memo and path.stat().st_size >= REMEMBER_FROM:
        return memo / fingerprint_value(file_state(path))
    return None


def _write_note(note: Path | None, digest: str) -> None:
    if note:
        with suppress(InputError, OSError), atomic_path(note) as partial:  # Only a cache.
            partial.write_text(digest)


def _hash_blocks(path: Path, size: int) -> str:
    """Hash the blocks' hashes, so that the holes of a sparse file need not be read."""
    total = xxhash.xxh3_128()
    buffer = bytearray(BLOCK)
    zeros = xxhash.xxh3_128_digest(buffer)
    data_at = -1
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, BLOCK):
            if data_at < start:
                data_at = _next_data(file.fileno(), start, size)
            if data_at >= start + BLOCK:
                total.update(zeros)
            else:
                file.seek(start)
                total.update(xxhash.xxh3_128_digest(memoryview(buffer)[: file.readinto(buffer)]))
    return total.hexdigest()


def _next_data(descriptor: int, start: int, size: int) -> int:
    try:
        return os.lseek(descriptor, start, os.SEEK_DATA)
    except OSError as error:
        return size if error.errno == errno.ENXIO else start


def _fingerprint_remote(address: str) -> str:
    """Trust a server's checksum or date. With neither, only the content shows a change."""
    marks = _marks(address)
    checksums, dates = marks[1:-2], marks[-2:]
    # A query may choose among files that have one date.
    if set(checksums + dates * (redact(address) == address)) != {"None"}:
        return fingerprint_value([redact(address), *marks])

    def content(system: Any, path: str) -> str:
        digest = xxhash.xxh3_128()
        # A block size of 0 streams a web page in one request.
        with system.open(path, **({"block_size": 0} if address.startswith("http") else {})) as file:
            while block := file.read(BLOCK):
                digest.update(block)
        return digest.hexdigest()

    return request(address, content)


def format_2_fingerprint(location: str, memo: Path) -> str:
    """Return what manifests up to format 2 recorded of a file."""
    if is_remote(location):
        return fingerprint_value([authorise(location), *_marks(location)])
    return fingerprint_file(location, memo)


def _marks(address: str) -> list[str]:
    try:
        info = request(address, lambda system, path: system.info(path))
    except FileNotFoundError:
        raise InputError(f"{address}: no such file. Check the address.") from None
    return [str(info.get(mark)) for mark in _MARKS]
