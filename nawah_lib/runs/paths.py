"""Where the project is, and what a relative path means."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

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
