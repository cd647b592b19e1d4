"""The record that marks a stage as finished, and says what it was made from."""

import json
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from itertools import filterfalse
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pydantic

from nawah_lib.runs.addresses import redact
from nawah_lib.runs.code import Code, git, other_code
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError, Reason, nearest
from nawah_lib.runs.files import (
    LIBRARY,
    expand,
    is_remote,
    portable,
    project_root,
    read_versioned_json,
    relative_to,
    resolve,
    write_json,
)
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value, format_2_fingerprint
from nawah_lib.runs.identity import differences, make_identity
from nawah_lib.runs.privacy import ELSEWHERE, public, recall, remember
from nawah_lib.runs.publish import finish_publishing
from nawah_lib.runs.remote import hub_revisions
from nawah_lib.runs.settings import Inputs, StageSettings, as_list, flat_settings

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 3
MANIFEST_NAME = "manifest.json"
PACKAGES = (
    *("nawah", "torch", "transformers", "tokenizers", "gigatoken", "numpy", "pandas", "numba"),
    *("safetensors", "gguf", "Morfessor", "scikit-learn", "megatron-core", "papermill"),
)
# The parts of a file's path that decide whether and how it is read: its split and its extensions
_DECIDING = re.compile(
    r"(?<![a-z])(?:train|dev|val|test|eval|h[eo]ld)|تدريب|تحقق|اختبار|\.[a-z]\w*"
)
_REBUILD = "Delete it to build the stage again."
_IN_RUN = "$RUN/"  # Stands for run_dir, so that a run's folder can be moved or copied.
_IN_LIBRARY = "$NAWAH/"  # Stands for nawah_lib, which holds the embedded sample.


@dataclass(frozen=True)
class Manifest:
    """A finished stage. Its paths are full ones where the run's local file still has them."""

    __pydantic_config__ = pydantic.ConfigDict(extra="forbid")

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
    # Those that the user passed: a digest for each part, or in format 2 one for the whole
    functions: dict[str, dict[str, str] | str] = field(default_factory=dict)
    code: list[Code] = field(default_factory=list)  # More than one if it was resumed under other
    made: str = ""  # When, in ISO 8601
    editable: list[str] = field(default_factory=list)  # Outputs that people may edit, as READMEs
    # Parameters, as the notebook had them, for which one of its cells passed other values
    replaced: dict[str, Any] = field(default_factory=dict)
    sources: list[list[str]] = field(default_factory=list)  # [name, source] behind `functions`
    origin: dict[str, str] = field(default_factory=dict)  # The library's `commit` and `url`
    resolved: dict[str, Any] = field(default_factory=dict)  # The values behind names, as a recipe's
    dry_step: dict[str, Any] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    def identity(self, settings: StageSettings) -> dict[str, Any]:
        """Return all that decided this result, to compare with what `settings` would give."""
        recorded, resolved = settings.identity_of(self.settings), settings.stored_resolved(self)
        return make_identity(recorded, self.inputs, self.functions, resolved, self.dry_step)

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
        """Write the manifest, by default into its own folder."""
        values = {one.name: getattr(self, one.name) for one in fields(Manifest)[1:]}
        _write(folder or self.folder, self.folder, {"format_version": self.format_version} | values)


def _write(folder: Path, final: Path, record: Mapping[str, Any]) -> None:
    remember(final.parent, final.name, {key: record[key] for key in ("settings", "inputs")})
    write_json(folder / MANIFEST_NAME, public(record))


def read_record(folder: Path) -> dict[str, Any]:
    """Return a manifest as it is stored."""
    return read_versioned_json(folder / MANIFEST_NAME, FORMAT_VERSION, _REBUILD)


