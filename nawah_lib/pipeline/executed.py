"""The notebooks that `nawah run` has executed, and the state of each of a run's stages.

They lie in `run_dir/executed/`, so that a failed attempt leaves a finished stage untouched.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nawah_lib.pipeline.project import STAGES, notebook_path
from nawah_lib.runs.code import current_code
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.file_sets import published, publishing, set_aside
from nawah_lib.runs.files import (
    LOCK_NAME,
    NewerFormatError,
    atomic_path,
    folder_lock,
    lock_holder,
    write_json,
)
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.manifest import MANIFEST_NAME, Manifest, read_manifest, stale_reasons

FORMAT_VERSION = 1

Notebook = dict[str, Any]
Kind = Literal["finished", "bench", "unfinished"]


def executed_path(folder: Path, kind: Kind = "finished") -> Path:
    """Return where the executed notebook of the stage in `folder` is kept."""
    suffix = "" if kind == "finished" else f".{kind}"
    return folder.parent / "executed" / f"{folder.name}{suffix}.ipynb"


@contextmanager
def executing(folder: Path) -> Iterator[None]:
    """Show a stage as running for as long as its notebook is, and keep a second run out."""
    with folder_lock(_executing_folder(folder)):
        yield


def _executing_folder(folder: Path) -> Path:
    return folder.parent / ".executing" / folder.name


def draft_path(folder: Path) -> Path:
    """Return where papermill saves a stage's notebook as it runs, out of the user's way."""
    return _executing_folder(folder) / "draft.ipynb"


def write_executed(folder: Path, kind: Kind, notebook: Notebook, error: str = "") -> None:
    """Keep a notebook, stamped with what it was made from and, if it failed, with why."""
    stamp = {"format_version": FORMAT_VERSION, "error": error, **_made_from(folder)}
    metadata = {**notebook["metadata"], "nawah": stamp}
    path = executed_path(folder, kind)
    with publishing(folder.parent, path.name, durable=False) as partial:
        write_json(partial / path.relative_to(folder.parent), {**notebook, "metadata": metadata})


def drop_unfinished(folder: Path) -> None:
    """Delete the notebook of an unfinished attempt, or set it aside if it may have been edited."""
    path = executed_path(folder, "unfinished")
    if published(folder.parent, path.name):
        with publishing(folder.parent, path.name, durable=False):
            pass
    elif path.is_file():
        set_aside(folder.parent, str(path.relative_to(folder.parent)), "may have been edited")


def read_executed(folder: Path, kind: Kind = "finished") -> Notebook | None:
    """Return a kept notebook, or None if there is none or the stage has been built anew since."""
    notebook = _read_stamped(executed_path(folder, kind))
    manifest = notebook and notebook["metadata"]["nawah"].get("manifest")
    return notebook if kind == "bench" or manifest == _manifest_print(folder) else None


def _read_stamped(path: Path) -> Notebook | None:
    try:
        notebook = json.loads(path.read_text(encoding="utf-8"))
        version = int(notebook["metadata"]["nawah"]["format_version"])
    except (OSError, ValueError, KeyError, TypeError):
        return None  # It is only a record: the next run writes it again.
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path}: format version {version}, but this Nawah reads up to {FORMAT_VERSION}. "
            "Upgrade Nawah."
        )
    return notebook


def remembered(folder: Path, name: str, source: Any, render: Callable[[], str]) -> str:
    """Return a part of a stage's report, which is rendered again only if `source` or code changed.

    Importing nbconvert and pandas would be most of a run that has nothing to do.
    """
    key = fingerprint_value([source, current_code()])
    kept = folder.parent / ".rendered" / f"{folder.name}.{name}"
    with suppress(OSError, ValueError):
        found, _, text = kept.read_text(encoding="utf-8").partition("\n")
        if found == key + fingerprint_value(text):
            return text
    text = render()
    # The run may be someone else's, and read-only.
    with suppress(OSError, ValueError), atomic_path(kept, durable=False) as partial:
        partial.write_text(f"{key}{fingerprint_value(text)}\n{text}", encoding="utf-8")
    return text


def is_current(folder: Path) -> bool:
    """Tell whether executing a finished stage's notebook again would show nothing new."""
    notebook = read_executed(folder)
    stamp = {"mark": "", **notebook["metadata"]["nawah"]} if notebook else {}
    return bool(notebook) and _made_from(folder).items() <= stamp.items()


def last_error(folder: Path) -> str:
    """Return why the stage's last attempt failed, or "" if it did not."""
    notebook = read_executed(folder, "unfinished")
    return notebook["metadata"]["nawah"].get("error", "") if notebook else ""


def _made_from(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    needs = manifest.needs if manifest else []
    return {
        "source": fingerprint_file(notebook_path(folder.name)),
        "manifest": _manifest_print(folder),
        "mark": manifest.mark(notebook_path(folder.name)) if manifest else "",
        "upstream": [_manifest_print(folder.parent / stage) for stage in needs],
    }


def _manifest_print(folder: Path) -> str | None:
    path = folder / MANIFEST_NAME
    return fingerprint_file(path) if path.is_file() else None


@dataclass(frozen=True)
class Status:
    """One stage of a run, judged by its recorded settings."""

    folder: Path
    state: Literal["done", "stale", "missing", "running"]
    reasons: list[str]
    manifest: Manifest | None
    error: str  # Why its last attempt failed, if it did
    mark: str = ""  # "made by other code", and how, if it was

    @property
    def stage(self) -> str:
        """The stage's name."""
        return self.folder.name


def run_status(run_dir: Path) -> list[Status]:
    """Return the state of every stage. A stage that reads a stale one is stale as well."""
    found: dict[str, Status] = {}
    for stage in STAGES:
        try:
            found[stage] = _status(run_dir / stage, found)
        except InputError as unreadable:
            found[stage] = Status(run_dir / stage, "missing", [str(unreadable)], None, "")
    return list(found.values())


def _status(folder: Path, before: Mapping[str, Status]) -> Status:
    manifest = read_manifest(folder)
    mark = _mark(manifest) if manifest else ""
    if holder := lock_holder(folder) or lock_holder(_executing_folder(folder)):
        return Status(folder, "running", [holder], manifest, "", mark)
    error = last_error(folder)
    if manifest is None:
        begun = any(not path.name.startswith(LOCK_NAME) for path in folder.glob("*"))
        reason = "it has not finished" if begun or error else "it has not been run"
        return Status(folder, "missing", [reason], None, error)
    reasons = stale_reasons(manifest) + [
        f"it reads {name}, which is {before[name].state}"
        for name in manifest.needs
        if name in before and not _serves(before[name])
    ]
    return Status(folder, "stale" if reasons else "done", reasons, manifest, error, mark)


def _serves(status: Status) -> bool:
    """A stage that is running may yet find that it has nothing to do."""
    return status.state == "done" or (status.state == "running" and bool(status.manifest))


def _mark(manifest: Manifest) -> str:
    """Compare the recorded code with today's, and with the notebook that a report shows."""
    shown = executed_path(manifest.folder) if read_executed(manifest.folder) else None
    return manifest.mark() or manifest.mark(shown)
