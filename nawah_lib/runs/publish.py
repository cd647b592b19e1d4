"""Rule 1: a result is built aside under a lock, and renamed into place whole.

The old result is deleted only if it is as we wrote it and cheap to rebuild; otherwise it moves to
`set-aside/`. Locks, unfinished results and the records of single files lie in the `.nawah/` beside
the result. A folder's record lies in its own `.nawah/`, so that it travels with it.
"""

import glob
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from nawah_lib.runs.addresses import is_remote
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, ProtectedError, warn
from nawah_lib.runs.files import (
    RECORDS,
    SET_ASIDE,
    NewerFormatError,
    beside,
    expand,
    explain_disk_errors,
    folder_lock,
    lock_holder,
    read_versioned_json,
    remove,
    sync,
    write_json,
)
from nawah_lib.runs.fingerprint import fingerprint_file

FORMAT_VERSION = 1
WORK = ".work"  # In a stage's folder: unfinished work
_BOOKKEEPING = {RECORDS, ".lock", ".DS_Store"}
_JOURNAL = ".journal.json"  # Among the files of a set that is being moved in
_FOREVER = -1

Digests = Mapping[str, str]
"""Paths inside a folder -> the fingerprints of the files as we wrote them."""

Paths = Iterable[str | os.PathLike[str]]


@contextmanager
def publishing(
    folder: Path,
    name: str,
    *,
    protect: str = "",
    force: bool = False,
    inputs: Paths = (),
    ours: bool = False,
    durable: bool = True,
) -> Iterator[Path]:
    """Yield an empty folder to fill, which replaces `folder` only if the block ends well.

    `name` is the kind of result. The other options are those of `check_target` and `publish`.
    """
    folder, inputs = Path(folder).resolve(), list(inputs)
    options: dict[str, Any] = {"protect": protect, "force": force, "inputs": inputs, "ours": ours}
    check_target(folder, name, **options)
    with building(folder) as partial:
        check_target(folder, name, **options)  # Another process may have published meanwhile.
        yield partial
        earlier = None if protect and any(_contents(folder)) else written(folder, name)
        record(partial, name, {one: fingerprint_file(partial / one) for one in _contents(partial)})
        publish(partial, folder, earlier, durable=durable)


def check_target(
    folder: Path,
    name: str,
    *,
    protect: str = "",
    force: bool = False,
    inputs: Paths = (),
    ours: bool = False,
) -> None:
    """Refuse a folder that a result of this kind may not replace.

    `protect` describes a costly result, such as "a trained classifier", which takes `force`.
    `ours` says that the caller has recognised a result of the first release, which has no record.
    """
    finish_publishing(folder)
    refuse_inputs(folder, inputs)
    check_place(folder)
    if not any(_contents(folder)):
        return
    if not (ours or written(folder, name)):
        raise InputError(
            f"{folder} holds files that are not Nawah's {name} result, and a result replaces its "
            "whole folder. Name a new or empty folder."
        )
    if protect and not force:
        raise ProtectedError(
            f"{folder} holds {protect}. Choose another folder, or set force (--force) to move it "
            f"to {SET_ASIDE}/."
        )


