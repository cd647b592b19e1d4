"""A project's stages, notebooks and profiles: the user's own where they exist, else ours."""

import difflib
import json
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from nawah_lib.corpus.text import text_lines
from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.runs.file_sets import published, publishing_file
from nawah_lib.runs.files import project_root, relative_to
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.parameters import MAX_CHARACTERS, LimitError, cell_values, load_yaml
from nawah_lib.runs.settings import StageSettings


@dataclass(frozen=True)
class StageCode:
    """Where a stage's settings class and entry function are, each as `module:name`."""

    settings: str
    entry: str
    protects: str = ""  # What other settings or inputs may replace only with `force`


STAGES = {
    "01_tokenizer": StageCode(
        "nawah_lib.stages.tokenizer.settings:TokenizerSettings",
        "nawah_lib.stages.tokenizer.stage:build_tokenizer",
    ),
    "02_bins": StageCode(
        "nawah_lib.stages.bins.settings:BinsSettings",
        "nawah_lib.stages.bins.stage:build_bins",
    ),
    "03_split": StageCode(
        "nawah_lib.stages.split.settings:SplitSettings",
        "nawah_lib.stages.split.stage:split_bins",
    ),
    "04_pretrain": StageCode(
        "nawah_lib.stages.pretrain.settings:PretrainSettings",
        "nawah_lib.stages.pretrain.stage:run_pretraining",
        protects="a trained model",
    ),
    "05_ngram": StageCode(
        "nawah_lib.stages.ngram.settings:NGramSettings",
        "nawah_lib.stages.ngram.stage:run_ablation",
        protects="trained tables",
    ),
    "06_lora_probe": StageCode(
        "nawah_lib.stages.lora_probe.settings:ProbeSettings",
        "nawah_lib.stages.lora_probe.stage:run_lora_probe",
    ),
    "07_tables": StageCode(
        "nawah_lib.stages.tables.settings:TablesSettings",
        "nawah_lib.stages.tables.stage:build_tables",
    ),
}


def settings_class(stage: str) -> type[StageSettings]:
    """Return a stage's settings class, which imports nothing heavy."""
    return resolve_name(STAGES[stage].settings)


def entry_function(stage: str) -> Callable[[StageSettings], Manifest]:
    """Return the function that builds a stage."""
    return resolve_name(STAGES[stage].entry)


def find_stage(text: str) -> str:
    """Return the stage that `4`, `04`, `pretrain`, `04_pretrain` or its notebook's path names."""
    wanted = text.rpartition("/")[2].removesuffix(".ipynb")
    for stage in STAGES:
        number, _, word = stage.partition("_")
        if wanted in (stage, word, number, number.lstrip("0")):
            return stage
    raise InputError(f"There is no notebook {text!r}. {nearest(wanted, STAGES)}")


def template_root() -> Path:
    """Return where the packaged `notebooks/` and `params/` are: in the wheel or the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "template" if (package / "template").is_dir() else package.parent


def shown(path: Path) -> str:
    """Write a path for the terminal: relative if it is under the current folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _find(*parts: str) -> Path:
    own = project_root().joinpath(*parts)
    return own if own.exists() else template_root().joinpath(*parts)


def notebook_path(stage: str) -> Path:
    """Return the notebook of a stage."""
    return _find("notebooks", f"{stage}.ipynb")


def profile_folder(profile: str) -> Path:
    """Return the folder of a profile's YAML files, refusing a profile that does not exist."""
    roots = (project_root(), template_root())
    known = {path.name for root in roots for path in root.glob("params/[!.]*") if path.is_dir()}
    if profile not in known:
        raise InputError(f"There is no profile {profile!r} in params/. {nearest(profile, known)}")
    return _find("params", profile)


def notebook_defaults(path: Path) -> dict[str, Any]:
    """Return the values in a notebook's parameters cell, without running it."""
    try:
        cells = json.loads(path.read_text(encoding="utf-8-sig"))["cells"]
        tagged = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
        source = "".join(tagged[0]["source"])
    except IndexError:
        raise InputError(
            f"{path}: no cell is tagged 'parameters'. Tag the cell that sets them."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: is not a notebook ({error}). Restore it, or delete it and run `nawah init`."
        ) from None
    try:
        return cell_values(source)
    except InputError as error:
        raise InputError(f"{path}, parameters cell, {error}") from None


