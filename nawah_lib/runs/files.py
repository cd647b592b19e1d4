"""Where the project and users' files are, and how ours are written so that none is half there."""

import errno
import glob
import json
import os
import re
import shutil
import sysconfig
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from nawah_lib.runs.addresses import is_remote, withhold
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.remote import expand_remote

LIBRARY = Path(__file__).resolve().parents[1]
RECORDS = ".nawah"  # The folder of our locks and records
SET_ASIDE = "set-aside"  # The folder of what was replaced, and could not be deleted
_MARKER = ".lock-owner"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)

_base: ContextVar[Path | None] = ContextVar("base", default=None)


def project_root() -> Path:
    """Return the folder that holds `notebooks/` and `params/`.

    That is `$NAWAH_ROOT`, else the nearest such folder at or above the current one, else the
    checkout that the library runs from, else the current folder.
    """
    if named := os.environ.get("NAWAH_ROOT"):
        return Path(named).resolve()
    here = Path.cwd()
    for folder in (here, *here.parents, LIBRARY.parent):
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


@cache
def is_users_file(name: str) -> bool:
    """Tell a user's file or cell from one of Python, an installed package or Nawah."""
    path = Path(name).resolve()
    return not (
        name.startswith("<frozen ")
        or {"site-packages", "dist-packages"} & set(path.parts)
        or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
        or path.is_relative_to(LIBRARY)
    )


def resolve(location: str | os.PathLike[str]) -> str:
    """Make a path or glob absolute. An address loses its secrets, and "" stays as it is."""
    text = os.fspath(location)
    if not text or is_remote(text):
        return withhold(text)
    return os.path.normpath((_base.get() or project_root()) / Path(text).expanduser())


def portable(location: str | os.PathLike[str]) -> str:
    """Undo `resolve` for a path inside the project, so that records survive moving the project."""
    text = os.fspath(location)
    root = project_root()
    if text and not is_remote(text) and Path(text).is_relative_to(root):
        return Path(text).relative_to(root).as_posix()
    return text


def pretrained() -> Path:
    """Return the folder of the encoder that ships with Nawah."""
    return LIBRARY / "encoder"


def model_location(name: str | os.PathLike[str]) -> str:
    """Return where a model is. The name `pretrained` is the shipped one, unless a folder has it."""
    text = os.fspath(name)
    return str(pretrained()) if text == "pretrained" and not Path(text).exists() else text


def model_name(location: str) -> str:
    """Undo `model_location`, so that records do not depend on where Nawah is installed."""
    is_shipped = Path(location).resolve() == pretrained().resolve()
    return "pretrained" if is_shipped else portable(location)


def expand(pattern: str | os.PathLike[str]) -> list[str]:
    """List the files that a path, folder, glob or fsspec address names, in sorted order.

    Unless they are named, hidden files and folders are left out, and so is `set-aside/`. Nothing
    found gives an empty list.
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
        names = glob.glob(rest, root_dir=known, recursive=True)  # noqa: PTH207
        matches = [
            known / one for one in names if SET_ASIDE in rest or SET_ASIDE not in Path(one).parts
        ]
    found: set[str] = set()
    for match in matches:
        if not match.is_dir():
            found.add(str(match))
        for folder, inner, names in os.walk(match, followlinks=True):
            inner[:] = [name for name in inner if not name.startswith(".") and name != SET_ASIDE]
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
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def explain_disk_errors(path: Path) -> Iterator[None]:
    """Turn a full or unwritable disk under `path` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        number = _error_number(error)
        if number in _DISK_FULL:
            remedy = "Free some space and run the same command again; finished work is kept."
        elif number in _UNWRITABLE:
            remedy = "Check the path and its permissions, or choose another folder."
        else:
            raise
        place = getattr(error, "filename", None) or path
        raise InputError(f"{place}: {os.strerror(number)}. {remedy}") from error


def _error_number(error: Exception) -> int:
    """Return the system's number for an error, also where a library gives nothing but text."""
    if isinstance(error, OSError):
        # NumPy's `tofile` drops the number of a write that came up short.
        short = re.search(r"\d+ requested and \d+ written|Not enough free space", str(error))
        return error.errno or (errno.ENOSPC if short else 0)
    # safetensors and tokenizers pass on Rust's words.
    found = re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found else 0


@contextmanager
def atomic_path(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a name to write to, which replaces `path` only if the block ends well.

    `durable` also waits for the disk, so that the file outlives a power cut.
    """
    # A name of its own, so that two writers never share it
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with explain_disk_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if durable:
                sync(partial)
            partial.replace(path)
        finally:
            remove(partial)


@contextmanager
def atomic_folder(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield an empty folder to fill, which becomes `path` only if the block ends well.

    What was at `path` is deleted, so this is for caches and scratch. Results are published.
    """
    with atomic_path(path, durable=durable) as partial:
        partial.mkdir()
        yield partial
        old = partial.with_suffix(".old")
        with suppress(FileNotFoundError):
            path.rename(old)
        remove(old)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    """Write JSON atomically. NumPy's numbers and arrays are written as plain ones."""
    text = json.dumps(value, indent=2, ensure_ascii=False, default=_plain)
    with atomic_path(path, durable=durable) as partial:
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


def beside(path: Path, purpose: str) -> Path:
    """Return the place of a lock or record that belongs to `path`, and outlives its renaming."""
    return path.parent / (RECORDS * (path.parent.name != RECORDS)) / f"{path.name}.{purpose}"


@contextmanager
def folder_lock(folder: Path, wait: float = 0.5) -> Iterator[None]:
    """Keep other runs from writing `folder`, waiting `wait` seconds for one to leave.

    The lock ends with the process, but for one from another machine on a disk without `flock`.
    """
    path = beside(folder.resolve(), "lock")
    with explain_disk_errors(folder):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = _acquire(path, wait)
    if not lock:
        raise InputError(f"{folder}: {_holder(path)}. Wait for it, or choose another folder.")
    try:
        yield
    finally:
        lock.release()


def lock_holder(folder: Path) -> str:
    """Say who holds a folder's lock now; the empty string means nobody."""
    path = beside(folder.resolve(), "lock")
    with suppress(OSError):  # Such as another user's folder, which may only be read
        if path.exists() or path.with_suffix(_MARKER).exists():
            if not (lock := _acquire(path, 0)):
                return _holder(path)
            lock.release()
    return ""


def _acquire(path: Path, wait: float) -> Any:
    """Return the lock, or None if another process keeps it."""
    import filelock

    with suppress(filelock.Timeout):
        try:
            return filelock.FileLock(path, wait, fallback_to_soft=False).acquire().lock
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        # Without flock a file is the lock. filelock drops that of a dead process of this machine.
        return filelock.SoftFileLock(path.with_suffix(_MARKER), wait).acquire().lock
    return None


def _holder(path: Path) -> str:
    with suppress(OSError):
        owner = " on ".join((marker := path.with_suffix(_MARKER)).read_text().splitlines()[:2])
        return (
            f"another run holds {marker} (process {owner}). This disk has no flock, so a killed "
            "job leaves that file behind: delete it if that process is no longer running"
        )
    return "another run is writing there"
