"""A project's stages, notebooks and profiles: the user's own where they exist, else ours."""

import ast
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from nawah_lib.corpus.text import text_lines
from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.runs.files import atomic_path, project_root, relative_to
from nawah_lib.runs.manifest import Manifest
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
        cell = next(cell for cell in cells if "parameters" in cell["metadata"].get("tags", []))
        values = {}
        for node in ast.parse("".join(cell["source"])).body:
            match node:
                case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    values[name] = ast.literal_eval(value)
                case ast.Assign([ast.Name(name)], value):
                    values[name] = ast.literal_eval(value)
    except (ValueError, SyntaxError, KeyError, TypeError, StopIteration) as error:
        raise InputError(
            f"{path}: its parameters cannot be read ({type(error).__name__}: {error}). It must be "
            "a notebook with a cell tagged 'parameters' that gives each one a literal value."
        ) from None
    return values


class ValueLoader(yaml.SafeLoader):
    """YAML as papermill reads it, where a date stays text; but a repeated key is refused."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                problem = f"{key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


ValueLoader.add_constructor("tag:yaml.org,2002:timestamp", ValueLoader.construct_yaml_str)  # type: ignore[type-var]


def read_params(path: Path) -> dict[str, Any]:
    """Read a YAML file of parameters."""
    remedy = "Write one `name: value` on a line, indent with spaces, and quote globs."
    text = "\n".join(line for _, line in text_lines(path))
    try:
        values = yaml.load(text, ValueLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{place}: {getattr(error, 'problem', error)}. {remedy}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: holds no parameters. {remedy}")
    return {str(name): value for name, value in (values or {}).items()}


def profile_settings(stage: str, profile: str) -> StageSettings:
    """Return a stage's settings in a profile: its notebook's defaults under the profile's YAML."""
    source = notebook_path(stage)
    values = {**notebook_defaults(source), "run_dir": f"outputs/{profile}"}
    if (params := profile_folder(profile) / f"{stage}.yaml").is_file():
        values, source = {**values, **read_params(params)}, params
    return _checked(stage, {**values, "profile": profile}, source)


def recorded_settings(manifest: Manifest) -> StageSettings:
    """Return the settings that a finished stage was built with."""
    values = {**manifest.settings, "run_dir": manifest.folder.parent}
    return _checked(manifest.folder.name, values, manifest.folder / "manifest.json")


def _checked(stage: str, values: Mapping[str, Any], source: Path) -> StageSettings:
    try:
        with relative_to(project_root()):
            return settings_class(stage)(**values)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def init_project(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the packaged notebooks and params into `folder`, overwriting nothing.

    Returns the files that were written, and those left alone that differ from the packaged ones.
    """
    root = template_root()
    written, kept = [], []
    for source in sorted([*root.glob("notebooks/*.ipynb"), *root.glob("params/*/*.yaml")]):
        target = folder / source.relative_to(root)
        if not target.exists():
            with atomic_path(target, durable=False) as partial:
                shutil.copyfile(source, partial)
            written.append(target)
        elif target.read_bytes() != source.read_bytes():
            kept.append(target)
    return written, kept
