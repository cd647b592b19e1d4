"""The notebooks that `nawah run` has executed, and the state of each of a run's stages.

They lie in `run_dir/executed/`, so that a failed attempt leaves a finished stage untouched.
"""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nawah_lib.pipeline.project import HIDDEN, STAGES, notebook_path
from nawah_lib.runs.addresses import redact
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import NewerFormatError, folder_lock, lock_holder, write_json
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import MANIFEST_NAME, Manifest, read_manifest, stale_reasons
from nawah_lib.runs.privacy import map_texts, without_secrets
from nawah_lib.runs.publish import publishing_file

FORMAT_VERSION = 1
_SHORTEST_SECRET = 8  # Characters; a shorter one may also be a word of the notebook.

Notebook = dict[str, Any]
Kind = Literal["finished", "bench", "unfinished"]


def executed_path(folder: Path, kind: Kind = "finished") -> Path:
    """Return where the executed notebook of the stage in `folder` is kept."""
    suffix = "" if kind == "finished" else f".{kind}"
    return folder.parent / "executed" / f"{folder.name}{suffix}.ipynb"


def executing(folder: Path) -> AbstractContextManager[None]:
    """Show a stage as running for as long as its notebook is, and keep a second run out."""
    return folder_lock(_notebook_lock(folder))


def _notebook_lock(folder: Path) -> Path:
    return folder.parent / ".executing" / f"{folder.name}.ipynb"


def write_executed(
    folder: Path, kind: Kind, notebook: Notebook, error: str = "", parameters: Any = None
) -> None:
    """Keep a notebook, stamped with what it was made from and, if it failed, with why.

    Any credentials among the user's `parameters` are blanked.
    """
    stamp = {"format_version": FORMAT_VERSION, "error": error, **_made_from(folder)}
    metadata, secrets = {**notebook["metadata"], "nawah": stamp}, list[str]()
    text = json.dumps(map_texts(redact, notebook | {"metadata": metadata}))
    without_secrets(parameters, secrets)
    for secret in (one for one in secrets if len(one) >= _SHORTEST_SECRET):
        text = text.replace(json.dumps(secret)[1:-1], HIDDEN)
    with publishing_file(executed_path(folder, kind), durable=False) as partial:
        write_json(partial, json.loads(text), durable=False)


def read_executed(folder: Path, kind: Kind = "finished") -> Notebook | None:
    """Return a kept notebook, or None if there is none or the stage has been built anew since."""
    path = executed_path(folder, kind)
    try:
        notebook = json.loads(path.read_bytes())
        stamp = notebook["metadata"]["nawah"]
        version = int(stamp["format_version"])
    except (OSError, ValueError, KeyError, TypeError):
        return None  # It is only a record: the next run writes it again.
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path}: format version {version}, but this Nawah reads up to {FORMAT_VERSION}. "
            "Upgrade Nawah."
        )
    return notebook if kind == "bench" or stamp.get("manifest") == _manifest_print(folder) else None


def is_current(folder: Path) -> bool:
    """Tell whether executing a finished stage's notebook again would show nothing new."""
    notebook = read_executed(folder)
    stamp = {"mark": "", **notebook["metadata"]["nawah"]} if notebook else {}
    return _made_from(folder).items() <= stamp.items()


def _made_from(folder: Path) -> dict[str, Any]:
    manifest, source = read_manifest(folder), notebook_path(folder.name)
    needs = manifest.needs if manifest else []
    return {
        "source": fingerprint_file(source),
        "manifest": _manifest_print(folder),
        "mark": manifest.mark(source) if manifest else "",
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
        folder = Path(run_dir, stage).absolute()
        try:
            found[stage] = _status(folder, found)
        except InputError as unreadable:
            found[stage] = Status(folder, "missing", [str(unreadable)], None, "")
    return list(found.values())


def _status(folder: Path, before: Mapping[str, Status]) -> Status:
    manifest = read_manifest(folder)
    # The recorded code is compared with today's, and with the notebook that a report shows.
    shown = executed_path(folder) if read_executed(folder) else None
    mark = manifest.mark() or manifest.mark(shown) if manifest else ""
    if holder := lock_holder(folder) or lock_holder(_notebook_lock(folder)):
        return Status(folder, "running", [holder], manifest, "", mark)
    failed = read_executed(folder, "unfinished")
    error = failed["metadata"]["nawah"].get("error", "") if failed else ""
    if manifest is None:
        reason = "it has not finished" if error or any(folder.glob("*")) else "it has not been run"
        return Status(folder, "missing", [reason], None, error)
    reasons = stale_reasons(manifest) + [
        f"it reads {name}, which is {one.state}"
        for name in manifest.needs
        # A stage that is running may yet find that it has nothing to do.
        if (one := before.get(name)) and (one.state == "stale" or not one.manifest)
    ]
    return Status(folder, "stale" if reasons else "done", reasons, manifest, error, mark)
