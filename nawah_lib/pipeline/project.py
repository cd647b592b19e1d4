"""A project's stages, notebooks and profiles: the user's own where they exist, else ours."""

import ast
import difflib
import json
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nawah_lib.corpus.text import text_lines
from nawah_lib.runs.code import parse_cell
from nawah_lib.runs.errors import InputError, nearest, warn
from nawah_lib.runs.files import is_users_file, project_root, relative_to
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.parameters import cell_values, load_yaml
from nawah_lib.runs.publish import is_intact, publishing_file
from nawah_lib.runs.settings import StageSettings

HIDDEN = "…"  # Stands for a value that is not shown


class StageCode(NamedTuple):
    """The names of a stage's settings class and entry function."""

    settings: str
    entry: str
    protects: str = ""  # What other settings or inputs may replace only with `force`
    module: str = "nawah_lib"


STAGES = {
    "01_tokenizer": StageCode("TokenizerSettings", "build_tokenizer"),
    "02_bins": StageCode("BinsSettings", "build_bins"),
    "03_split": StageCode("SplitSettings", "split_bins"),
    "04_pretrain": StageCode("PretrainSettings", "run_pretraining", "a trained model"),
    "05_ngram": StageCode("NGramSettings", "run_ablation", "trained tables"),
    "06_lora_probe": StageCode("ProbeSettings", "run_lora_probe"),
    "07_tables": StageCode("TablesSettings", "build_tables"),
}


def settings_class(stage: str) -> type[StageSettings]:
    """Return a stage's settings class, which imports nothing heavy."""
    return getattr(import_module(STAGES[stage].module), STAGES[stage].settings)


def entry_function(stage: str) -> Callable[[StageSettings], Manifest]:
    """Return the function that builds a stage."""
    return getattr(import_module(STAGES[stage].module), STAGES[stage].entry)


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


def notebook_sources(path: Path, tag: str = "") -> list[str]:
    """Return the source of a notebook's code cells, or of those that have a tag."""
    try:
        return [
            "".join(cell["source"])
            for cell in json.loads(path.read_bytes())["cells"]
            if cell["cell_type"] == "code" and (not tag or tag in cell["metadata"].get("tags", []))
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: is not a notebook ({error}). Restore it, or delete it and run `nawah init`."
        ) from None


def notebook_defaults(path: Path) -> dict[str, Any]:
    """Return the values in a notebook's parameters cell, without running it."""
    if not (tagged := notebook_sources(path, "parameters")):
        raise InputError(f"{path}: no cell is tagged 'parameters'. Tag the cell that sets them.")
    with blaming(f"{path}, parameters cell"):
        return cell_values(tagged[0])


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
    fields = settings_class(stage).fields()
    own = {name for name, value in user_defaults(stage).items() if isinstance(value, str)}
    return own | {name for name in fields if fields[name].annotation is str}


def without_own_text(stage: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Hide each parameter of the user's own that holds text, since it may be a key."""
    ours = settings_class(stage).names()
    return {
        name: value if name in ours or '"' not in json.dumps(value) else HIDDEN
        for name, value in values.items()
    }


def own_imports(stage: str) -> dict[str, str]:
    """Map each module of the user's that a stage's notebook imports or runs to its fingerprint.

    That is empty for one that cannot be found from here, as on a path that the notebook adds.
    """
    names, found = set(), {}
    for source in notebook_sources(notebook_path(stage)):
        names |= {"%run"} & set(source.split())
        with suppress(SyntaxError):
            for node in ast.walk(parse_cell(source)):
                match node:
                    case ast.Import(aliases):
                        names |= {one.name.partition(".")[0] for one in aliases}
                    case ast.ImportFrom(str(module)):
                        names.add(module.partition(".")[0])
    for name in sorted(names - {"nawah_lib"}):
        if not (spec := find_spec(name)):
            found[name] = ""
        elif spec.has_location and is_users_file(str(spec.origin)):
            found[name] = fingerprint_file(str(spec.origin))
    return found


def read_params(path: Path, texts: Collection[str] = ()) -> dict[str, Any]:
    """Read a YAML file of parameters. Those named in `texts` stay as typed."""
    remedy = "Write a simple `name: value` a line, without tabs or no-break spaces; quote globs."
    try:
        values = load_yaml("".join(f"{line}\n" for _, line in text_lines(path)), texts)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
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
        if difflib.get_close_matches(path.name.lower().split(".")[0], STAGES, 1, 0.8) == [stage]:
            raise InputError(f"{path}: would not be read. Name it {stage}.yaml, or move it away.")
    return found[0] if found else None


def profile_settings(stage: str, profile: str) -> StageSettings:
    """Return a stage's settings in a profile: its notebook's defaults under the profile's YAML."""
    kind, notebook, users = settings_class(stage), notebook_path(stage), user_defaults(stage)
    ours = {name: value for name, value in notebook_defaults(notebook).items() if name not in users}
    with blaming(notebook):
        kind.refuse_misspelt(users, ours)
        defaults = kind(**ours, user_parameters=users)
    params = params_path(stage, profile)
    given = read_params(params, text_parameters(stage)) if params else {}
    with blaming(params or notebook):
        return defaults.replace(**{"run_dir": f"outputs/{profile}", **given, "profile": profile})


def recorded_settings(manifest: Manifest) -> StageSettings:
    """Return the settings that a finished stage was built with."""
    values = {**manifest.settings, "run_dir": manifest.folder.parent}
    with blaming(manifest.folder / "manifest.json"):
        return settings_class(manifest.folder.name)(**values)


@contextmanager
def blaming(source: Path | str) -> Iterator[None]:
    """Read stored values: their paths start at the project's root, and errors name the source."""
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
        if target.is_symlink() or (target.exists() and not is_intact(target.parent, target.name)):
            warn(f"{target} differs from the packaged file, and was kept. Delete it for a new one.")
            continue
        with publishing_file(target, durable=False) as partial:
            shutil.copyfile(source, partial)
        copied.append(target)
    return copied