def record_places(folder: Path, settings: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
    """Note in a manifest that its inputs, with the same content, are now at other places."""
    record = read_record(folder)
    _write(folder, folder, record | {"settings": record["settings"] | settings, "inputs": inputs})


def read_manifest(folder: Path) -> Manifest | None:
    """Return the manifest of a stage's folder, or None if the stage never finished."""
    finish_publishing(folder)
    path = folder / MANIFEST_NAME
    if not path.is_file():
        return None
    record = read_record(folder)
    for key, full in (recall(folder.parent, folder.name) or {}).items():
        if public(full) == record.get(key):
            record[key] = full
    if record["format_version"] == 1:
        record["made"] = datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat()
    if record["format_version"] == 2:
        record["sources"] = []  # They are whole cells, which must not be shown.
    try:
        _Details(**record)
        manifest = _checker().validate_python({"folder": folder, **record})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        fault = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        raise InputError(f"{path}: damaged ({fault}). {_REBUILD}") from None
    copy = folder / "metrics.json"
    is_intact = copy.is_file() and fingerprint_file(copy) == manifest.outputs.get(copy.name)
    if is_intact and json.loads(copy.read_bytes()).keys() != manifest.metrics.keys():
        raise InputError(f"{path}: damaged (its metrics are not {copy.name}'s). {_REBUILD}")
    return manifest


def stage_in(folder: Path) -> Manifest | None:
    """Do as `read_manifest` does for any folder, whose manifest.json may be another program's."""
    with suppress(InputError):
        return read_manifest(folder)
    return None


class _Input(pydantic.BaseModel):
    patterns: list[str]
    files: int
    fingerprint: str


class _Details(pydantic.BaseModel):
    """What a stored manifest must hold beyond the types of `Manifest`."""

    inputs: dict[str, _Input]
    made: datetime
    origin: dict[Literal["commit", "url"], str] = {}


@cache
def _checker() -> pydantic.TypeAdapter[Manifest]:
    return pydantic.TypeAdapter(Manifest)


def readers(folder: Path) -> list[Manifest]:
    """Return the finished stages of a run that were made from this one, directly or not."""
    names, found = {folder.name}, []
    for other in sorted(folder.parent.glob(f"*/{MANIFEST_NAME}")):
        if (manifest := stage_in(other.parent)) and names & set(manifest.needs):
            names.add(other.parent.name)
            found.append(manifest)
    return found


def places(manifest: Manifest, name: str) -> list[str]:
    """Return where one of a stage's inputs is now: paths, globs or addresses."""
    patterns = manifest.inputs[name]["patterns"]
    for mark, folder in ((_IN_RUN, manifest.folder.parent), (_IN_LIBRARY, LIBRARY)):
        patterns = [x.replace(mark, f"{folder}/", 1) if x.startswith(mark) else x for x in patterns]
    with relative_to(project_root()):
        return list(map(resolve, patterns))


def makers(manifest: Manifest, name: str) -> list[Manifest]:
    """Return the finished stages, of any run, that wrote one of a stage's inputs."""
    folders = dict.fromkeys(Path(x).parent for x in places(manifest, name) if not is_remote(x))
    return [maker for maker in map(stage_in, folders) if maker and maker.folder != manifest.folder]


def is_sample(described: Mapping[str, Any]) -> bool:
    """Tell whether a recorded input is part of the embedded sample."""
    return any(pattern.startswith(_IN_LIBRARY) for pattern in described["patterns"])


def memo_folder(run_dir: Path) -> Path:
    """Return where a run remembers the fingerprints of large files."""
    return run_dir / ".fingerprints"


def describe_inputs(
    inputs: Inputs, run_dir: Path, earlier: Manifest | None = None
) -> dict[str, dict[str, Any]]:
    """Fingerprint each input by the content and order of its files.

    Remote files that look as they did to an `earlier` result of format 1 or 2 keep its fingerprint.
    """
    described, memo = {}, memo_folder(run_dir)
    for name, given in inputs.items():
        patterns = [resolve(pattern) for pattern in as_list(given) if pattern]
        files = [file for pattern in patterns for file in _files(pattern, name)]
        digest = ""
        if earlier and earlier.format_version < 3 and any(map(is_remote, files)):
            then = fingerprint_value([format_2_fingerprint(file, memo) for file in files])
            digest = then * (then == earlier.inputs.get(name, {}).get("fingerprint"))
        described[name] = {
            "patterns": [_stored(pattern, run_dir) for pattern in patterns],
            "files": len(files),
            "fingerprint": digest or fingerprint_value([fingerprint_file(x, memo) for x in files]),
        }
        if found := [*filterfalse(set(patterns).__contains__, files)]:  # By a folder or glob
            names = [redact(file).lower() for file in found]
            inside = len(commonprefix(names).rpartition("/")[0])
            kinds = [_DECIDING.findall(one[inside:]) for one in names]
            described[name]["kinds"] = fingerprint_value(kinds)
        # Only for the record: a commit that leaves these files as they are outdates nothing.
        if revisions := hub_revisions(patterns):
            described[name]["revisions"] = revisions
    return described


def _files(pattern: str, name: str) -> list[str]:
    """List an input. Of a folder that a stage wrote, such as `tokenizer/`, only its files count."""
    if not is_remote(pattern):
        finish_publishing(pattern)
    if not (files := expand(pattern)):
        shared = "A shared run does not keep its folder, so give that path again."
        remedy = shared if ELSEWHERE in pattern else "Check the path."
        raise InputError(f"{pattern}: no such file, for {name}. {remedy}")
    folder, outputs = Path(pattern), set()
    if not is_remote(pattern) and folder.is_dir() and (maker := stage_in(folder.parent)):
        outputs = {folder.parent / one for one in maker.outputs if not maker.is_editable(one)}
    if not any(output.parent == folder for output in outputs):
        return files
    return [file for file in files if Path(file) in outputs]


def _stored(pattern: str, run_dir: Path) -> str:
    for mark, folder in ((_IN_RUN, run_dir), (_IN_LIBRARY, LIBRARY)):
        if not is_remote(pattern) and Path(pattern).is_relative_to(folder):
            return mark + Path(pattern).relative_to(folder).as_posix()
    return portable(pattern)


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
    run_dir, inputs, located = manifest.folder.parent, dict(manifest.inputs), frozenset[str]()
    if settings and settings.moved_since(manifest.settings):
        with suppress(InputError):  # The stage will say what is wrong.
            inputs, located = (
                describe_inputs(settings.inputs(), run_dir, manifest),
                settings.located,
            )
    for name, recorded in () if located else manifest.inputs.items():
        try:
            inputs |= describe_inputs({name: places(manifest, name)}, run_dir, manifest)
        except InputError:
            if any(pattern.startswith(_IN_RUN) for pattern in recorded["patterns"]):
                del inputs[name]
    old, new = make_identity({}, manifest.inputs), make_identity({}, inputs)
    if settings:  # Only the stage, when it is given them, can tell whether functions are the same.
        old = replace(manifest, functions={}).identity(settings)
        new = make_identity(settings.identity(), inputs, resolved=settings.resolved())
    return differences(old, new, located) + damaged_outputs(manifest)


@cache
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
