"""The commands that make a run again, in an empty folder on a machine with nothing installed."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nawah_lib.pipeline.executed import read_executed
from nawah_lib.pipeline.memory import as_options
from nawah_lib.pipeline.project import HIDDEN, read_params, settings_class, template_root
from nawah_lib.pipeline.report.sharing import shown_parameters
from nawah_lib.runs.display import listed
from nawah_lib.runs.identity import describe_changes
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.privacy import public
from nawah_lib.runs.settings import flat_settings


def script(manifests: Iterable[Manifest], with_examples: bool) -> Iterator[str]:
    """Yield the lines that install Nawah as it was, and build each stage with its settings."""
    installed: list[str] = []
    for manifest in manifests:
        if (wanted := _installing(manifest)) != installed:
            yield from (installed := wanted)
        values = flat_settings(manifest.settings)
        if read_executed(manifest.folder):
            values |= manifest.replaced  # Its cells will replace them again.
        if values.get("max_minutes") and "steps" in manifest.metrics:
            values |= {"max_minutes": 0.0, "max_steps": manifest.metrics["steps"]}
        values = shown_parameters(manifest.stage, values, with_examples)
        hidden = [name for name, value in values.items() if value == HIDDEN]
        own = [*manifest.functions, *manifest.settings.get("user_parameters", ()), *hidden]
        if own:
            names = " ".join(listed(dict.fromkeys(own)).split())
            yield f"# The next notebook needs the author's own {names}."
        run = run_options(values["profile"], manifest.folder.parent)
        options = parameter_options(manifest.stage, values)
        yield f"nawah run {manifest.stage} {run} {options}".strip()


def run_options(profile: str, run_dir: Any) -> str:
    """Return `--profile` and `--run-dir`. A profile of the user's own is not in a new project."""
    return shlex.join(["--profile", _packaged(profile), "--run-dir", public(run_dir)])


def _packaged(profile: str) -> str:
    return profile if profile in ("smoke", "wiki", "full") else "quick"


def parameter_options(stage: str, values: Mapping[str, Any], prefix: str = "") -> str:
    """Return `-p` for each shown value that a new project's profile sets, or that is no default."""
    blank = settings_class(stage).model_construct()
    defaults = blank.model_dump(mode="json", by_alias=True, warnings=False)
    params = template_root() / "params" / _packaged(values["profile"]) / f"{stage}.yaml"
    preset = read_params(params) if params.is_file() else {}
    needed = {
        name: value
        for name, value in values.items()
        if name != "profile" and value != HIDDEN
        if name in preset or describe_changes(defaults, {name: value})
    }
    return as_options(needed, prefix)


def _installing(manifest: Manifest) -> list[str]:
    versions = dict(manifest.versions)
    python, version = versions.pop("python", "3.11"), versions.pop("nawah", "0.1.0")
    commit, dirty, _ = manifest.origin.get("commit", "").partition("-dirty")
    extra = "[teacher]" if manifest.settings.get("teacher") else ""
    notes = [f"Python {python}."]
    if not commit:
        nawah = shlex.quote(f"nawah-{version}-py3-none-any.whl{extra}")
        notes.append("Its commit was not recorded: use the wheel that the author had.")
    elif url := manifest.origin.get("url"):
        nawah = shlex.quote(f"nawah{extra} @ git+{public(url)}@{commit}")
    else:
        nawah = f'"nawah{extra} @ git+$NAWAH_URL@"{shlex.quote(commit)}'
        notes.append("Set NAWAH_URL to the address of Nawah's repository.")
    notes += ["The author's library had changes that this commit lacks."] * bool(dirty)
    pins = shlex.join(f"{name}=={one.partition('+')[0]}" for name, one in versions.items())
    return ["# " + " ".join(" ".join(notes).split()), f"pip install {nawah} {pins}", "nawah init ."]
