"""The record that marks a stage as finished, and says what it was made from."""

import os
import platform
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib.runs.code import Code, other_code
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError, Reason, nearest
from nawah_lib.runs.files import (
    expand,
    is_remote,
    portable,
    project_root,
    read_versioned_json,
    relative_to,
    resolve,
    write_json,
)
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.publish import finish_publishing
from nawah_lib.runs.settings import StageSettings

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 2
MANIFEST_NAME = "manifest.json"
RESULT = "result"  # The name under which a stage publishes its files
PACKAGES = (
    *("nawah", "torch", "transformers", "tokenizers", "gigatoken", "numpy", "pandas", "numba"),
    *("safetensors", "gguf", "Morfessor", "scikit-learn", "megatron-core", "papermill"),
)
_IN_RUN = "$RUN/"  # Stands for run_dir, so that a run's folder can be moved or copied.
_IN_LIBRARY = "$NAWAH/"  # Stands for nawah_lib, which holds the embedded sample.

Pattern = str | os.PathLike[str]
Inputs = Mapping[str, Pattern | Sequence[Pattern]]
"""What a stage reads: a name for people -> paths, folders, globs or addresses."""


@dataclass(frozen=True)
class Manifest:
    """A finished stage."""

    folder: Path
    stage: str
    settings: dict[str, Any]
    inputs: dict[str, dict[str, Any]]  # name -> patterns, number of files, fingerprint
    outputs: dict[str, str]  # path inside the folder -> fingerprint
    metrics: dict[str, Any]
    seconds: float
    needs: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    functions: dict[str, str] = field(default_factory=dict)  # Those that the user passed
    code: list[Code] = field(default_factory=list)  # More than one if it was resumed under other
    made: str = ""  # When, in ISO 8601
    editable: list[str] = field(default_factory=list)  # Outputs that people may edit, as READMEs

    def mark(self, notebook: Path | None = None) -> str:
        """Return "made by other code" and how it differs, or "" if no recorded code changed."""
        changes = other_code(self.code, notebook)
        return f"made by other code ({'; '.join(changes)})" if changes else ""

    def reuse_note(self, notebook: Path | None = None) -> str:
        """Return what to say, after the stage's name, when this result is used again."""
        written = (self.folder / MANIFEST_NAME).stat().st_mtime
        made = datetime.fromisoformat(self.made) if self.made else datetime.fromtimestamp(written)
        when = f"It was made on {made.astimezone():%Y-%m-%d at %H:%M}"
        if mark := self.mark(notebook):
            return f"is kept, but was {mark}. {when}; force makes it again from the start."
        return f"is up to date. {when}; force runs it again."

    def table(self, name: str) -> "pd.DataFrame":
        """Return one of the stage's CSV files, such as `table("eval")` for `eval.csv`."""
        path = self.folder / f"{name.removesuffix('.csv')}.csv"
        if not path.is_file():
            known = [one.stem for one in self.folder.glob("*.csv")]
            raise InputError(f"{self.folder} has no table {name!r}. {nearest(name, known)}")
        return read_csv(path, dtype={"language": str})

    def write(self, folder: Path | None = None) -> None:
        """Mark the stage as finished, or the `folder` in which its files wait to be published."""
        record = {"format_version": FORMAT_VERSION, **asdict(self)}
        del record["folder"]
        write_json((folder or self.folder) / MANIFEST_NAME, record)


def read_manifest(folder: Path) -> Manifest | None:
    """Return the manifest of a stage's folder, or None if the stage never finished."""
    finish_publishing(folder, RESULT)
    path = folder / MANIFEST_NAME
    if not path.is_file():
        return None
    remedy = "Delete it to build the stage again."
    record = read_versioned_json(path, FORMAT_VERSION, remedy)
    try:
        known = {f.name: record[f.name] for f in fields(Manifest)[1:] if f.name in record}
        return Manifest(folder=folder, **known)
    except TypeError as error:
        raise InputError(f"{path}: damaged ({error}). {remedy}") from None


