"""A project's stages, notebooks and profiles: the user's own where they exist, else ours."""

import difflib
import json
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from nawah_lib.corpus.text import text_lines
from nawah_lib.runs.errors import InputError, nearest, warn
from nawah_lib.runs.files import is_users_file, project_root, relative_to
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.parameters import MAX_CHARACTERS, LimitError, cell_values, load_yaml
from nawah_lib.runs.publish import publishing_file, written
from nawah_lib.runs.settings import StageSettings

HIDDEN = "…"  # Stands for a value that is not shown
_IMPORT = re.compile(r"^[ \t]*(?:import (\w+)|from (\w+)[\w.]* import |%run )", re.MULTILINE)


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


def profiles() -> set[str]:
    """Return the names of the project's profiles and the packaged ones."""
    roots = (project_root(), template_root())
    return {path.name for root in roots for path in root.glob("params/[!.]*") if path.is_dir()}


def profile_folder(profile: str) -> Path:
    """Return the folder of a profile's YAML files, refusing a profile that does not exist."""
    if profile not in (known := profiles()):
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


def parameter_names(stage: str) -> list[str]:
    """Return the names that a stage's notebook takes, the user's own among them."""
    return [*settings_class(stage).names(), *user_defaults(stage)]


def text_parameters(stage: str) -> set[str]:
    """Return the names of those whose values stay as typed, and are not read as YAML."""
    ours = {
        name for name, field in settings_class(stage).fields().items() if field.annotation is str
    }
    return ours | {name for name, value in user_defaults(stage).items() if isinstance(value, str)}


def without_own_text(stage: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Hide each parameter of the user's own that holds text, since it may be a key."""
    ours = settings_class(stage).names()
    return {
        name: value if name in ours or '"' not in json.dumps(value) else HIDDEN
        for name, value in values.items()
    }


def imports_own_code(stage: str) -> bool:
    """Tell whether a stage's notebook imports or runs a file of the user's."""
    cells = json.loads(notebook_path(stage).read_text(encoding="utf-8-sig"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names = {"".join(found) for found in _IMPORT.findall(code)} - {"nawah_lib"}
    # What cannot be found from here lies on a path that the notebook adds.
    specs = [find_spec(name) if name else None for name in names]
    return any(
        not spec or (spec.has_location and is_users_file(str(spec.origin))) for spec in specs
    )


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
    given = read_params(params, text_parameters(stage)) if params else {}
    with _blaming(notebook):
        kind.refuse_misspelt(users)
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


def init_project(folder: Path) -> list[Path]:
    """Copy the packaged notebooks and params into `folder`, and return the files written.

    Only our own unchanged copies are replaced.
    """
    root = template_root()
    patterns = ("notebooks/*.ipynb", "notebooks/examples/*.ipynb", "params/*/*.yaml")
    copied = []
    for source in sorted(path for pattern in patterns for path in root.glob(pattern)):
        target = folder / source.relative_to(root)
        found = fingerprint_file(target) if target.is_file() else None
        if found == fingerprint_file(source):
            continue
        is_ours = found and found == written(target.parent, target.name).get(target.name)
        if target.is_symlink() or (target.exists() and not is_ours):
            warn(f"{target} differs from the packaged file, and was kept. Delete it for a new one.")
            continue
        with publishing_file(target, durable=False) as partial:
            shutil.copyfile(source, partial)
        copied.append(target)
    return copied
