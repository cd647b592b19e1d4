"""Which of a run's stages are done, stale or missing, and why."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nawah_lib.pipeline.executed import last_error
from nawah_lib.pipeline.stages import STAGES
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import LOCK_NAME
from nawah_lib.runs.manifest import Manifest, read_manifest, stale_reasons


@dataclass(frozen=True)
class Status:
    """One stage of a run, judged by its recorded settings."""

    folder: Path
    state: Literal["done", "stale", "missing"]
    reasons: list[str]
    manifest: Manifest | None
    error: str  # Why its last attempt failed, if it did

    @property
    def stage(self) -> str:
        """The stage's name."""
        return self.folder.name


def run_status(run_dir: Path) -> list[Status]:
    """Return the state of every stage. A stage that reads a stale one is stale as well."""
    found: dict[str, Status] = {}
    for stage in STAGES:
        folder = run_dir / stage
        try:
            manifest, error = read_manifest(folder), last_error(folder)
        except InputError as unreadable:
            found[stage] = Status(folder, "missing", [str(unreadable)], None, "")
            continue
        if manifest is None:
            begun = any(path.name != LOCK_NAME for path in folder.glob("*"))
            reason = "it has not finished" if begun or error else "it has not been run"
            found[stage] = Status(folder, "missing", [reason], None, error)
            continue
        reasons = stale_reasons(manifest) + [
            f"it reads {name}, which is {found[name].state}"
            for name in manifest.needs
            if name in found and found[name].state != "done"
        ]
        found[stage] = Status(folder, "stale" if reasons else "done", reasons, manifest, error)
    return list(found.values())