def memo_folder(run_dir: Path) -> Path:
    """Return where a run remembers the fingerprints of large files."""
    return run_dir / ".fingerprints"


def describe_inputs(inputs: Inputs, run_dir: Path) -> dict[str, dict[str, Any]]:
    """Fingerprint each input by the content and order of its files."""
    described = {}
    for name, given in inputs.items():
        listed = [given] if isinstance(given, str | os.PathLike) else given
        patterns = [resolve(pattern) for pattern in listed if os.fspath(pattern)]
        files: list[str] = []
        for pattern in patterns:
            if not (found := expand(pattern)):
                raise InputError(f"{pattern}: no such file, for {name}. Check the path.")
            files += found
        prints = [fingerprint_file(file, memo_folder(run_dir)) for file in files]
        described[name] = {
            "patterns": [_stored(pattern, run_dir) for pattern in patterns],
            "files": len(files),
            "fingerprint": fingerprint_value(prints),
        }
    return described


def _marks(run_dir: Path) -> dict[str, Path]:
    return {_IN_RUN: run_dir, _IN_LIBRARY: Path(__file__).parents[1]}


def _stored(pattern: str, run_dir: Path) -> str:
    for mark, folder in _marks(run_dir).items():
        if not is_remote(pattern) and Path(pattern).is_relative_to(folder):
            return mark + Path(pattern).relative_to(folder).as_posix()
    return portable(pattern)


def _restored(pattern: str, run_dir: Path) -> str:
    for mark, folder in _marks(run_dir).items():
        if pattern.startswith(mark):
            return f"{folder}/{pattern.removeprefix(mark)}"
    return pattern


def changed_inputs(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Reason]:
    """Return a phrase for each input whose content differs between two descriptions."""
    return [
        Reason("input", name, f"its input {name} changed")
        for name in dict.fromkeys([*old, *new])
        if old.get(name, {}).get("fingerprint") != new.get(name, {}).get("fingerprint")
    ]


def damaged_outputs(manifest: Manifest) -> list[Reason]:
    """Return a phrase for each output that is no longer as the stage left it.

    A README.md, and any output that the manifest calls editable, is the user's to change.
    """
    memo = memo_folder(manifest.folder.parent)
    reasons = []
    for name, expected in manifest.outputs.items():
        path = manifest.folder / name
        if path.name == "README.md" or name in manifest.editable:
            continue
        if not path.is_file():
            reasons.append(Reason("output", name, f"its output {name} is missing"))
        elif fingerprint_file(path, memo) != expected:
            reasons.append(Reason("output", name, f"its output {name} was altered"))
    return reasons


def stale_reasons(manifest: Manifest, settings: StageSettings | None = None) -> list[Reason]:
    """Say why a finished stage would be built again; an empty list means that it is fresh.

    Without `settings` the recorded ones stand, so only inputs and outputs count. An input from
    outside the run that is gone or out of reach does not count: nothing could be rebuilt from it.
    """
    run_dir = manifest.folder.parent
    reasons = settings.differences(manifest.settings) if settings else []
    for name, old in manifest.inputs.items():
        patterns = [_restored(pattern, run_dir) for pattern in old["patterns"]]
        try:
            with relative_to(project_root()):
                reasons += changed_inputs({name: old}, describe_inputs({name: patterns}, run_dir))
        except InputError:
            if any(pattern.startswith(_IN_RUN) for pattern in old["patterns"]):
                reasons.append(Reason("input", name, f"its input {name} is missing"))
    return reasons + damaged_outputs(manifest)


def package_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that shape results."""
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def git_commit() -> str | None:
    """Return the project's commit, with `-dirty` if files differ from it, or None without git."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, cwd=project_root(), capture_output=True, text=True, timeout=10, check=True
        )
        return done.stdout.strip()
    return None
