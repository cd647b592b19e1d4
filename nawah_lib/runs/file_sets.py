"""Put a set of files in place, deleting or overwriting only what we wrote and is unchanged.

A folder may hold several sets, each under a `name`, beside the user's own files. What each set
consists of is recorded in the folder's `.nawah/`.
"""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import (
    NewerFormatError,
    explain_disk_errors,
    folder_lock,
    read_versioned_json,
    remove,
    sync,
    write_json,
)
from nawah_lib.runs.fingerprint import fingerprint_file, remember

FORMAT_VERSION = 1
RECORDS = ".nawah"
SET_ASIDE = "set-aside"
_JOURNAL = ".journal.json"
_WAIT = 60  # Seconds for which another process may be moving the same files

Fingerprints = Mapping[str, str]
"""Paths inside a folder -> the fingerprints of the files as we wrote them."""


def publish(
    source: Path,
    folder: Path,
    name: str,
    *,
    earlier: Fingerprints | None = None,
    leave: Collection[str] = (),
    last: Sequence[str] = (),
    known: Fingerprints | None = None,
    durable: bool = True,
    memo: Path | None = None,
) -> dict[str, str]:
    """Move all files under `source` to the same paths under `folder`, and return their digests.

    They replace the set that was last published there as `name`. Its unchanged files are deleted;
    its changed ones, and foreign ones that are in the way, go to `folder/set-aside/` with a
    warning. All else stays, in subfolders too. `source`, which is on the same disk, is used up.
    After a kill the old set is whole, or else `finish_publishing` makes the new one whole.

    `earlier`: more files of the old set, known from a record of the caller's own.
    `leave`: files of the old set that stay, and are the user's from now on.
    `last`: files whose presence says that a set is whole. They go first and come last, and old
        and new files are then never there together. Otherwise each is replaced in one step.
    `known`: fingerprints that need not be computed again. One whose file is not in `source`
        names a member of the new set that is already in `folder`.
    `durable`: wait for the disk first, so that the files outlive a power cut.
    `memo`: as for `fingerprint_file`.
    """
    with explain_disk_errors(folder):
        finish_publishing(folder, name)
        files = dict(known or {})
        for path in sorted(source.rglob("*")):
            if path.is_file() and (inside := path.relative_to(source).as_posix()) not in files:
                files[inside] = fingerprint_file(path)
        old = {**published(folder, name), **(earlier or {})}
        journal = {
            "format_version": FORMAT_VERSION,
            "files": files,
            "earlier": {path: digest for path, digest in old.items() if path not in leave},
            "last": list(last),
        }
        write_json(source / _JOURNAL, journal)
        if durable:
            sync(source)
        incoming = _incoming(folder, name)
        incoming.parent.mkdir(parents=True, exist_ok=True)
        remove(incoming)
        source.rename(incoming)  # From here on, the new set stands.
        finish_publishing(folder, name, memo)
    return files


@contextmanager
def publishing(folder: Path, name: str, **options: Any) -> Iterator[Path]:
    """Yield an empty folder to fill, which goes to `publish` only if the block ends well."""
    partial = folder / RECORDS / f"{name}.partial"
    with explain_disk_errors(folder):
        remove(partial)
        partial.mkdir(parents=True)
        try:
            yield partial
            publish(partial, folder, name, **options)
        finally:
            remove(partial)
            with suppress(OSError):
                partial.parent.rmdir()


@contextmanager
def publishing_file(path: Path, **options: Any) -> Iterator[Path]:
    """Yield a name to write to, which is published as `path` only if the block ends well."""
    with publishing(path.parent, path.name, **options) as partial:
        yield partial / path.name