def user_defaults(stage: str) -> dict[str, Any]:
    """Return the parameters that the user has added to a stage's notebook."""
    names = settings_class(stage).names()
    values = notebook_defaults(notebook_path(stage))
    return {name: value for name, value in values.items() if name not in names}


def read_params(path: Path, texts: Collection[str] = ()) -> dict[str, Any]:
    """Read a YAML file of parameters. Those named in `texts` stay as typed."""
    remedy = "Write one `name: value` on a line, indent with spaces, and quote globs."
    if path.stat().st_size > MAX_CHARACTERS:
        raise InputError(f"{path}: is over {MAX_CHARACTERS:,} bytes, the limit for parameters.")
    text = "".join(f"{line}\n" for _, line in text_lines(path))
    try:
        values = load_yaml(text, texts)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        if isinstance(error, LimitError):
            remedy = "Give simpler values."
        elif "\N{NO-BREAK SPACE}" in text:
            remedy = "The file holds no-break spaces: make them plain ones."
        raise InputError(f"{place}: {getattr(error, 'problem', error)}. {remedy}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: holds no parameters. {remedy}")
    return {str(name): value for name, value in (values or {}).items()}


def params_path(stage: str, profile: str) -> Path | None:
    """Return a stage's YAML file in a profile. One that only looks like it is not passed over."""
    files = sorted(profile_folder(profile).glob("[!.]*"))
    found = [path for path in files if path.name.lower() in (f"{stage}.yaml", f"{stage}.yml")]
    if len(found) > 1:
        raise InputError(f"{found[0]} and {found[1].name} both set {stage}. Delete one of them.")
    for path in [] if found else files:
        stem, *suffixes = path.name.lower().split(".")
        is_backup = path.name.endswith("~") or suffixes[-1:] in (["bak"], ["orig"], ["old"])
        if not is_backup and difflib.get_close_matches(stem, STAGES, 1, 0.8) == [stage]:
            raise InputError(f"{path}: would not be read. Name it {stage}.yaml, or move it away.")
    return found[0] if found else None


def profile_settings(stage: str, profile: str) -> StageSettings:
    """Return a stage's settings in a profile: its notebook's defaults under the profile's YAML."""
    kind, notebook, users = settings_class(stage), notebook_path(stage), user_defaults(stage)
    params = params_path(stage, profile)
    own = {name: value for name, value in notebook_defaults(notebook).items() if name not in users}
    texts = {name for name, field in kind.fields().items() if field.annotation is str}
    texts |= {name for name, value in users.items() if isinstance(value, str)}
    given = read_params(params, texts) if params else {}
    for source, values in ((notebook, own), (params, given)):
        with _blaming(source):
            profile_folder(str(values.get("profile", profile)))
    changes = {"run_dir": f"outputs/{profile}", **given, "profile": profile}
    ours = {name: value for name, value in changes.items() if name in kind.names()}
    try:
        with _blaming(params or notebook):
            return kind(**own | ours, user_parameters=users).replace(**changes)
    except InputError:
        # The fault is the notebook's if it is there without the YAML file too.
        with _blaming(notebook):
            kind(**own, user_parameters=users)
        raise


def recorded_settings(manifest: Manifest) -> StageSettings:
    """Return the settings that a finished stage was built with."""
    values = {**manifest.settings, "run_dir": manifest.folder.parent}
    with _blaming(manifest.folder / "manifest.json"):
        return settings_class(manifest.folder.name)(**values)


@contextmanager
def _blaming(source: Path | None) -> Iterator[None]:
    """Read values that come from a file: paths start at the project's root, and errors name it."""
    try:
        with relative_to(project_root()):
            yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def init_project(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the packaged notebooks and params into `folder`, over our own unchanged copies only.

    Returns the files that were written, and those left alone that differ from the packaged ones.
    """
    root = template_root()
    patterns = ("notebooks/*.ipynb", "notebooks/examples/*.ipynb", "params/*/*.yaml")
    written, kept = [], []
    for source in sorted(path for pattern in patterns for path in root.glob(pattern)):
        target = folder / source.relative_to(root)
        found = fingerprint_file(target) if target.is_file() else None
        if found == fingerprint_file(source):
            continue
        is_ours = found and found == published(target.parent, target.name).get(target.name)
        if target.is_symlink() or (target.exists() and not is_ours):
            kept.append(target)
            continue
        with publishing_file(target, durable=False) as partial:
            shutil.copyfile(source, partial)
        written.append(target)
    return written, kept