def check_place(folder: Path) -> None:
    """Refuse a folder that could not be swapped for another, before any work is done."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the result is a folder. Choose another name.")
    if Path.cwd().is_relative_to(folder.resolve()) or folder.resolve().is_mount():
        raise InputError(
            f"{folder} cannot be replaced as a whole, since it holds the current folder or is a "
            "mount point. Run this from another folder, or name a new folder inside it."
        )
    if folder.exists() and not os.access(folder, os.W_OK):
        raise InputError(f"{folder} may not be written to. Allow that, or choose another folder.")


def refuse_inputs(target: Path, inputs: Paths) -> None:
    """Refuse to write a file or folder that is, or holds, something that is being read."""
    names = [os.fspath(one) for one in inputs if one] if target.exists() else []
    globs = (name for name in names if glob.has_magic(name) and not is_remote(name))
    for given in map(Path, [*names, *chain.from_iterable(map(expand, globs))]):
        is_inside = given.resolve().is_relative_to(target.resolve())
        if is_inside or (given.exists() and given.samefile(target)):
            raise InputError(
                f"{target}: writing there would replace the input {given}, which force does not "
                "allow either. Choose another place for the output, or copy the input elsewhere."
            )


def publish(
    source: Path,
    folder: Path,
    earlier: Digests | None,
    *,
    carry: Sequence[Path] = (),
    durable: bool = True,
    memo: Path | None = None,
) -> None:
    """Swap `source`, which is on the same disk, for `folder`. The caller holds the folder's lock.

    After a kill the old folder is whole, or else `finish_publishing` completes the swap.

    `earlier`: the old result's files, or None to set it aside whatever it holds.
    `carry`: paths in the old folder that move to the top of the new one, unless it has that name.
    `durable`: wait for the disk first, so that the result outlives a power cut.
    `memo`: as for `fingerprint_file`.
    """
    if durable:
        sync(source)
    plan: dict[str, Any] = {"earlier": earlier, "in_work": source.is_relative_to(folder / WORK)}
    plan["carry"] = [path.relative_to(folder).as_posix() for path in carry]
    folder = folder.resolve()
    with folder_lock(beside(folder, "swap"), _FOREVER):
        write_json(beside(folder, "plan"), plan)
        source.rename(beside(folder, "new"))  # From here on, the new result stands.
        _swap(folder, memo)


def finish_publishing(path: str | os.PathLike[str]) -> None:
    """Complete an interrupted swap of a result that is or holds `path`. Readers call this."""
    path = Path(path).resolve()
    with explain_disk_errors(path):
        for folder in [*reversed(path.parents), path][1:]:
            if os.path.isdir(new := beside(folder, "new")):  # noqa: PTH112 (it may be unreadable)
                with folder_lock(beside(folder, "swap"), _FOREVER):
                    if new.is_dir():  # Or else whoever held the lock has done it.
                        _swap(folder)
        for folder in (path, path.parent):
            for journal in folder.glob(f"{RECORDS}/*.incoming/{_JOURNAL}"):
                with folder_lock(journal.parent, _FOREVER):
                    _move_in(folder, journal.parent)


def _swap(folder: Path, memo: Path | None = None) -> None:
    """Each step can be repeated, so whoever comes next can take over at any of them."""
    new, plan = beside(folder, "new"), json.loads(beside(folder, "plan").read_bytes())
    for inside in plan["carry"]:
        if (folder / inside).exists() and not (target := new / Path(inside).name).exists():
            (folder / inside).rename(target)
        elif Path(inside).parent.name:  # The new result's own copy, from where it was built
            remove(folder / inside)
    old = beside(folder, "old")
    remove(old)
    if folder.exists():
        if plan.get("in_work"):
            remove(folder / WORK)
        if (ours := plan["earlier"]) is None:
            set_aside(folder, "is being replaced")
        elif other := _not_as_written(folder, ours, plan["carry"], memo):
            set_aside(folder, f"holds {other}, which is not as Nawah wrote it")
        else:
            folder.rename(old)
    new.rename(folder)
    remove(old)
    beside(folder, "plan").unlink()


def publish_files(
    source: Path, folder: Path, name: str, files: Digests, earlier: Digests, keep_old: bool = False
) -> None:
    """Move `files` from `source`, in their order, into a folder that holds other things too.

    The `earlier` files go first: each is retired or, with `keep_old`, all are set aside together.
    `source` is on the same disk, and is used up. `finish_publishing` completes this after a kill.
    """
    old = {one: earlier[one] for one in earlier if os.path.lexists(folder / one)}
    journal = {"format_version": FORMAT_VERSION, "files": files, "old": old}
    with folder_lock(waiting := folder / RECORDS / f"{name}.incoming", _FOREVER):
        _move_in(folder, waiting)
        if keep_old and old:
            journal["aside"] = (aside := _unused_place(folder / name)).name
            warn(f"{folder} holds other {name}, so they are moved to {aside}.")
        write_json(source / _JOURNAL, journal)
        source.rename(waiting)  # From here on, the new files stand.
        _move_in(folder, waiting)


def _move_in(folder: Path, waiting: Path) -> None:
    """As in `_swap`, each step can be repeated. The second release left such journals too."""
    if (journal := waiting / _JOURNAL).exists():
        plan, present = json.loads(journal.read_bytes()), set(_contents(waiting))
        for one, digest in plan.pop("old", {}).items():
            if Path(one).name != one or not os.path.lexists(folder / one):
                continue
            if "aside" in plan:
                (aside := folder / SET_ASIDE / plan["aside"]).mkdir(parents=True, exist_ok=True)
                (folder / one).rename(aside / one)
            else:
                retire(folder / one, digest)
        write_json(journal, {key: plan[key] for key in ("format_version", "files")})
        for one in filter(present.__contains__, plan["files"]):
            if os.path.lexists(folder / one):
                set_aside(folder / one, "is being replaced")
            (folder / one).parent.mkdir(parents=True, exist_ok=True)
            (waiting / one).rename(folder / one)
        journal.replace(waiting.with_suffix(".written"))
    remove(waiting)


@contextmanager
def publishing_file(path: Path, *, inputs: Paths = (), durable: bool = True) -> Iterator[Path]:
    """Yield a name to write to, which replaces the file `path` only if the block ends well.

    What is there is set aside, unless it is as we wrote it or equals the new file.
    """
    path = Path(path).absolute()
    refuse_inputs(path, inputs)
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a device, and the result is a file. Name a file.")
    with building(path) as partial:
        yield partial / path.name
        if durable:
            sync(partial)
        digest = fingerprint_file(partial / path.name)
        if os.path.lexists(path) and _digest(path) not in (digest, _recorded(path)):
            set_aside(path, "is not as Nawah wrote it")
        (partial / path.name).replace(path)
        record(path.parent, path.name, {path.name: digest})


def retire(path: Path, digest: str | None = None) -> None:
    """Delete a published file if it is as we wrote it, and otherwise set it aside.

    `digest` is what we wrote, if the caller has a record of its own.
    """
    if os.path.lexists(path) and _digest(path) != (_recorded(path) if digest is None else digest):
        set_aside(path, "is not as Nawah wrote it")
    path.unlink(missing_ok=True)
    _record(path.parent, path.name).unlink(missing_ok=True)


def set_aside(path: Path, why: str) -> Path:
    """Move a file or folder into the `set-aside/` beside it, overwriting nothing, and say so."""
    (target := _unused_place(path)).parent.mkdir(exist_ok=True)
    path.rename(target)
    warn(f"{path} {why}, so it was moved to {target}.")
    return target


def _unused_place(path: Path) -> Path:
    names = (path.stem + (f"-{n}" if n > 1 else "") + path.suffix for n in count(1))
    places = (path.parent / SET_ASIDE / name for name in names)
    return next(place for place in places if not os.path.lexists(place))


def record(folder: Path, name: str, files: Digests) -> None:
    """Note that we wrote these files in `folder`, as the result `name`."""
    content = {"format_version": FORMAT_VERSION, "files": files}
    write_json(_record(folder, name), content, durable=False)


def is_intact(folder: Path, name: str) -> bool:
    """Tell whether `folder` holds the result `name` unchanged, but for a model card."""
    finish_publishing(folder)
    files = {one: digest for one, digest in written(folder, name).items() if one != "README.md"}
    return bool(files) and all(_digest(folder / one) == digest for one, digest in files.items())


def written(folder: Path, name: str) -> dict[str, str]:
    """Return the files that were last published in `folder` as `name`, as they were then."""
    try:
        return dict(read_versioned_json(_record(folder, name), FORMAT_VERSION, "")["files"])
    except NewerFormatError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # Without a record nothing is known to be ours, so nothing is deleted.


@contextmanager
def building(target: Path) -> Iterator[Path]:
    """Wait for the target's lock, and yield an empty folder on its disk."""
    if holder := lock_holder(target):
        say(f"{target}: {holder}. Waiting for it.")
    partial = beside(target, "partial")
    with folder_lock(target, _FOREVER), explain_disk_errors(target):
        remove(partial)
        partial.mkdir(parents=True)
        try:
            yield partial
        finally:
            remove(partial)


def _record(folder: Path, name: str) -> Path:
    return folder / RECORDS / f"{name}.written"


def _contents(folder: Path) -> Iterator[str]:
    """Yield the files and links under a folder, without our bookkeeping."""
    for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
        if entry.name in _BOOKKEEPING:
            continue
        if entry.is_dir() and not entry.is_symlink():
            yield from (f"{entry.name}/{inside}" for inside in _contents(entry))
        else:
            yield entry.name


def _not_as_written(folder: Path, files: Digests, carried: list[str], memo: Path | None) -> str:
    """Name a file that deleting a folder would lose, or return ""."""
    for one in _contents(folder):
        if _digest(folder / one, memo) != files[one] if one in files else one not in carried:
            return one
    return ""


def _recorded(path: Path) -> str:
    return written(path.parent, path.name).get(path.name, "")


def _digest(path: Path, memo: Path | None = None) -> str | None:
    """A link is the user's doing, and what it leads to may belong to another run."""
    with suppress(InputError):
        if path.is_file() and not path.is_symlink():
            return fingerprint_file(path, memo)
    return None