def finish_publishing(folder: Path, name: str, memo: Path | None = None) -> None:
    """Move a whole new set into place, if one waits. Readers call this before they open it."""
    incoming = _incoming(folder, name)
    if not (incoming / _JOURNAL).is_file():
        return
    with folder_lock(incoming.parent, wait=_WAIT), explain_disk_errors(folder):
        if not (incoming / _JOURNAL).is_file():  # Whoever held the lock has done it.
            return
        journal = read_versioned_json(incoming / _JOURNAL, FORMAT_VERSION, f"Delete {incoming}.")
        files, earlier, last = journal["files"], journal["earlier"], journal["last"]
        waiting = [path for path in files if _is_inside(path) and (incoming / path).is_file()]
        waiting.sort(key=lambda path: last.index(path) if path in last else -1)
        stale = [path for path in earlier if _is_inside(path) and path not in files]
        markers = [path for path in waiting if path in last and (folder / path).is_file()]
        for path in [*markers, *stale]:
            _clear(folder, path, [earlier.get(path), files.get(path)], memo, needed=path in files)
        for path in waiting:
            digests = [earlier.get(path), files[path]]
            if last or not _is_unchanged(folder, path, digests, memo):
                _clear(folder, path, digests, memo, needed=True)
        for path in waiting:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (incoming / path).replace(folder / path)
            remember(folder / path, files[path], memo)
        (incoming / _JOURNAL).replace(_record(folder, name))
        remove(incoming)


def published(folder: Path, name: str) -> dict[str, str]:
    """Return the files of the set that was last published as `name`, as they were then."""
    try:
        return dict(read_versioned_json(_record(folder, name), FORMAT_VERSION, "")["files"])
    except NewerFormatError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # Without a record nothing is known to be ours, so nothing is deleted.


def discard(folder: Path, written: Fingerprints, memo: Path | None = None) -> None:
    """Delete those of these files that are unchanged, and the subfolders that this empties."""
    for path, digest in written.items():
        if _is_inside(path) and _is_unchanged(folder, path, [digest], memo):
            _delete(folder, path)


def set_aside(folder: Path, path: str, why: str) -> Path:
    """Move a file or a subfolder to `folder/set-aside/`, overwriting nothing, and say so."""
    for number in itertools.count(1):
        target = folder / (SET_ASIDE if number == 1 else f"{SET_ASIDE}-{number}") / path
        if not os.path.lexists(target) and not _obstacle(folder, target):
            break
    target.parent.mkdir(parents=True, exist_ok=True)
    (folder / path).rename(target)
    warn(f"{folder / path} {why}, so it was moved to {target}.")
    return target


def _incoming(folder: Path, name: str) -> Path:
    return folder / RECORDS / f"{name}.incoming"


def _record(folder: Path, name: str) -> Path:
    return folder / RECORDS / f"{name}.written"


def _is_inside(path: str) -> bool:
    parts = Path(path).parts
    return bool(parts) and ".." not in parts and not Path(path).is_absolute()


def _obstacle(folder: Path, file: Path) -> Path | None:
    """Return the link or file that stands where one of a file's folders should be."""
    for inner in reversed(file.relative_to(folder).parents[:-1]):
        if (folder / inner).is_symlink() or (folder / inner).is_file():
            return inner
    return None


def _is_unchanged(
    folder: Path, path: str, digests: Collection[str | None], memo: Path | None
) -> bool:
    file = folder / path
    # A link is the user's doing, and what it leads to may belong to another run.
    if _obstacle(folder, file) or file.is_symlink() or not file.is_file():
        return False
    with suppress(InputError):
        return fingerprint_file(file, memo) in digests
    return False


def _clear(
    folder: Path, path: str, digests: Sequence[str | None], memo: Path | None, *, needed: bool
) -> None:
    """Free a path. `digests` are what we wrote there before, if we did, and what we will."""
    if obstacle := _obstacle(folder, folder / path):
        if needed:
            set_aside(folder, obstacle.as_posix(), "is a link or a file where a folder must be")
    elif _is_unchanged(folder, path, digests, memo):
        _delete(folder, path)
    elif os.path.lexists(folder / path):
        why = "was changed after Nawah wrote it" if digests[0] else "is in the way of a new file"
        set_aside(folder, path, why)


def _delete(folder: Path, path: str) -> None:
    (folder / path).unlink()
    with suppress(OSError):  # Not empty
        for inner in Path(path).parents[:-1]:
            (folder / inner).rmdir()
