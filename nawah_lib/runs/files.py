"""Where the project and users' files are, and how ours are written so that none is half there."""

import errno
import glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.remote import expand_remote

_base: ContextVar[Path | None] = ContextVar("base", default=None)


def project_root() -> Path:
    """Return the folder that holds `notebooks/` and `params/`.

    That is `$NAWAH_ROOT`, else the nearest such folder at or above the current one, else the
    checkout that the library runs from, else the current folder.
    """
    if named := os.environ.get("NAWAH_ROOT"):
        return Path(named).resolve()
    here = Path.cwd()
    for folder in (here, *here.parents, Path(__file__).resolve().parents[2]):
        if (folder / "notebooks").is_dir() and (folder / "params").is_dir():
            return folder
    return here


@contextmanager
def relative_to(folder: Path) -> Iterator[None]:
    """Resolve relative paths against `folder`, and not the project's root, inside the block."""
    token = _base.set(folder)
    try:
        yield
    finally:
        _base.reset(token)


def is_remote(location: str) -> bool:
    """Tell an fsspec address from a local path."""
    return "://" in location


def resolve(location: str | os.PathLike[str]) -> str:
    """Make a path or glob absolute. An address, and the empty string, stay as they are."""
    text = os.fspath(location)
    if not text or is_remote(text):
        return text
    return os.path.normpath((_base.get() or project_root()) / Path(text).expanduser())


def portable(location: str | os.PathLike[str]) -> str:
    """Undo `resolve` for a path inside the project, so that records survive moving the project."""
    text = os.fspath(location)
    root = project_root()
    if text and not is_remote(text) and Path(text).is_relative_to(root):
        return Path(text).relative_to(root).as_posix()
    return text


LOCK_NAME = ".lock"


def expand(pattern: str | os.PathLike[str]) -> list[str]:
    """List the files that a path, folder, glob or fsspec address names, in sorted order.

    Hidden files and folders inside a folder are left out. Nothing found gives an empty list.
    """
    text = os.fspath(pattern)
    if is_remote(text):
        return expand_remote(text)
    path = Path(text)
    if path.exists():
        matches = [path]
    else:
        # Brackets in the name of a folder that exists are not part of the pattern.
        known = next((parent for parent in path.parents if parent.is_dir()), Path())
        rest = str(path.relative_to(known))
        matches = [known / m for m in glob.glob(rest, root_dir=known, recursive=True)]  # noqa: PTH207
    found: set[str] = set()
    for match in matches:
        if not match.is_dir():
            found.add(str(match))
        for folder, inner, names in os.walk(match, followlinks=True):
            inner[:] = [name for name in inner if not name.startswith(".")]
            found.update(str(Path(folder, name)) for name in names if not name.startswith("."))
    return sorted(found)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, or a folder with all in it, is on the disk."""
    if path.is_dir():
        for child in path.iterdir():
            sync(child)
        if os.name == "nt":
            return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def explain_disk_errors(path: Path) -> Iterator[None]:
    """Turn a full or unwritable disk under `path` into an `InputError`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space and run the same command again; finished work is kept."
        elif error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            remedy = "Check the path and its permissions, or choose another folder."
        else:
            raise
        raise InputError(f"{error.filename or path}: {error.strerror}. {remedy}") from error


@contextmanager
def atomic_path(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a name to write to, which replaces `path` only if the block ends well.

    `durable` also waits for the disk, so that the file outlives a power cut.
    """
    partial = path.with_name(f".{path.name}.partial")
    with explain_disk_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(partial)
        try:
            yield partial
            if durable:
                sync(partial)
            replace(partial, path)
        finally:
            remove(partial)


@contextmanager
def atomic_folder(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield an empty folder to fill, which replaces `path` only if the block ends well."""
    with atomic_path(path, durable=durable) as partial:
        partial.mkdir()
        yield partial


def replace(source: Path, target: Path) -> None:
    """Rename a file or folder over another. `target` is old, absent or new, and never a mix."""
    old = target.with_name(f".{target.name}.old")
    if target.is_dir():
        remove(old)
        target.rename(old)
    source.replace(target)
    remove(old)


def write_json(path: Path, value: Any) -> None:
    """Write JSON atomically. NumPy's numbers and arrays are written as plain ones."""
    text = json.dumps(value, indent=2, ensure_ascii=False, default=_plain)
    with atomic_path(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


def read_versioned_json(path: Path, newest: int, remedy: str) -> dict[str, Any]:
    """Read one of our JSON records, refusing a damaged one and one of a later format."""
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: damaged ({type(error).__name__}: {error}). {remedy}") from None
    if version > newest:
        raise NewerFormatError(
            f"{path}: format version {version}, but this Nawah reads up to {newest}. Upgrade Nawah."
        )
    return record


class NewerFormatError(InputError):
    """A sound file from a later release, which must not be treated as damaged."""


@contextmanager
def folder_lock(folder: Path, wait: float = 0) -> Iterator[None]:
    """Create `folder` and keep other runs out of it. The lock ends with the process."""
    import filelock

    with explain_disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / LOCK_NAME, timeout=wait)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"{folder}: another run is writing this folder. "
                "Wait for it to end, or choose another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()
