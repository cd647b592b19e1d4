"""The record that marks a stage as finished, and says what it was made from."""

import difflib
import json
import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cache
from importlib import metadata
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic

from nawah_lib.runs.code import Code, git, other_code
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError, Reason, nearest
from nawah_lib.runs.file_sets import finish_publishing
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
from nawah_lib.runs.remote import hub_revisions
from nawah_lib.runs.settings import StageSettings, flat_settings

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 2
MANIFEST_NAME = "manifest.json"
RESULT = "result"  # The name under which a stage publishes its files
PACKAGES = (
    *("nawah", "torch", "transformers", "tokenizers", "gigatoken", "numpy", "pandas", "numba"),
    *("safetensors", "gguf", "Morfessor", "scikit-learn", "megatron-core", "papermill"),
)
_SINCE_FORMAT_2 = ("functions", "code", "made", "editable")
_IF_ANY = ("replaced", "sources", "origin")  # Written only where they hold something
_INPUT_SHAPE = {"patterns": [""], "files": 0, "fingerprint": ""}
# The settings that name inputs whose place has no part in the result
_MOVABLE = (
    *("corpora", "valid_corpora", "exclude", "train_data", "valid_data", "bins", "valid_bins"),
    *("tokenizer", "tokenizer_dir", "segmentation", "annotations"),
)
_REBUILD = "Delete it to build the stage again."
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
    # Parameters, as the notebook had them, for which one of its cells passed other values
    replaced: dict[str, Any] = field(default_factory=dict)
    sources: list[list[str]] = field(default_factory=list)  # [file, text] behind `functions`
    origin: dict[str, str] = field(default_factory=dict)  # The library's `commit` and `url`

    def is_editable(self, output: str) -> bool:
        """Tell whether an output is the user's to change, as a model card is."""
        return Path(output).name == "README.md" or output in self.editable

    def mark(self, notebook: Path | None = None) -> str:
        """Return "made by other code" and how it differs, or "" if no recorded code changed."""
        changes = other_code(self.code, notebook)
        return f"made by other code ({'; '.join(changes)})" if changes else ""

    def reuse_note(self, notebook: Path | None = None) -> str:
        """Return what to say, after the stage's name, when this result is used again."""
        when = f"It was made on {datetime.fromisoformat(self.made).astimezone():%Y-%m-%d at %H:%M}"
        if mark := self.mark(notebook):
            return f"is kept, but was {mark}.\n  {when}; force makes it again from the start."
        return f"is up to date.\n  {when}; force runs it again."

    def as_used(self) -> dict[str, Any]:
        """Return the settings. One that is None has the value of the metric of its name, if any."""
        values = flat_settings(self.settings)
        return {k: self.metrics.get(k) if v is None else v for k, v in values.items()}

    def table(self, name: str) -> "pd.DataFrame":
        """Return one of the stage's CSV files, such as `table("eval")` for `eval.csv`."""
        path = self.folder / f"{name.removesuffix('.csv')}.csv"
        if not path.is_file():
            known = [one.stem for one in self.folder.glob("*.csv")]
            raise InputError(f"{self.folder} has no table {name!r}. {nearest(name, known)}")
        return read_csv(path, dtype={"language": str})

    def write(self, folder: Path | None = None) -> None:
        """Mark the stage as finished, or the `folder` in which its files wait to be published."""
        values = {one.name: getattr(self, one.name) for one in fields(Manifest)[1:]}
        values = {name: value for name, value in values.items() if value or name not in _IF_ANY}
        record = {"format_version": FORMAT_VERSION, **values}
        write_json((folder or self.folder) / MANIFEST_NAME, record)


def read_manifest(folder: Path) -> Manifest | None:
    """Return the manifest of a stage's folder, or None if the stage never finished."""
    finish_publishing(folder, RESULT)
    path = folder / MANIFEST_NAME
    if not path.is_file():
        return None
    record = read_versioned_json(path, FORMAT_VERSION, _REBUILD)
    later = _SINCE_FORMAT_2 if int(record.pop("format_version")) < 2 else ()
    names = [one.name for one in fields(Manifest)[1:]]
    if absent := [name for name in names if name not in (*record, *later, *_IF_ANY)]:
        raise _damaged(folder, f"it has no key {absent[0]!r}")
    if (unknown := set(record) - set(names)) and not later:  # It may be a misspelt one of _IF_ANY.
        raise _damaged(folder, f"it has an unknown key {min(unknown)!r}")
    known = {name: record[name] for name in names if name in record}
    known["made"] = (
        known.get("made") or datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat()
    )
    try:
        _checker().validate_json(json.dumps({"folder": "", **known}), strict=True)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise _damaged(folder, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    manifest = Manifest(folder=folder, **known)
    if fault := _inner_fault(manifest):
        raise _damaged(folder, fault)
    return manifest


@cache
def _checker() -> pydantic.TypeAdapter[Manifest]:
    return pydantic.TypeAdapter(Manifest)


def _damaged(folder: Path, fault: str) -> InputError:
    return InputError(f"{folder / MANIFEST_NAME}: damaged ({fault}). {_REBUILD}")


def _inner_fault(manifest: Manifest) -> str:
    """Say what is wrong inside the maps whose keys differ between stages; "" if nothing is."""
    try:
        datetime.fromisoformat(manifest.made)
    except ValueError:
        return "made is not a time"
    if not all("library" in code for code in manifest.code):
        return "code has no key 'library'"
    if any(len(source) != 2 for source in manifest.sources):
        return "sources holds other than pairs of a name and a text"
    if manifest.origin and set(manifest.origin) != {"commit", "url"}:
        return "origin holds other than a commit and a url"
    metrics, copy = {}, manifest.folder / "metrics.json"
    if copy.is_file() and fingerprint_file(copy) == manifest.outputs.get(copy.name):
        metrics = json.loads(copy.read_bytes())
    return (
        _unlike(dict.fromkeys(manifest.inputs, _INPUT_SHAPE), manifest.inputs, "inputs")
        or _unlike(metrics, manifest.metrics, "metrics")
        or _unlike({}, manifest.settings.get("user_parameters", {}), "settings.user_parameters")
    )


def _unlike(model: Any, value: Any, place: str) -> str:
    """Say where a value lacks a key of `model`, or has another type; "" if it does not."""
    if type(model) is not type(value):
        return f"{place} is {value!r:.40}, which has the wrong type"
    parts = []
    if isinstance(model, dict):
        if absent := [key for key in model if key not in value]:
            return f"{place} has no key {absent[0]!r}"
        parts = [(model[key], value[key], f"{place}.{key}") for key in model]
    elif isinstance(model, list) and model:
        parts = [
            (model[min(n, len(model) - 1)], one, f"{place}.{n}") for n, one in enumerate(value)
        ]
    return next(filter(None, starmap(_unlike, parts)), "")


def changed_settings(manifest: Manifest, settings: StageSettings) -> list[Reason]:
    """Return a phrase for each setting that would give another result than the recorded one."""
    # A name that is not recorded had its default, so a damaged one must not pass for absent.
    absent = [name for name in settings.recorded() if name not in manifest.settings]
    for name in manifest.settings.keys() - {*settings.names(), "user_parameters"}:
        if meant := difflib.get_close_matches(name, absent, n=1):
            raise _damaged(manifest.folder, f"settings has {name!r} and no {meant[0]!r}")
    return settings.differences(manifest.settings)


def relocated(manifest: Manifest, settings: StageSettings) -> Manifest:
    """Return the manifest with its inputs' new places, if `settings` name the same files there.

    Otherwise return it as it is.
    """
    run_dir, now = manifest.folder.parent, settings.recorded()
    moves: dict[str, str] = {}
    values = {}
    with relative_to(project_root()):
        for name in _MOVABLE:
            if pairs := _paired(manifest.settings.get(name), now.get(name)):
                values[name] = now[name]
                moves |= {resolve(a): resolve(b) for a, b in pairs}
        inputs, followed = dict(manifest.inputs), set()
        for name, old in manifest.inputs.items():
            found = [_follow(resolve(_restored(one, run_dir)), moves) for one in old["patterns"]]
            if moved := {move for move, _ in found if move}:
                with suppress(InputError):
                    inputs |= describe_inputs({name: [pattern for _, pattern in found]}, run_dir)
                    followed |= moved
    # The ending of a file's name says how it is read.
    alike = all(Path(b).is_dir() or Path(a).suffixes == Path(b).suffixes for a, b in moves.items())
    if not (moves and alike and followed == set(moves)) or changed_inputs(manifest.inputs, inputs):
        return manifest
    return replace(manifest, settings=manifest.settings | values, inputs=inputs)


def _follow(pattern: str, moves: Mapping[str, str]) -> tuple[str, str]:
    """Return the old path that covers a recorded pattern, or "", and the pattern's new place.

    Bins are named by a prefix, a folder or a glob, and recorded file by file.
    """
    for old in sorted(filter(None, moves), key=len, reverse=True):
        if pattern.startswith(old) or fnmatchcase(pattern, old):
            new = moves[old]
            ending = len(os.path.commonprefix([old[::-1], new[::-1]]))
            return old, new[: len(new) - ending] + pattern[len(old) - ending :]
    return "", pattern


def _paired(old: Any, new: Any) -> list[tuple[str, str]] | None:
    """Pair the paths that differ between two values; None if more than paths differ."""
    if isinstance(old, str) and isinstance(new, str):
        return [(old, new)] if old != new else []
    if isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new):
        old, new = list(old.values()), list(new.values())
    if not (isinstance(old, list) and isinstance(new, list) and len(old) == len(new)):
        return None
    parts = list(map(_paired, old, new))
    return None if None in parts else [pair for part in parts for pair in part or ()]


def readers(folder: Path) -> list[Manifest]:
    """Return the finished stages of a run that were made from this one, directly or not."""
    names, found = {folder.name}, []
    for other in sorted(folder.parent.glob(f"*/{MANIFEST_NAME}")):
        with suppress(InputError):
            if (manifest := read_manifest(other.parent)) and names & set(manifest.needs):
                names.add(other.parent.name)
                found.append(manifest)
    return found


def places(manifest: Manifest, name: str) -> list[str]:
    """Return where one of a stage's inputs is now: paths, globs or addresses."""
    with relative_to(project_root()):
        patterns = manifest.inputs[name]["patterns"]
        return [resolve(_restored(pattern, manifest.folder.parent)) for pattern in patterns]


def makers(manifest: Manifest, name: str) -> list[Manifest]:
    """Return the finished stages, of any run, that wrote one of a stage's inputs."""
    found = {}
    for folder in (Path(one).parent for one in places(manifest, name) if not is_remote(one)):
        with suppress(InputError):  # The manifest.json of some other program
            if folder not in found and (maker := read_manifest(folder)):
                found[folder] = maker
    return [maker for maker in found.values() if maker.folder != manifest.folder]


def is_sample(described: Mapping[str, Any]) -> bool:
    """Tell whether a recorded input is part of the embedded sample."""
    return any(pattern.startswith(_IN_LIBRARY) for pattern in described["patterns"])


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
            files += _without_users_files(pattern, found)
        prints = [fingerprint_file(file, memo_folder(run_dir)) for file in files]
        described[name] = {
            "patterns": [_stored(pattern, run_dir) for pattern in patterns],
            "files": len(files),
            "fingerprint": fingerprint_value(prints),
        }
        # Only for the record: a commit that leaves these files as they are outdates nothing.
        if revisions := hub_revisions(patterns):
            described[name]["revisions"] = revisions
    return described


def _without_users_files(pattern: str, files: list[str]) -> list[str]:
    """Of a folder that a stage wrote, such as `tokenizer/`, keep only what that stage wrote."""
    folder, outputs = Path(pattern), set()
    with suppress(InputError):  # The manifest.json of some other program
        if not is_remote(pattern) and folder.is_dir() and (maker := read_manifest(folder.parent)):
            outputs = {folder.parent / one for one in maker.outputs if not maker.is_editable(one)}
    if not any(output.parent == folder for output in outputs):
        return files
    return [file for file in files if Path(file) in outputs]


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
    """Return a phrase for each output that is no longer as the stage left it, and must be."""
    memo = memo_folder(manifest.folder.parent)
    reasons = []
    for name, expected in manifest.outputs.items():
        path = manifest.folder / name
        if manifest.is_editable(name):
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
    manifest = relocated(manifest, settings) if settings else manifest
    reasons = changed_settings(manifest, settings) if settings else []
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
    options = "--always", "--dirty", "--abbrev=40", "--exclude=*"
    return git(project_root(), "describe", *options) or None
